"""What each stage does, as `run(cell, folder, cache) -> rows`. Only a worker imports these."""
