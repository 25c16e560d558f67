"""Parameters: their ranges, masks and ties, and the parts that hold them."""
