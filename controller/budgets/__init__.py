"""Holds groups of nodes to power budgets, by giving each node a share that it keeps to itself."""
