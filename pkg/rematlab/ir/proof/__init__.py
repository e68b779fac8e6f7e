"""Proves that a function can run on parts of an axis. It knows no model and no plan."""
