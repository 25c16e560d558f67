"""What comes after a fit."""
