"""Keras models: encoders, and the parts of policies."""

from tfagents_lite.core.distributions import ActionDistribution, Squash, normal
from tfagents_lite.models.layers import Critics, mlp
from tfagents_lite.models.mixture import ActionModes
from tfagents_lite.models.target_network import TargetNetwork
from tfagents_lite.models.value_iteration import ValueIteration

__all__ = ["ActionDistribution", "ActionModes", "Critics", "Squash", "TargetNetwork", "ValueIteration", "mlp", "normal"]
