"""Runs a stack of any blocks under a Plan. Knows no model."""
