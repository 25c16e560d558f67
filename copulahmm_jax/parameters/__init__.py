"""Parameters: their ranges, fixed entries, ties and covariates, and the parts that hold them."""
