"""Trains with the step that the grid measures: data, the loop, checkpoints and sampling."""
