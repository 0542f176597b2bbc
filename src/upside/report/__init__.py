"""Showing a run to a person. No JAX."""
