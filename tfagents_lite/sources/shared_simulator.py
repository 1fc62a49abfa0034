"""Finds copies of an env that play in one simulator, such as a global or a class attribute."""

import copy
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any

from tfagents_lite.copies.variables import Variables
from tfagents_lite.envs.host.steppers import Stepper
from tfagents_lite.envs.opening import open_one
from tfagents_lite.sources.env_processes import play_at_random

_STEPS = 16
_PLAIN = (type(None), bool, int, float, str, list, dict, set)


def check(env: Any, code: Sequence[Any], masked: bool, candidates: Any, checksums: dict[str, list[int]]) -> None:
    """Call it after the first steps, with the `checksums` from before them. Most envs have changed no variable.

    A tally, such as a curriculum's count, is shared on purpose. It differs from a simulator in that no reset clears it.
    """
    variables = Variables(env, code)
    if not (changed := [name for name in variables.changed_since(checksums) if name in variables.users]):
        return
    opener = functools.partial(open_one, masked=masked, candidates=candidates)
    try:
        with warnings.catch_warnings(action="ignore"):
            alone, after, beside = (_trial(env, code, opener, changed, x) for x in ("never", "before", "in turns"))
    except Exception:  # It cannot be copied, or takes no random actions.
        return
    if alone == after != beside:  # Another copy matters only while it plays: a reset clears what it left.
        raise ValueError(
            f"The copies of this env share one state, in {' and '.join(changed[:3])}, so each spoils the others' "
            "episodes. Make that in the env's __init__ and keep it on self, or pass num_envs=1."
        )


def _trial(
    env: Any, code: Sequence[Any], opener: Callable[[Any], Stepper], changed: list[str], other_plays: str
) -> list[Any]:
    """The rows of a new env's seeded steps. It plays on copies of the user's variables, which stay as they were."""
    with ExitStack() as undo:
        copies: dict[int, Any] = {}
        originals = Variables(env, code)
        for name in originals.users:
            for value, _, assign in originals.named[name]:
                if assign and (name in changed or type(value) in _PLAIN):
                    assign(copy.deepcopy(value, copies) if name in changed else copy.copy(value))
                    undo.callback(assign, value)
        env = copy.deepcopy(env, copies)
        variables = Variables(env, code)
        undo.enter_context(variables.seeded_alike())
        steppers = [undo.enter_context(closing(opener(env))) for _ in range(2)]
        ours, other = (_steps(envs, variables, seed) for seed, envs in enumerate(steppers))
        if other_plays == "in turns":
            return [row for row, _ in zip(ours, other, strict=True)]
        if other_plays == "before":
            list(other)
        return list(ours)


def _steps(envs: Stepper, variables: Variables, seed: int) -> Iterator[list[float]]:
    play = play_at_random(envs, seed)
    for step in range(1 + _STEPS):
        variables.seed(1000 * seed + step)  # Before each call, since to share a generator does no harm.
        yield next(play)
