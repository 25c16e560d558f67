"""What comes after a fit."""

__all__ = []
