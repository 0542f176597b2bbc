"""The `upside` command."""
