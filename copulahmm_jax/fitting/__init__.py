"""Starting values, solvers and the fit loop."""
