"""Decisions and their rewards in one SQLite file. The REST client writes it, so nothing here imports TensorFlow."""
