"""Where an agent's data comes from: envs, Ray workers, a log or a live system. One loop runs them all."""
