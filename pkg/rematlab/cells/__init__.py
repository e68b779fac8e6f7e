"""The step of one cell of a grid, and all that is known of it without running it."""
