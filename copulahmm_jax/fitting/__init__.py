"""Starting values, solvers and the fit loop."""

__all__ = []
