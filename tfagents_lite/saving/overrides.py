"""`rl.load(path, learning_rate=1e-4)`: a saved agent with some of its arguments changed."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tfagents_lite.core.constraints import check_constraints
from tfagents_lite.core.lists import path_of
from tfagents_lite.learning.settings import Settings
from tfagents_lite.schedules import Schedule

_PRESENT: ContextVar[dict[str, Any] | None] = ContextVar("overrides", default=None)
# These arguments only say how a tensor starts, so the file's value of it must not be loaded over theirs.
_STARTS = {
    "learning_rate": r"\w+_optimizer\.learning_rate",
    "optimizer": r"\w+_optimizer\.(?!iteration$).*",
    "discriminator_learning_rate": r"streams\.extrinsic\..*\.learning_rate",
    "intrinsic": r"streams\.intrinsic(_\d+)?\..*\.learning_rate",
    "initial_std": r"policy\.log_std",
}
_NETWORKS = ("encoder", "memory")
_REPLAY_LAYOUT = ("replay_capacity", "auxiliary_replay", "prioritized", "action_mask", "hindsight")
MISFIT = "The file does not fit this agent"
"""Keras keeps only the text of an error that loading raises."""


@contextmanager
def applied(overrides: dict[str, Any]) -> Iterator[None]:
    """Keras calls an agent's methods while it loads, and has no way to pass them arguments."""
    token = _PRESENT.set(overrides)
    try:
        yield
    finally:
        _PRESENT.reset(token)


def changed(saved: dict[str, Any]) -> dict[str, Any]:
    """The agent's arguments. As in a constructor, a rate or an optimiser that is given is not annealed."""
    overrides = _PRESENT.get() or {}
    implied: dict[str, Any] = {}
    for name in _NETWORKS:
        if name in overrides and overrides[name] != saved.get(name):
            raise refusal([name])
    for name in ("candidates", "sets"):  # Two lists of like items have weights of the same shapes.
        if name in overrides and _lists_named(name, overrides[name]) != _lists_named(name, saved.get(name)):
            raise ValueError(f"{name} cannot be changed, since the saved weights were made for it: make a new agent.")
    if "constraints" in overrides and _figures(overrides["constraints"]) != _figures(saved.get("constraints")):
        raise ValueError(
            "Only the numbers in constraints can be changed, since each has a critic of its own figure: make a new "
            f"agent. This one has {saved.get('constraints') or 'none'}."
        )
    if overrides.get("optimizer") is not None:
        implied["learning_rate"] = None
    if overrides.keys() & {"learning_rate", "optimizer"} and isinstance(saved.get("learning_rate_factor"), Schedule):
        implied["learning_rate_factor"] = 1.0
    return saved | implied | overrides


def _lists_named(argument: str, value: Any) -> set[Any]:
    value = Settings.check("rl.load", {argument: value})[argument]
    return {path_of(name) for name in (value if argument == "sets" else [value]) if name is not None}


def _figures(constraints: Any) -> dict[str, Any]:
    return {key: (x.sign, x.per_episode) for key, x in (check_constraints("constraints", constraints) or {}).items()}


def starts_anew(tensor_name: str) -> bool:
    return any(re.fullmatch(_STARTS[name], tensor_name) for name in _STARTS.keys() & (_PRESENT.get() or {}).keys())


def check_replay(saved: dict[str, Any], overrides: dict[str, Any]) -> None:
    """For a file that holds a replay."""
    for name in _REPLAY_LAYOUT:
        if name in overrides and overrides[name] != saved.get(name):
            raise ValueError(
                f"{name} cannot be changed, because the replay in this file is laid out by it. To do without that "
                "replay, load the agent as it is, and save it without replay=True."
            )


def refusal(names: list[str]) -> ValueError:
    return ValueError(
        f"{' and '.join(names)} cannot be changed, since the saved weights would no longer fit: make a new agent."
    )
