"""`pdisco sweep`: from a grid of runs to a table. It never starts a JAX backend; its children do."""
