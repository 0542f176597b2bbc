"""An opened environment: what a probe found out, its identity, and lanes of it on request."""
