"""Environments written in JAX, so that a whole training loop compiles."""
