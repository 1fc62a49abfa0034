"""Loops under XLA, packing, shared programs, and the private names of dependencies."""
