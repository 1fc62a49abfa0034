"""The layers that a user hands to an agent. Each belongs to one agent, and a second agent gets a copy."""

import copy
import dataclasses
import weakref
from typing import Any

import keras

from tfagents_lite.saving.storable import own_classes
from tfagents_lite.system import private

_in_use: weakref.WeakSet[keras.Layer] = weakref.WeakSet()


class Parts:
    """Keeps an agent's layers apart from those of other agents."""

    def __init__(self) -> None:
        self._copies: list[tuple[keras.Layer, keras.Layer, bool]] = []
        """Each copied layer, its copy, and whether the original was trainable when last seen."""

    def unshared(self, settings: Any) -> Any:
        """The settings, with a copy of each part that is in use. Networks keep their weights; the rest start anew."""
        changes: dict[str, Any] = {}
        for name, layer in {"encoder": settings.encoder, "memory": settings.memory}.items():
            if isinstance(layer, keras.Layer) and any(part in _in_use for part in private.layers_in(layer)):
                changes[name] = _copy_with_weights(name, layer)
                pairs = zip(*(_with_weights(x) for x in (layer, changes[name])), strict=True)
                self._copies += [(original, twin, original.trainable) for original, twin in pairs]
        if streams := _unattached(settings.further_streams):
            changes["intrinsic"] = streams if isinstance(settings.intrinsic, tuple) else streams[0]
        return dataclasses.replace(settings, **changes, auxiliary=_unattached(settings.auxiliary))

    def claim(self, learner: keras.Layer) -> None:
        _in_use.update(_with_weights(learner))

    def follow_freezing(self) -> None:
        """Freezing the layer that the user holds freezes its copy too."""
        for original, twin, was_trainable in self._copies:
            if original.trainable != was_trainable:
                twin.trainable = original.trainable
        self._copies = [(original, twin, original.trainable) for original, twin, _ in self._copies]


def _with_weights(layer: keras.Layer) -> list[keras.Layer]:
    return [part for part in private.layers_in(layer) if private.own_weights(part)]


def _unattached(parts: tuple[Any, ...]) -> tuple[Any, ...]:
    """Streams or tasks, with a new one in place of each that an agent has, or that comes twice."""
    return tuple(
        type(part).from_config(part.get_config()) if hasattr(part, "context") or part in parts[:index] else part
        for index, part in enumerate(parts)
    )


def _copy_with_weights(name: str, layer: keras.Layer) -> keras.Layer:
    def duplicate(part: Any) -> Any:
        if not getattr(part, "weights", None):  # Such as a Lambda, which cannot always be rebuilt.
            return part
        if type(part).__module__.startswith("keras.") and isinstance(part, keras.Model):
            return keras.models.clone_model(part, clone_function=duplicate)
        return copy.deepcopy(part)

    try:
        with keras.saving.custom_object_scope(own_classes([layer])):
            return duplicate(layer)
    except Exception as error:
        raise ValueError(
            f"The {name} {layer.name!r} is in use by another agent, and Keras cannot copy it: make a new one for "
            "each agent, or give its classes a get_config."
        ) from error
