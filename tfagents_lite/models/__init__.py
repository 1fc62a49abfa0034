"""Keras models: encoders and policies."""

__all__: list[str] = []
