"""What each stage does. Only a worker imports these.

Each has `run(records, cache)`, which yields the rows of each record in turn. The records are in the
folders of cells of one scenario; those of `estimate` may be of several.
"""
