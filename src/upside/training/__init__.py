"""One run, from its configuration to its verdict."""
