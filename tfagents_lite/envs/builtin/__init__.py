"""Our own in-graph envs."""
