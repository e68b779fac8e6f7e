"""Scripts for working on rematlab. They are not installed."""
