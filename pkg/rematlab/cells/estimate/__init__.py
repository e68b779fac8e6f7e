"""A cell's memory and time without a compiler."""
