"""`Agent`, which has the verbs, and one short module for each algorithm."""
