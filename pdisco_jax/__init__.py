"""Part discovery from class labels alone, in JAX."""
