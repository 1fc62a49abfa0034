"""Acting on copies of a policy's weights, which no update changes or locks."""

from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from tfagents_lite.compiling import private
from tfagents_lite.models.policy import Policy
from tfagents_lite.runners.executor import executor_for
from tfagents_lite.trajectory import Nest


class OnCopiedWeights:
    """Traces `step`, whose arguments are like `specs`, so that the policy's weights are arguments too."""

    def __init__(self, policy: Policy, step: Callable[..., Nest], specs: tuple[Nest, ...]) -> None:
        variables = list({id(x): x for x in policy.weights}.values())
        self.copy_weights = tf.function(lambda: [tf.identity(x.value) for x in variables]).get_concrete_function()
        all_specs = specs, [tf.TensorSpec(x.shape, x.dtype) for x in variables]

        def flat_step(*tensors: tf.Tensor) -> Nest:
            arguments, weights = tf.nest.pack_sequence_as(all_specs, tensors)
            with keras.StatelessScope(list(zip(variables, weights, strict=True))):
                return step(*arguments)

        self._executor = executor_for(policy)
        with self._executor():
            self._function = tf.function(flat_step, autograph=False).get_concrete_function(*tf.nest.flatten(all_specs))

    def __call__(self, arguments: Sequence[tf.Tensor], weights: Sequence[tf.Tensor]) -> Nest:
        """Takes the flattened arguments, and a result of `copy_weights`."""
        with self._executor():
            return private.call_unchecked(self._function, [*arguments, *weights])
