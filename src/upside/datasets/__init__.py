"""Logged episodes: reading and writing them, and turning them into experience. No JAX."""
