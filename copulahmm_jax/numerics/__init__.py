"""Special functions with safe tails and derivatives, and forms that XLA compiles well."""
