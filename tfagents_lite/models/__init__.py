"""Keras models: encoders and policies."""

from tfagents_lite.models.value_iteration import ValueIteration

__all__ = ["ValueIteration"]
