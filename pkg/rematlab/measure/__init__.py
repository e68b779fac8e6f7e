"""Takes one cell from start to finish: plans, compiles, checks and times it in worker processes."""
