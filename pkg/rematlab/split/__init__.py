"""Saves memory by running parts of a step in loops over pieces of an axis.

It rewrites the step after differentiation, in four stages:

1. building.py opens the step's calls, and gives the nodes and tensors of graph.py. On the way,
   unused_rows.py moves the slices that would stand in the way of a split.
2. regions.py spreads one axis from a large tensor through the nodes around it. For each node it
   chooses a way to run on pieces, from those that ways.py lists.
3. loops.py puts those nodes into loops. Whatever couples the pieces falls between two loops.
4. evaluate.py traces the graph, with the arithmetic on pieces that is in pieces.py.
"""
