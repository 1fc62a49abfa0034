"""PettingZoo games as envs."""
