"""Replay storage, kept in TensorFlow variables so that compiled programs can use it."""
