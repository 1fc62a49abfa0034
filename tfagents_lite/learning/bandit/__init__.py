"""How `rl.Bandit` keeps its rows and its evidence, refits, and follows drift."""
