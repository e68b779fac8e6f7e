"""Reads, inlines and evaluates jaxprs, by one table of primitives."""
