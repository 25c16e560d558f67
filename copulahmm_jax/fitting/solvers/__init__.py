"""Ways up the likelihood. Each is a pure `init` and `step`, and knows parts only as terms."""
