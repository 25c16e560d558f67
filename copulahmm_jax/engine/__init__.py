"""The pure functions, and the blocks, objective and executor that they run on."""
