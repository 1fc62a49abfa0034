"""What algorithms are made of: the learner, reward streams, auxiliary tasks and exploration."""
