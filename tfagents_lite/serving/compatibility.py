"""Whether the clients of one version can go on with the next."""

import json
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from gymnasium.spaces import Box
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from tfagents_lite import spaces
from tfagents_lite.serving.names import named_leaves
from tfagents_lite.serving.saved_model import DESCRIPTION_FILE
from tfagents_lite.serving.servable import specs_of
from tfagents_lite.serving.versions import versions_in


def check(draft: Path, base: Path, refuse: bool) -> None:
    """Refuses, or warns of, a draft that would break the clients of a version that may be live.

    That is the newest one that can be read, since a server passes over the others too.
    """
    for number, last in sorted(versions_in(base).items(), reverse=True):
        if signatures := _signatures(last):
            changes = [*_signature_changes(signatures, _signatures(draft))] or [*_space_changes(last, draft)]
            problem = f"the clients of version {number} in {base}: {'; '.join(dict.fromkeys(changes))}"
            if changes and refuse:
                raise ValueError(
                    f"Nothing was published, as it would break {problem}. Use a new folder, or publish it all the "
                    "same with compatible=False (--no-compatible)."
                )
            if changes:
                warnings.warn(f"The new version breaks {problem}.", stacklevel=2)
            return


def _signatures(version: Path) -> dict[str, Any]:
    with suppress(OSError, DecodeError):
        for graph in SavedModel.FromString((version / "saved_model.pb").read_bytes()).meta_graphs:
            if "serve" in graph.meta_info_def.tags:
                return {name: signature for name, signature in sorted(graph.signature_def.items()) if signature.inputs}
    return {}


def _signature_changes(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    """A new output or signature harms nobody. No input is optional, so a new one does."""
    for signature in old:
        if signature not in new:
            yield f"the signature {signature!r} is gone"
            continue
        for side in ("input", "output"):
            before, after = (specs_of(getattr(version[signature], f"{side}s")) for version in (old, new))
            for name in before:
                if name not in after:
                    yield f"the {side} {name!r} is gone"
                elif before[name] != after[name]:
                    yield f"the {side} {name!r} was {before[name]} and is now {after[name]}"
            if side == "input":
                yield from (f"the input {name!r} is new" for name in after if name not in before)


def _space_changes(old: Path, new: Path) -> Iterator[str]:
    """What equal signatures can hide: a choice that is no longer taken, and an action that the env does not know."""
    for side in ("input", "output"):
        old_labels, new_labels = _labels(old, side), _labels(new, side)
        for name in sorted(old_labels.keys() & new_labels.keys()):
            needed, known = (old_labels[name], new_labels[name])[:: 1 if side == "input" else -1]
            for label in [label for label in needed if label not in known][:3]:
                yield f"the {side} {name!r} {'no longer takes' if side == 'input' else 'can now be'} {label!r}"
    for role in ("observation", "action"):
        before, after = _leaves(old, role), _leaves(new, role)
        for name in sorted(before.keys() & after.keys()):
            was, now = before[name], after[name]
            if role == "action":
                fits = _contains(was, now)
            else:  # The model takes a Box's values beyond its bounds too.
                fits = type(was) is type(now) and (isinstance(now, Box) or _contains(now, was))
            if not fits:
                yield f"{name!r} was in {was} and is now in {now}"


def _labels(version: Path, side: str) -> dict[str, list[Any]]:
    with suppress(OSError, ValueError, KeyError):
        tensors = json.loads((version / DESCRIPTION_FILE).read_bytes())[f"{side}s"]
        return {name: about["labels"] for name, about in tensors.items() if "labels" in about}
    return {}


def _leaves(version: Path, role: str) -> dict[str, Any]:
    """Empty for a SavedModel that something else wrote."""
    try:
        space = spaces.from_json(json.loads((version / DESCRIPTION_FILE).read_bytes())[f"{role}_space"])
    except (OSError, ValueError, KeyError):
        return {}
    return {name: leaf for name, (_, leaf) in named_leaves(role, space).items()}


def _contains(outer: Any, inner: Any) -> bool:
    (lowest, highest), (low, high) = spaces.value_range(outer), spaces.value_range(inner)
    return bool(np.all(lowest <= low) and np.all(high <= highest))
