"""Learning in a loop that the user owns."""
