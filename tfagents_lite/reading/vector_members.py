"""Reads the members of a `SyncVectorEnv` or an `AsyncVectorEnv` before Gymnasium does.

Gymnasium batches what they return without copying or checking it: it casts 0.9 to 0, takes a dict for True, and
lets a reset overwrite the final observation of an env that reuses its array. Afterwards that cannot be seen.
"""

import copy
import functools
import gc
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from tfagents_lite.core import spaces
from tfagents_lite.reading.leaves import LeafReader, pick_leaf, read_mask
from tfagents_lite.reading.protocol import Protocol, Source, Step
from tfagents_lite.reading.reader import find_mask, find_method

RUN_BESIDE_ENV = "tfagents_lite_run"
"""Envs in other processes offer this `method`. It calls `function(find, *arguments)` in the first env's process, where
`find` gives that env's own methods by name."""
MEMBER_PREFIX = "tfagents_lite_member"
"""Of the attribute that an `AsyncVectorEnv`'s envs have while we use them."""


def is_ale(env: Any) -> bool:
    """Whether a plain or a vector env is one of ALE's own, under any wrappers."""
    return _is_from("ale_py.", env)


def is_envpool(env: Any) -> bool:
    return _is_from("envpool.", env)


def plays_atari(env: Any) -> bool:
    return is_ale(env) or _is_from("envpool.atari.", env)


def _is_from(package: str, env: Any) -> bool:
    return any(kind.__module__.startswith(package) for kind in type(env.unwrapped).__mro__)


def layers_of(env: Any) -> list[Any]:
    """An env's wrappers from the outside in, and then the env itself."""
    layers = [env]
    while layers[-1] is not env.unwrapped and (inner := vars(layers[-1]).get("env")) is not None:
        layers.append(inner)
    return layers if layers[-1] is env.unwrapped else [*layers, env.unwrapped]


def run_on(envs: Sequence[Any], count: int | None, function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """`function(env, *arguments)` for the first `count` envs, or for all."""
    return [function(env, *arguments) for env in envs[:count]]


def remote_method(run_on_first: Callable[..., Any], name: str) -> Callable[..., Any] | None:
    """`find_method` for an env in another process, where `run_on_first` calls a function with it."""
    if name == RUN_BESIDE_ENV:
        return functools.partial(run_on_first, _call_with_find)
    if run_on_first(operator.methodcaller("has_wrapper_attr", name)):
        return functools.partial(run_on_first, _call_method, name)
    return None


def _call_with_find(env: gym.Env, function: Callable[..., Any], *arguments: Any) -> Any:
    return function(functools.partial(find_method, env), *arguments)


def _call_method(env: gym.Env, name: str, *arguments: Any) -> Any:
    return env.get_wrapper_attr(name)(*arguments)


class CheckedEnv:
    """Steps one member, and returns copies that Gymnasium can batch without loss.

    Finiteness and categories are checked on the batch, later, since a vector wrapper may yet mend them.
    """

    def __init__(self, env: gym.Env, source: Source, index: int, masked: bool) -> None:
        self.env, self._index, self._masked = env, index, masked
        self._source, self._protocol, self._space = source, Protocol(source), env.observation_space
        usable = [leaf for leaf in spaces.leaves(self._space) if isinstance(leaf.space, spaces.ARRAY_SPACES)]
        self._readers = {leaf.path: LeafReader(leaf, source) for leaf in usable}
        self._whole, self._has_lists = self._readers.get(()), any(x.is_list for x in spaces.leaves(self._space))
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
            if leaf.is_list:  # Gymnasium casts none, so it only needs a copy.
                return copy.deepcopy(pick_leaf(leaf, observation, self._source, self._index))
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
        if (
            self._has_lists
        ):  # The masks may differ in length, and Gymnasium would try to stack them if they were arrays.
            return {**info, spaces.MASK_KEY: bytearray(read_mask(self._source, given, self._index))}
        # An array keeps its form, since a vector wrapper may read it too.
        plain = type(given) is np.ndarray and given.dtype.kind in "biuf"
        return {**info, spaces.MASK_KEY: given.copy() if plain else read_mask(self._source, given, self._index)}


class Members:
    """The envs inside a vector env. This base is for a native one, which is its own only member."""

    def __init__(self, env: VectorEnv, masked: bool, source: Source) -> None:
        self._env, self._masked, self._source = env, masked, source
        self._inner: Any = env.unwrapped

    def reset(self, **options: Any) -> Any:
        return self._call(lambda _: self._env.reset(**options), None)

    def step(self, action: Any) -> Any:
        return self._call(self._env.step, action)

    def run(self, count: int | None, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """As `run_on`, in whichever process holds each member."""
        return [function(self._env, *arguments)]

    def method(self, name: str) -> Any:
        return getattr(self._inner, name, None)

    def release(self) -> None:
        """Leaves the vector env as it was found. It can still be used afterwards."""

    def _call(self, method: Callable[[Any], Any], argument: Any) -> Any:
        return method(argument)


class _StandIn:
    """Takes an object's place in a list. It has some methods of its own, and passes all else on."""

    def __init__(self, original: Any, **methods: Any) -> None:
        vars(self).update(methods, stands_for=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "stands_for"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.stands_for, name, value)


class _ListedMembers(Members):
    """Gymnasium reaches its members through a list. Only during our own calls, that list holds stand-ins."""

    list_name: str

    def __init__(self, env: VectorEnv, masked: bool, source: Source) -> None:
        super().__init__(env, masked, source)
        self._originals: list[Any] = []
        self._stand_ins: list[_StandIn] = []
        # The reader copies the batch itself, so only a wrapper or a subclass could need Gymnasium's copy.
        self._settings = {"copy": False} if type(env) in (SyncVectorEnv, AsyncVectorEnv) else {}

    def _call(self, method: Callable[[Any], Any], argument: Any) -> Any:
        attributes, name = vars(self._inner), self.list_name
        found = {key: attributes[key] for key in (name, *self._settings)}
        if found[name] != self._originals:  # A callback may have replaced a member.
            self._originals = list(found[name])
            self._stand_ins = [self._stand_in(index, x) for index, x in enumerate(self._originals)]
        try:
            attributes.update(self._settings)
            attributes[name] = list(self._stand_ins)
            return method(argument)
        finally:
            if attributes[name] != self._stand_ins:  # So may a vector wrapper, and Gymnasium drops one that has failed.
                found[name][:] = [x.stands_for if isinstance(x, _StandIn) else x for x in attributes[name]]
            attributes.update(found)

    def _stand_in(self, index: int, original: Any) -> _StandIn:
        raise NotImplementedError


class SyncMembers(_ListedMembers):
    list_name = "envs"

    def run(self, count: int | None, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        return run_on(self._inner.envs, count, function, *arguments)

    def method(self, name: str) -> Any:
        return find_method(self._inner.envs[0], name)

    def _stand_in(self, index: int, original: Any) -> _StandIn:
        checked = CheckedEnv(original, self._source, index, self._masked)
        return _StandIn(original, reset=checked.reset, step=checked.step)


class AsyncMembers(_ListedMembers):
    """Gives each process's env a `_RemoteMember`, to which the stand-ins for the pipes send Gymnasium's commands."""

    list_name = "parent_pipes"

    def __init__(self, env: VectorEnv, masked: bool, source: Source) -> None:
        super().__init__(env, masked, source)
        if self._inner.worker is not None:
            raise ValueError(
                "This AsyncVectorEnv has a worker function of its own, whose steps cannot be checked. Leave worker "
                "out, and move what it does into a wrapper, or into the function that makes each env."
            )
        self._settings["shared_memory"] = False  # Only Gymnasium's own commands can write to it.
        self._name, mode = f"{MEMBER_PREFIX}_{id(self)}", self._inner.autoreset_mode
        self._unsent = [_RemoteMember(self._name, index, masked, mode) for index in range(self._inner.num_envs)]

    def _call(self, method: Callable[[Any], Any], argument: Any) -> Any:
        self._send_members()
        return super()._call(method, argument)

    def run(self, count: int | None, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        self._send_members()
        return list(self._inner.call(self._name, "run", (count, function, arguments))[:count])

    def method(self, name: str) -> Any:
        return remote_method(lambda *call: self.run(1, *call)[0], name)

    def release(self) -> None:
        # After an env's exception its pipe is gone, and after an interruption a call is still pending.
        if not self._unsent and all(self._inner.parent_pipes):
            with suppress(gym.error.Error, OSError, EOFError):
                self._unsent = list(self._inner.call(self._name, "leave", None))

    def _send_members(self) -> None:
        if self._unsent:
            self._inner.set_attr(self._name, self._unsent)
            self._unsent = []

    def _stand_in(self, index: int, original: Any) -> _StandIn:
        at_once = vars(self._inner).get("max_concurrency")  # Gymnasium 1.3 has no such limit.
        waits_for = self._originals[index - at_once] if at_once and index >= at_once else None
        name = self._name

        def send(message: tuple[str, Any]) -> None:
            if message[0] in ("reset", "reset-noop", "step"):
                message = "_call", (name, message, {})  # What the vector env's own `call` sends.
                if waits_for:
                    waits_for.poll(None)
            original.send(message)

        return _StandIn(original, send=send, recv=original.recv)


class _RemoteMember:
    """Obeys a command as the worker of an `AsyncVectorEnv` does, but steps the env through a `CheckedEnv`."""

    def __init__(self, name: str, index: int, masked: bool, mode: AutoresetMode) -> None:
        self._name, self._index, self._masked, self._mode = name, index, masked, mode
        self._source, self._has_ended = Source(), False
        self._observation: Any = None

    def __call__(self, command: str, data: Any) -> Any:
        if command == "step":
            return self._step(data)
        if command == "reset":
            return self._reset(**data)
        if command == "reset-noop":
            return self._observation, {}
        if command == "run":
            count, function, arguments = data
            return function(self._checked.env, *arguments) if count is None or self._index < count else None
        # It leaves, and returns itself without the env, so that a later `fit` knows of a pending autoreset.
        delattr(self._checked.env, self._name)
        del self._checked
        return self

    @functools.cached_property
    def _checked(self) -> CheckedEnv:
        """Gymnasium passes no env to an attribute that it calls, so this looks up the env that holds it."""
        # `gc.get_referrers` would look inside every object, which can crash a process that was forked from threads.
        objects = (x for generation in range(3) for x in gc.get_objects(generation))
        env = next(x for x in objects if issubclass(type(x), gym.Env) and vars(x).get(self._name) is self)
        return CheckedEnv(env, self._source, self._index, self._masked)

    def _reset(self, **options: Any) -> tuple[Any, Mapping[str, Any]]:
        self._observation, info = self._checked.reset(**options)
        self._has_ended = False
        return self._observation, info

    def _step(self, action: Any) -> Step:
        self._source.step += 1
        if self._has_ended and self._mode is AutoresetMode.NEXT_STEP:
            observation, info = self._reset()
            return observation, 0.0, False, False, info
        observation, reward, terminated, truncated, info = self._checked.step(action)
        self._observation, self._has_ended = observation, terminated or truncated
        if self._has_ended and self._mode is AutoresetMode.SAME_STEP:
            info = {"final_info": info, "final_obs": observation, **self._reset()[1]}
        return self._observation, reward, terminated, truncated, info


def members_of(env: VectorEnv, masked: bool, source: Source) -> Members:
    if isinstance(env.unwrapped, SyncVectorEnv):
        return SyncMembers(env, masked, source)
    return (AsyncMembers if isinstance(env.unwrapped, AsyncVectorEnv) else Members)(env, masked, source)
