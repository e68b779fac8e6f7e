"""Everything that is counted, read from the compiler, or measured about a cell."""
