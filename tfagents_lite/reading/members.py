"""Reads the envs inside a `SyncVectorEnv` or an `AsyncVectorEnv` before Gymnasium does.

Gymnasium batches what they return without copying or checking it: it casts 0.9 to 0, takes a dict for True, and
lets a reset overwrite the final observation of an env that reuses its array. Afterwards that cannot be seen.
"""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import create_empty_array

from tfagents_lite import spaces
from tfagents_lite.reading.observations import LeafReader
from tfagents_lite.reading.protocol import Protocol, Source, Step
from tfagents_lite.reading.reader import find_mask, read_mask

RUN_BESIDE_ENV = "tfagents_lite_run"
"""Names a method that an `AsyncVectorEnv`'s envs have while we use them: see `_Visitor.run_beside_env`."""


def is_ale(env: Any) -> bool:
    """Whether a plain or a vector env is one of ALE's own, under any wrappers."""
    return any(kind.__module__.startswith("ale_py.") for kind in type(env.unwrapped).__mro__)


class CheckedEnv:
    """Steps one member, and returns copies that Gymnasium can batch without loss.

    Finiteness and categories are checked on the batch, later, since a vector wrapper may yet mend them.
    """

    def __init__(self, env: gym.Env, source: Source, index: int, masked: bool) -> None:
        self.env, self._index, self._masked = env, index, masked
        self._source, self._protocol, self._space = source, Protocol(source), env.observation_space
        usable = [leaf for leaf in spaces.leaves(self._space) if isinstance(leaf.space, spaces.ARRAY_SPACES)]
        self._readers = {leaf.path: LeafReader(leaf, source) for leaf in usable}
        self._whole = self._readers.get(())
        self._dtype, self._shape = self._whole and self._whole.dtype, self._space.shape
        self._scalar = int if self._shape == () and self._dtype == np.int64 else None

    def reset(self, **options: Any) -> tuple[Any, Mapping[str, Any]]:
        observation, info = self._protocol.reset(self.env.reset, self._index, **options)
        return self._observation(observation, False), self._with_mask(info) if self._masked else info

    def step(self, action: Any) -> Step:
        observation, reward, terminated, truncated, info = self._protocol.step(self.env.step, action, self._index)
        if type(observation) is np.ndarray and observation.dtype is self._dtype and observation.shape == self._shape:
            observation = observation.copy()
        elif type(observation) is not self._scalar:
            observation = self._observation(observation, terminated)
        return observation, reward, terminated, truncated, self._with_mask(info) if self._masked else info

    def _observation(self, observation: Any, terminated: bool) -> Any:
        if self._whole:
            return self._leaf(self._whole, observation, terminated)

        def read(leaf: spaces.Leaf) -> Any:
            reader = self._readers.get(leaf.path)  # A vector wrapper may drop the other leaves.
            return self._leaf(reader, observation, terminated) if reader else leaf.pick(observation)

        return spaces.map_leaves(read, self._space)

    def _leaf(self, reader: LeafReader, observation: Any, terminated: bool) -> Any:
        value = reader.snapshot(observation, self._index)
        value = np.array(value) if type(value) is tuple else value
        if getattr(value, "dtype", None) is reader.dtype:
            return value
        return reader.before_batching(value, self._index, terminated)

    def _with_mask(self, info: Mapping[str, Any]) -> Mapping[str, Any]:
        if (given := find_mask(self.env, info)) is None:
            return info
        # An array keeps its form, since a vector wrapper may read it too.
        plain = type(given) is np.ndarray and given.dtype.kind in "biuf"
        return {**info, spaces.MASK_KEY: given.copy() if plain else read_mask(self._source, given, self._index)}


class _StandIn:
    """A member as its vector env sees it: checked in `reset` and `step`, and otherwise itself."""

    def __init__(self, checked: CheckedEnv) -> None:
        vars(self).update(checked_member=checked.env, reset=checked.reset, step=checked.step)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "checked_member"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.checked_member, name, value)


class Members:
    """The envs inside a vector env. This base is for a native one, which has none to look at."""

    def __init__(self, env: VectorEnv, masked: bool, source: Source) -> None:
        self._env, self._masked, self._source = env, masked, source
        self._inner: Any = env.unwrapped
        self.is_atari = is_ale(env)

    def reset(self, **options: Any) -> Any:
        return self._env.reset(**options)

    def step(self, action: Any) -> Any:
        return self._env.step(action)

    def release(self) -> None:
        """Leaves the vector env as it was found."""


class SyncMembers(Members):
    """The stand-ins are in the vector env's list only during our own calls."""

    def __init__(self, env: VectorEnv, masked: bool, source: Source) -> None:
        super().__init__(env, masked, source)
        self.is_atari = all(map(is_ale, self._inner.envs))
        self._originals: list[gym.Env] = []
        self._stand_ins: list[_StandIn] = []

    def reset(self, **options: Any) -> Any:
        return self._call(lambda _: self._env.reset(**options), None)

    def step(self, action: Any) -> Any:
        return self._call(self._env.step, action)

    def _call(self, method: Callable[[Any], Any], argument: Any) -> Any:
        inner = self._inner
        envs, copies = inner.envs, inner.copy
        if envs != self._originals:  # A callback may have replaced one.
            self._originals = list(envs)
            self._stand_ins = [_StandIn(CheckedEnv(x, self._source, i, self._masked)) for i, x in enumerate(envs)]
        try:
            # The reader copies the batch itself, so only a wrapper or a subclass could need Gymnasium's copy.
            inner.envs, inner.copy = list(self._stand_ins), copies and type(self._env) is not SyncVectorEnv
            return method(argument)
        finally:
            if inner.envs != self._stand_ins:  # So may a vector wrapper, during the call.
                envs[:] = [getattr(x, "checked_member", x) for x in inner.envs]
            inner.envs, inner.copy = envs, copies


class AsyncMembers(Members):
    """Sends each process a `_Visitor`, through the vector env's `set_attr` and `call`."""

    def __init__(self, env: VectorEnv, masked: bool, source: Source) -> None:
        super().__init__(env, masked, source)
        inner, self._name = self._inner, f"tfagents_lite_visitor_{id(self)}"
        visitors = [_Visitor(self._name, index, masked) for index in range(inner.num_envs)]
        inner.set_attr(self._name, visitors)
        self.is_atari = all(inner.call(self._name, "arrive"))

    def reset(self, **options: Any) -> Any:
        inner = self._inner
        if not inner.shared_memory and inner.autoreset_mode is AutoresetMode.NEXT_STEP:
            # Here a reset leaves an autoreset pending, which would replace the first step. An idle step uses it up.
            inner.call(self._name, "idle")
            inner.step(create_empty_array(inner.single_action_space, inner.num_envs))
        return self._env.reset(**options)

    def release(self) -> None:
        # After an env's exception its pipe is gone, and after an interruption a call is still pending.
        if all(self._inner.parent_pipes):
            with suppress(gym.error.Error, OSError, EOFError):
                self._inner.call(self._name, "leave")


_COVERED = ("reset", "step", RUN_BESIDE_ENV)


class _Visitor:
    """Lives on an env in an `AsyncVectorEnv`'s process, and routes its `reset` and `step` through a `CheckedEnv`."""

    def __init__(self, name: str, index: int, masked: bool) -> None:
        self._name, self._index, self._masked, self._idle = name, index, masked, False

    def __call__(self, command: str) -> bool:
        """Obeys "arrive", "idle" or "leave", and says whether the env is ALE's."""
        if command == "arrive":
            # Gymnasium passes no env to what it calls, so the env is taken from the worker function that called.
            caller: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
            self._env = next(x for x in caller.f_locals.values() if isinstance(x, gym.Env))
            self._source = Source()
            self._checked = CheckedEnv(self._env, self._source, self._index, self._masked)
            self._own = {name: value for name, value in vars(self._env).items() if name in _COVERED}
            self._cover()
        elif command == "leave":
            self._uncover()
            vars(self._env).pop(self._name, None)
        self._idle = command == "idle"
        return is_ale(self._env)

    def run_beside_env(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls `function(find, *arguments)` in the first env's process, where `find` gives a method by its name."""

        def find(name: str) -> Any:
            return self._env.get_wrapper_attr(name) if self._env.has_wrapper_attr(name) else None

        return function(find, *arguments) if self._index == 0 else None

    def _reset(self, **options: Any) -> Any:
        return (self._placeholder(), {}) if self._idle else self._run(self._checked.reset, **options)

    def _step(self, action: Any) -> Any:
        if self._idle:
            return self._placeholder(), 0.0, False, False, {}
        self._source.step += 1
        return self._run(self._checked.step, action)

    def _placeholder(self) -> Any:
        self._idle = False
        batch = create_empty_array(self._env.observation_space, 1)
        return spaces.map_leaves(lambda leaf: leaf.pick(batch)[0], self._env.observation_space)

    def _run(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        self._uncover()  # While the env runs it has its own methods, which may call each other.
        try:
            return method(*arguments, **options)
        finally:
            self._cover()

    def _cover(self) -> None:
        vars(self._env).update({"reset": self._reset, "step": self._step, RUN_BESIDE_ENV: self.run_beside_env})

    def _uncover(self) -> None:
        attributes = vars(self._env)
        for name in _COVERED:
            del attributes[name]
        attributes.update(self._own)


def members_of(env: VectorEnv, masked: bool, source: Source) -> Members:
    if isinstance(env.unwrapped, SyncVectorEnv):
        return SyncMembers(env, masked, source)
    return (AsyncMembers if isinstance(env.unwrapped, AsyncVectorEnv) else Members)(env, masked, source)
