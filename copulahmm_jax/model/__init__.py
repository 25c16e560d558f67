"""The HMM, and the pure functions that join its parts to the recursions."""
