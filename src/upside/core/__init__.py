"""What every layer shares: protocols, plans, experience and the space codec. No JAX."""
