"""The stages of a cell: their table, the supervisor that runs one, and the worker that does it."""
