"""Things that work in Keras's `fit` and would silently do nothing, or harm, in an agent's."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any
from unittest import mock

import keras
import tensorflow as tf

from tfagents_lite import spaces
from tfagents_lite.compiling import devices, private
from tfagents_lite.learning.learner import Learner
from tfagents_lite.models.encoders import Trunk
from tfagents_lite.trajectory import zeros

_NEVER_CALLED = ("compute_loss", "train_step", "test_step", "compute_metrics", "make_train_function")
_NOISE_SIZES = ("rate", "stddev", "dropout", "recurrent_dropout")
_TAKE_IDS = (keras.layers.Embedding, keras.layers.IntegerLookup, keras.layers.CategoryEncoding, keras.layers.Hashing)
_MARK = 7


def problems(agent: keras.Model, learner: Learner) -> Iterator[str]:
    """One sentence for each of those that leave the result right."""
    if learner.on_policy:
        for layer in filter(_is_random, private.layers_in(learner.torso)):
            yield (
                f"The noise of the {type(layer).__name__} layer {layer.name!r} stays off: {agent.name} must learn "
                "from exactly the policy that acted. Remove the layer, or use a regulariser or a replay agent."
            )
    if any(x.compute_dtype == "bfloat16" for x in private.layers_in(learner)) and devices.emulates_bfloat16():
        yield (
            "This processor has no bfloat16 instructions, so mixed_bfloat16 slows training. "
            "Convolutions are many times slower, and their gradients less exact: use Keras's float32 policy here."
        )
    if not learner.policy.trainable_weights:
        yield f"Every weight of {agent.name}'s policy is frozen, so fit will not change it."


def check(agent: keras.Model, learner: Learner, callbacks: Sequence[Any]) -> None:
    """Refuses those that would not."""
    for kind in [
        x for holder in (agent, learner) for x in type(holder).__mro__ if not x.__module__.startswith("keras.")
    ]:
        for method in [name for name in _NEVER_CALLED if name in vars(kind)]:
            raise TypeError(
                f"{kind.__name__}.{method} is never called by an agent. To change the loss, subclass "
                f"{agent.name}.learner, override its loss, and set your agent's learner to that class."
            )
    for layer, leaf in _given_scaled_ids(learner.torso.trunk):
        raise ValueError(
            f"The {type(layer).__name__} layer {layer.name!r} needs ids, but {leaf.name('observation')} reaches it "
            f"scaled or one-hot: pass raw_inputs={[leaf.path[0]] if leaf.path else True}."
        )
    _check_swapping(agent, learner, callbacks)


def _check_swapping(agent: keras.Model, learner: Learner, callbacks: Sequence[Any]) -> None:
    """Keras's `SwapEMAWeights` pairs the model's trainable weights with the optimiser's by position."""
    if any(isinstance(x, keras.callbacks.SwapEMAWeights) and x.swap_on_epoch for x in callbacks):
        optimized = next(iter(learner.minimizers.values())).learnable()
        if list(map(id, agent.trainable_variables)) != list(map(id, optimized)):
            raise ValueError(
                "SwapEMAWeights would swap the wrong weights here, as some are frozen or have another optimiser. "
                "Leave it out: with use_ema, the weights become their averages at the end of fit."
            )


def _is_random(layer: keras.Layer) -> bool:
    sizes = [getattr(layer, name) for name in _NOISE_SIZES if hasattr(layer, name)]
    return any(isinstance(x, keras.random.SeedGenerator) for x in vars(layer).values()) and (not sizes or any(sizes))


def _given_scaled_ids(trunk: Trunk) -> Iterator[tuple[keras.Layer, spaces.Leaf]]:
    """Marks each rescaled leaf in turn, and looks for the mark in what the layers that take ids are given."""
    layers, preprocessor = [x for x in private.layers_in(trunk) if isinstance(x, _TAKE_IDS)], trunk.preprocessor
    for leaf in filter(preprocessor.changes_values, spaces.leaves(preprocessor.space) if layers else []):
        example = preprocessor.convert(zeros(spaces.tensor_specs(preprocessor.space, 1)))
        marked = [tf.zeros_like(x) + _MARK * (x is leaf.pick(example)) for x in tf.nest.flatten(example)]
        reached: list[keras.Layer] = []
        with ExitStack() as patches:
            for layer in layers:
                patches.enter_context(mock.patch.dict(vars(layer), call=_watched(layer, reached)))
            trunk.encoder(tf.nest.pack_sequence_as(example, marked))
        yield from ((layer, leaf) for layer in dict.fromkeys(reached))


def _watched(layer: keras.Layer, reached: list[keras.Layer]) -> Any:
    call = layer.call

    def watch(inputs: tf.Tensor, *args: Any, **kwargs: Any) -> Any:
        if tf.reduce_any(tf.cast(inputs, tf.float32) >= _MARK):
            reached.append(layer)
        return call(tf.zeros_like(inputs), *args, **kwargs)

    return watch
