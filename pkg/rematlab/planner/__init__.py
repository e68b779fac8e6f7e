"""Finds the fastest plan that fits: a cost model proposes, and the compiler decides."""
