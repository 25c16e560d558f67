"""Tables from files: a grid of text that is then read as values, or columns that have types."""
