"""The `rematlab` command."""
