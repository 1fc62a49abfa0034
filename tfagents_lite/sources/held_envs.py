"""Lets episodes go on from one short `fit` to the next, for as long as the env is the same."""

import functools
from collections.abc import Callable
from contextlib import closing
from multiprocessing.util import Finalize
from numbers import Number
from typing import Any

import gymnasium as gym

from tfagents_lite.copies.outside_use import attributes_of, fingerprint_attributes
from tfagents_lite.copies.variables import Fingerprint, Variables
from tfagents_lite.envs import opening
from tfagents_lite.envs.batch import EnvBatch
from tfagents_lite.envs.graph_env import GraphBatch
from tfagents_lite.envs.host.steppers import EnvList, layers_of
from tfagents_lite.runners.runner import Runner
from tfagents_lite.sources import shared_simulator
from tfagents_lite.sources.env_processes import SpreadEnvs

_LEAST_SHARE = 0.1
"""A `fit` is short if so many of its steps are in episodes that have not ended."""
_MOST_NEW_ENVS = 12
"""So many new envs must agree on an attribute before its new value is taken for a change, and not for chance."""


class HeldEnvs:
    """The envs of a `fit`. Those that a short one leaves wait for the next, or until the agent or the process ends.

    Args:
        env: as `fit` was given it.
        options: the other arguments that shape the envs.
        earlier: those of the agent's last `fit`.
    """

    def __init__(self, env: Any, options: Any, envs: EnvBatch, earlier: "HeldEnvs | None") -> None:
        self._env, self._options, self._stepper = env, options, envs.stepper
        self._close: Callable[[], Any] = (envs.stepper or envs).close
        if self._must_be_closed():
            # Unlike `weakref.finalize`, this runs before Python waits for its child processes, and never in a fork.
            self._close = Finalize(self, self._close, exitpriority=0)
        self._kind = type(envs.env if isinstance(envs, GraphBatch) else envs.stepper.envs[0].unwrapped).__qualname__
        self._is_repeated = earlier is not None and earlier._kind == self._kind
        self._went_on = False
        self.left_by: Runner | None = None
        """The runner whose episodes are waiting."""
        self._left_at = 0
        self._first_attributes: dict[str, int] = {}
        self._checksums: dict[str, list[int]] = {}
        self._state: dict[str, Any] = {}
        if self._stepper:
            self._stepper.watch.is_on = not isinstance(self._stepper, SpreadEnvs)
        if self._stepper and opening.is_remade(env):
            self._checksums = self._variables(env).checksums()
            if not isinstance(self._stepper, SpreadEnvs):
                self._first_attributes = _checksums(attributes_of(self._stepper.envs[0]))
            if isinstance(stepper := self._stepper, EnvList) and stepper.num_envs > 1:
                arguments = env, stepper.code(), stepper.masked, stepper.env_spaces.candidates, self._checksums
                stepper.checks_after_first_steps.append(functools.partial(shared_simulator.check, *arguments))

    def obstacle(self, env: Any, options: Any) -> str | None:
        """Why the waiting host envs cannot serve a `fit` with these arguments, or None."""
        is_remade = opening.is_remade(env)
        if options != self._options or not (env is self._env or (is_remade and opening.is_remade(self._env))):
            return "it has another env, num_envs, processes or info_metrics"
        if self._stepper.watch.has_been_used():
            return "the env has been used since the last one"
        now = self._present_state()
        changed = [name for name, checksum in now.items() if self._state.get(name) != checksum]
        if is_remade and not changed:
            changed = self._changed_variables(env) or self._changes_in_new_envs(env)
        return f"{changed[0]} has changed" if changed else None

    def go_on(self) -> None:
        """The waiting envs serve another `fit`."""
        self._is_repeated = True

    def begin_fit(self, runner: Runner) -> Runner | None:
        """The runner whose episodes go on. There is none if loading weights has changed the agent's step count."""
        self._runner = runner
        self._first_step, self._first_episode = int(runner.context.env_steps), int(runner.episodes.count)
        earlier, self.left_by = self.left_by, None
        self._went_on = earlier is not None and self._first_step == self._left_at
        return earlier if self._went_on else None

    def follow(self, earlier: "HeldEnvs") -> None:
        """Takes over the waiting episodes of in-graph envs, which are all in the runner."""
        self.left_by, self._left_at = earlier.left_by, earlier._left_at

    def end_fit(self, failure: Any, *_: Any) -> None:
        """Keeps the envs for the next `fit`, or closes them. It takes the arguments of an `__exit__`."""
        try:
            if not failure and self._should_wait():
                self._pause()
        finally:
            if failure or self.left_by is None:
                self.close()

    def close(self) -> None:
        self.left_by = None
        self._close()

    def _should_wait(self) -> bool:
        """Whether to keep the envs open. A lone `fit` closes them: `close` may write files that the script reads."""
        runner = self._runner
        under_way, taken = runner.steps_under_way(), int(runner.context.env_steps) - self._first_step
        if runner.envs.disturbed or not under_way.any():
            return False
        if not self._is_repeated:
            return not self._must_be_closed() and int(runner.episodes.count) == self._first_episode
        if self._must_be_closed() and not self._went_on:
            return under_way.max() >= taken // len(under_way)  # One env at least has ended no episode.
        return under_way.sum() >= _LEAST_SHARE * taken

    def _must_be_closed(self) -> bool:
        """Whether closing does anything."""
        if not (self._stepper and self._stepper.owned):
            return False
        idle = (gym.Env.close, gym.Wrapper.close)
        closers = [getattr(layer.close, "__func__", None) for layer in layers_of(self._stepper.envs[0])]
        return isinstance(self._stepper, SpreadEnvs) or any(closer not in idle for closer in closers)

    def _pause(self) -> None:
        if stepper := self._stepper:
            stepper.pause()
            self._state = self._present_state()
        if stepper and opening.is_remade(self._env):
            self._left_variables = self._variables(self._env)
            if isinstance(stepper, SpreadEnvs) and not self._went_on:
                self._first_attributes = self._checksums_of_new_env(self._env, {})
        self.left_by, self._left_at = self._runner, int(self._runner.context.env_steps)

    def _variables(self, env: Any) -> Variables:
        return Variables(env, self._stepper.code())

    def _changed_variables(self, env: Any) -> list[str]:
        """The variables whose change since the last `fit` calls for new envs.

        A tally, which the env itself changes, does not. A new empty list does: the env would write to the old one.
        """
        left, now = self._left_variables, self._variables(env)
        changed, tallies = now.changed_since(left.checksums()), left.changed_since(self._checksums)

        def matters(name: str, old: Any, new: Any) -> bool:
            if name in tallies and (new is old or isinstance(new, Number)):
                return False
            return name in changed or (type(new) is list and not new and new is not old)

        names = [name for name in now.checksums() if name in left.named]
        return [name for name in names if matters(name, left.named[name][0].value, now.named[name][0].value)]

    def _present_state(self) -> dict[str, Any]:
        """All attributes, settings too, of an env that the user can reach and so may change."""
        return {} if len(self._stepper.owned) > 1 else fingerprint_attributes(self._stepper.envs[0])

    def _changes_in_new_envs(self, env: Any) -> list[str]:
        """The attributes in which a new env differs from the first, as it may after a file has changed."""
        if len(self._stepper.owned) == 1 and self._must_be_closed():
            return []  # It may hold something that a second one must not touch.
        kept, first, suspects = attributes_of(self._stepper.envs[0]), self._first_attributes, None
        for _ in range(_MOST_NEW_ENVS):
            try:
                found = self._checksums_of_new_env(env, kept)
            except Exception:  # If the fault stays once the waiting envs are closed, `fit` raises it.
                return ["what the env's function does"]
            suspects = suspects or {
                name: checksum for name, checksum in found.items() if first.get(name, checksum) != checksum
            }
            for name in [name for name in suspects if found.get(name) != suspects[name]]:
                del suspects[name], first[name]
            if not suspects:
                break
        return list(suspects or ())

    def _checksums_of_new_env(self, env: Any, kept: dict[str, Any]) -> dict[str, int]:
        """Of its attributes, but for the objects that it shares with the `kept` one."""
        with closing(opening.open_one(env, self._stepper.masked)) as new:
            pairs = attributes_of(new.envs[0]).items()
            return _checksums({name: x for name, x in pairs if name not in kept or x is not kept[name]})


def _checksums(attributes: dict[str, Any]) -> dict[str, int]:
    return {name: Fingerprint(value).checksum for name, value in attributes.items()}
