"""Finds the fastest plan that fits, for any step."""
