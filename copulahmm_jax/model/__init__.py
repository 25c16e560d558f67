"""The HMM, what a table says about its states, and simulation."""
