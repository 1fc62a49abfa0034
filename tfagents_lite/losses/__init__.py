"""Returns and losses as pure functions: tensors in, tensors out."""

from tfagents_lite.losses.policy import clipped_surrogate_loss, policy_gradient_loss
from tfagents_lite.losses.returns import lambda_returns
from tfagents_lite.losses.value import value_loss

__all__ = ["clipped_surrogate_loss", "lambda_returns", "policy_gradient_loss", "value_loss"]
