"""Things that work in Keras's `fit` and would silently do nothing, or harm, in an agent's."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras

from tfagents_lite.compiling import devices
from tfagents_lite.core import spaces
from tfagents_lite.learning.learner import Learner
from tfagents_lite.system import private

_NEVER_CALLED = ("compute_loss", "train_step", "test_step", "compute_metrics", "make_train_function")
_NOISE_SIZES = ("rate", "stddev", "dropout", "recurrent_dropout")
_TAKE_IDS = (keras.layers.Embedding, keras.layers.IntegerLookup, keras.layers.CategoryEncoding, keras.layers.Hashing)


def problems(agent: keras.Model, learner: Learner) -> Iterator[str]:
    """A warning for each habit that may be harmless."""
    if learner.on_policy:
        for layer in filter(_is_random, private.layers_in(learner.torso)):
            yield (
                f"The noise of the {type(layer).__name__} layer {layer.name!r} stays off: {agent.name} must learn "
                "from exactly the policy that acted. Remove the layer, or use a regulariser or a replay agent."
            )
    if suspects := _scaled_ids(learner):
        for layer in private.layers_in(learner.torso.trunk):
            if isinstance(layer, _TAKE_IDS):
                yield f"{_needs_ids(layer, suspects[0])} Ignore this if the layer gets its ids from elsewhere."
    if any(x.compute_dtype == "bfloat16" for x in private.layers_in(learner)) and devices.emulates_bfloat16():
        yield (
            "This processor has no bfloat16 instructions, so mixed_bfloat16 slows training. "
            "Convolutions are many times slower, and their gradients less exact: use Keras's float32 policy here."
        )
    if not learner.policy.trainable_weights:
        yield f"Every weight of {agent.name}'s policy is frozen, so fit will not change it."


def check(agent: keras.Model, learner: Learner, callbacks: Sequence[Any]) -> None:
    """Refuses the habits that would give a wrong result."""
    _check_overrides(agent, learner)
    _check_ids(learner)
    _check_swapping(agent, learner, callbacks)


def _check_overrides(agent: keras.Model, learner: Learner) -> None:
    for kind in (*type(agent).__mro__, *type(learner).__mro__):
        for method in _NEVER_CALLED:
            if method in vars(kind) and not kind.__module__.startswith("keras."):
                raise TypeError(
                    f"{kind.__name__}.{method} is never called by an agent. To change the loss, subclass "
                    f"{agent.name}.learner, override its loss, and set your agent's learner to that class."
                )


def _check_ids(learner: Learner) -> None:
    """The layers of a Sequential or functional model all read the observation, so without raw inputs none gets ids."""
    encoder, suspects = learner.torso.encoded_by.encoder, _scaled_ids(learner)
    if suspects and suspects[0].space.dtype.kind != "f" and not learner.settings.raw_inputs:
        for layer in encoder.layers if isinstance(encoder, keras.Sequential | keras.Function) else [encoder]:
            if isinstance(layer, _TAKE_IDS):
                raise ValueError(_needs_ids(layer, suspects[0]))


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


def _scaled_ids(learner: Learner) -> list[spaces.Leaf]:
    """The scaled leaves that may hold ids: those of whole numbers, or any if the encoder gets nothing raw."""
    preprocessor = learner.torso.encoded_by.preprocessor
    scaled = [leaf for leaf in spaces.leaves(preprocessor.space) if preprocessor.changes_values(leaf)]
    whole = [leaf for leaf in scaled if leaf.space.dtype.kind != "f"]
    return whole if whole or learner.settings.raw_inputs else scaled


def _needs_ids(layer: keras.Layer, leaf: spaces.Leaf) -> str:
    return (
        f"The {type(layer).__name__} layer {layer.name!r} needs ids, but {leaf.name('observation')} reaches the "
        f"encoder scaled or one-hot: pass raw_inputs={[leaf.path[0]] if leaf.path else True}."
    )
