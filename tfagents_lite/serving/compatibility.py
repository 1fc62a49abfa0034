"""Whether the clients of one version can go on with the next."""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from gymnasium.spaces import Box
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from tfagents_lite.core import spaces
from tfagents_lite.serving.padding import Layout
from tfagents_lite.serving.protocol import Spec, named_leaves
from tfagents_lite.serving.servable import description_of, specs_of


def check(draft: Path, versions: dict[int, Path], refuse: bool) -> None:
    """Refuses, or warns of, a draft that would break the clients of a version that may be live.

    That is the newest one that can be read, since a server passes over the others too.
    """
    for number, last in sorted(versions.items(), reverse=True):
        if signatures := _signatures(last):
            changes = list(_signature_changes(signatures, _signatures(draft)))
            if not changes:
                changes = list(_space_changes(description_of(last), description_of(draft)))
            problem = f"the clients of version {number} in {last.parent}: {'; '.join(dict.fromkeys(changes))}"
            if changes and refuse:
                raise ValueError(
                    f"Nothing was published, as it would break {problem}. Use a new folder, or publish it all the "
                    "same with compatible=False (--no-compatible)."
                )
            if changes:
                warnings.warn(f"The new version breaks {problem}.", stacklevel=2)
            if (floor := description_of(last).get("min_probability")) and not description_of(draft).get(
                "min_probability"
            ):
                warnings.warn(
                    f"Version {number} has min_probability={floor:g}, and the new one has no floor. So its logs may "
                    "say little about any other policy.",
                    stacklevel=2,
                )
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
        before, after = old[signature], new[signature]
        yield from _tensor_changes("input", specs_of(before.inputs), specs_of(after.inputs))
        yield from (f"the input {name!r} is new" for name in sorted(after.inputs) if name not in before.inputs)
        yield from _tensor_changes("output", specs_of(before.outputs), specs_of(after.outputs))


def _tensor_changes(side: str, old: dict[str, Spec], new: dict[str, Spec]) -> Iterator[str]:
    for name in old:
        if name not in new:
            yield f"the {side} {name!r} is gone"
        elif old[name] != new[name]:
            yield f"the {side} {name!r} was {old[name]} and is now {new[name]}"


def _space_changes(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    """What equal signatures can hide: a choice that is no longer taken, and an action that the env does not know."""
    for name, label in _lost_labels(old.get("inputs", {}), new.get("inputs", {})):
        yield f"the input {name!r} no longer takes {label!r}"
    for name, tensor in sorted(new.get("inputs", {}).items()):
        if "labels" in tensor and "fallback" not in tensor and "fallback" in old.get("inputs", {}).get(name, {}):
            yield f"the input {name!r} no longer has a fallback for unknown labels"
    for name, label in _lost_labels(new.get("outputs", {}), old.get("outputs", {})):
        yield f"the output {name!r} can now be {label!r}"
    if "candidates" in old and "candidates" in new:
        yield from _list_changes(Layout.from_json(old), Layout.from_json(new))
    # A pick is a place in the list that was sent, however many places the action space has.
    for role in ("observation", "action") if new.get("candidates") is None else ("observation",):
        before, after = _leaves(old, role), _leaves(new, role)
        for name in sorted(before.keys() & after.keys()):
            was, now = before[name], after[name]
            if role == "action":
                fits = _contains(was, now)
            else:  # The model takes a Box's values beyond its bounds too.
                fits = type(was) is type(now) and (isinstance(now, Box) or _contains(now, was))
            if not fits:
                yield f"{name!r} was in {was} and is now in {now}"


def _list_changes(old: Layout, new: Layout) -> Iterator[str]:
    were, are = ({leaf.path: leaf for leaf in layout.env_spaces.lists} for layout in (old, new))
    if old.env_spaces.candidates != new.env_spaces.candidates:
        was, now = ([x.name("observation") for x in lists.values() if x.is_candidates] for lists in (were, are))
        yield f"the action picked from {was[0] if was else 'no list'} and now picks from {now[0] if now else 'none'}"
    elif old.candidates and new.candidates:
        before, after = old.env_spaces.action, new.env_spaces.action
        if not np.array_equal(before.start, after.start):
            yield f"'action' was in {before} and is now in {after}"
        if new.candidates.most < old.candidates.most:
            yield f"it took {old.candidates.most:,} candidates and now takes {new.candidates.most:,}"
    for path, leaf in are.items():
        if leaf.is_ordered and path in were and not were[path].is_ordered:
            yield f"the order of {leaf.name('observation')} now counts"


def _lost_labels(sender: dict[str, Any], receiver: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """For each tensor, the first few labels that one side may send and the other does not know."""
    for name, tensor in sorted(sender.items()):
        if known := receiver.get(name, {}).get("labels"):
            yield from [(name, label) for label in tensor.get("labels", ()) if label not in known][:3]


def _leaves(description: dict[str, Any], role: str) -> dict[str, Any]:
    with suppress(ValueError, KeyError):
        if role == "observation" and "candidates" in description:
            return {name: leaf.space for name, leaf in Layout.from_json(description).leaves.items()}
        space = spaces.from_json(description[f"{role}_space"])
        return {name: leaf for name, (_, leaf) in named_leaves(role, space).items()}
    return {}


def _contains(outer: Any, inner: Any) -> bool:
    (lowest, highest), (low, high) = spaces.value_range(outer), spaces.value_range(inner)
    return bool(np.all(lowest <= low) and np.all(high <= highest))
