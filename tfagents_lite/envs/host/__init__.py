"""Gymnasium envs, stepped in NumPy and called from a graph."""
