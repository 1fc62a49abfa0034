"""Steps Gymnasium envs in NumPy, giving the same `Outcome` whatever kind of env it is."""

import functools
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from tfagents_lite import spaces
from tfagents_lite.compiling import private
from tfagents_lite.envs.batch import Outcome, View
from tfagents_lite.envs.reading import Reader


class Stepper:
    """B envs on the host. Closing it closes them only if they are `owned`."""

    lags = False

    def __init__(self, num_envs: int, env_spaces: spaces.EnvSpaces, masked: bool, owned: Sequence[Any]) -> None:
        self.num_envs, self.env_spaces, self._owned = num_envs, env_spaces, list(owned)
        self._reader = Reader(env_spaces, masked)
        self._asks_for_masks = bool(self._reader.mask_size) and not env_spaces.mask_in_observation

    def reset(self, seed: int | None) -> View:
        """Env i gets `seed + i`."""
        raise NotImplementedError

    def step(self, action: Any, park: bool = False) -> Outcome:
        """With `park`, an env whose episode ends waits for the next `reset`, if it can."""
        raise NotImplementedError

    def close(self) -> None:
        with ExitStack() as closing:
            while self._owned:
                closing.callback(self._owned.pop().close)


def time_limit(env: Any) -> int | None:
    """The tightest TimeLimit around an env."""
    limits = []
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.wrappers.TimeLimit):
            limits.append(getattr(env, private.TIME_LIMIT))
        env = env.env
    return min(limits, default=getattr(env, "max_episode_steps", None))


class EnvList(Stepper):
    """Plain envs, stepped in turn. It does less work for each step than `SyncVectorEnv`."""

    def __init__(self, envs: Sequence[gym.Env], masked: bool, owned: bool) -> None:
        first = envs[0]
        found = (getattr(first, name, None) for name in ("observation_space", "action_space"))
        env_spaces = spaces.EnvSpaces(*found, time_limit(first))  # type: ignore[call-arg]
        super().__init__(len(envs), env_spaces, masked, envs if owned else [])
        self._envs = list(envs)
        self._observations: list[Any] = [None] * len(envs)
        self._masks: list[Any] = [None] * len(envs)
        self._parked = [False] * len(envs)

    def reset(self, seed: int | None) -> View:
        for index in range(self.num_envs):
            self._reset_one(index, None if seed is None else seed + index)
        return self._view()

    def step(self, action: Any, park: bool = False) -> Outcome:
        count, reader = self.num_envs, self._reader
        reader.step += 1
        rewards, terminated, truncated = [0.0] * count, np.zeros(count, bool), np.zeros(count, bool)
        real, ended = np.logical_not(self._parked), []
        for index, (env, one_action) in enumerate(zip(self._envs, self._unbatch(action), strict=True)):
            if self._parked[index]:
                continue
            result = env.step(one_action)
            if len(result) != 5:
                raise ValueError(
                    f"The env's step returned {len(result)} values, as in the old Gym API: Gymnasium's returns "
                    "(observation, reward, terminated, truncated, info)."
                )
            self._observations[index], rewards[index], ends, cut, info = result  # type: ignore[call-overload]
            if self._asks_for_masks:
                self._read_mask(index, info, over=ends or cut)
            if ends or cut:
                terminated[index], truncated[index], self._parked[index] = ends, cut, True
                ended.append(index)
        reward = reader.rewards(rewards, count)
        final = following = self._view()
        if ended and not park:
            for index in ended:
                self._reset_one(index, None)
            following = self._view()
        return Outcome(reward, terminated, truncated, final, following, real)

    def _reset_one(self, index: int, seed: int | None) -> None:
        result = self._envs[index].reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise ValueError("The env's reset must return (observation, info), as Gymnasium's API has it.")
        self._observations[index], self._parked[index] = result[0], False
        if self._asks_for_masks:
            self._read_mask(index, result[1], over=False)

    def _read_mask(self, index: int, info: dict[str, Any], over: bool) -> None:
        env = self._envs[index]
        if over and spaces.MASK_KEY not in info and not env.has_wrapper_attr("action_masks"):
            self._masks[index] = np.ones(self._reader.mask_size, bool)
        else:
            self._masks[index] = self._reader.mask(info, lambda: env.get_wrapper_attr("action_masks")())

    def _view(self) -> View:
        return self._reader.view(self._reader.stack(self._observations), self._masks, self._parked)

    def _unbatch(self, action: Any) -> Sequence[Any]:
        space = self.env_spaces.action
        if isinstance(space, gym.spaces.Discrete):
            return action.tolist()
        rows = (functools.partial(spaces.row, batch=action, index=index) for index in range(self.num_envs))
        return [spaces.map_leaves(row, space) for row in rows]


class VectorStepper(Stepper):
    """A `VectorEnv` in any autoreset mode."""

    def __init__(self, env: VectorEnv, masked: bool, owned: bool) -> None:
        env_spaces = spaces.EnvSpaces(env.single_observation_space, env.single_action_space, _limit_of(env))
        super().__init__(env.num_envs, env_spaces, masked, [env] if owned else [])
        self._env = env
        # ale-py writes its mode into metadata that all vector envs share, so the attribute comes first.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        self.lags = self._mode is AutoresetMode.NEXT_STEP and not _resets_by_mask(env)
        self._resetting = np.zeros(env.num_envs, bool)

    def reset(self, seed: int | None) -> View:
        self._resetting = np.zeros(self.num_envs, bool)
        batch, info = self._env.reset(seed=seed)
        return self._reader.view(self._reader.copy(batch, self.num_envs), self._masks(info))

    def step(self, action: Any, park: bool = False) -> Outcome:
        reader, real = self._reader, ~self._resetting
        reader.step += 1
        batch, rewards, terminated, truncated, info = self._env.step(action)
        terminated, truncated = np.asarray(terminated, bool) & real, np.asarray(truncated, bool) & real
        reward, ended = reader.rewards(rewards, self.num_envs), terminated | truncated
        arrays = reader.copy(batch, self.num_envs)
        already_reset = self._mode is AutoresetMode.SAME_STEP
        masks = self._masks(info)
        final = following = reader.view(arrays, masks, False if already_reset else ended)
        if self.lags:
            self._resetting = ended
        elif ended.any() and already_reset:
            final = self._final_view(arrays, masks, info, ended)
        elif ended.any():
            batch, info = self._env.reset(options={"reset_mask": ended.copy()})
            masks = self._merge_masks(masks, self._masks(info), ended)
            following = reader.view(self._merge(arrays, reader.copy(batch, self.num_envs), ended), masks)
        return Outcome(reward, terminated, truncated, final, following, real)

    def _final_view(self, arrays: list[np.ndarray], masks: Any, info: dict[str, Any], ended: np.ndarray) -> View:
        # `final_obs` holds None or junk for the envs that go on.
        filler = info["final_obs"][int(np.argmax(ended))]
        finals = self._reader.stack([x if over else filler for x, over in zip(info["final_obs"], ended, strict=True)])
        if self._asks_for_masks:
            known = spaces.MASK_KEY in info.get("final_info", {})
            masks = self._merge_masks(masks, self._masks(info["final_info"]) if known else True, ended)
        return self._reader.view(self._merge(arrays, finals, ended), masks, ended)

    def _masks(self, info: dict[str, Any]) -> Any:
        """`[B, mask_size]`. Envs that gave no mask in this info get all ones."""
        if not self._asks_for_masks:
            return None
        masks = np.ones((self.num_envs, self._reader.mask_size), bool)
        rows = info.get(spaces.MASK_KEY)
        if rows is None:
            rows = _ask_for_masks(self._env)
        for index in np.flatnonzero(info.get(f"_{spaces.MASK_KEY}", [True] * self.num_envs)):
            given = {} if rows is None else {spaces.MASK_KEY: rows[index]}
            masks[index] = self._reader.mask(given, lambda: self._env.action_masks())  # type: ignore[attr-defined]
        return masks

    @staticmethod
    def _merge(old: list[np.ndarray], new: list[np.ndarray], chosen: np.ndarray) -> list[np.ndarray]:
        for kept, replaced in zip(old, new, strict=True):
            replaced[~chosen] = kept[~chosen]
        return new

    @staticmethod
    def _merge_masks(old: Any, new: Any, chosen: np.ndarray) -> Any:
        return None if old is None else np.where(chosen[:, None], new, old)


def _ask_for_masks(env: VectorEnv) -> Any:
    inner: Any = env.unwrapped
    if isinstance(inner, SyncVectorEnv | AsyncVectorEnv):
        return inner.call("action_masks") if all(inner.call("has_wrapper_attr", "action_masks")) else None
    return inner.action_masks() if hasattr(inner, "action_masks") else None


def _resets_by_mask(env: VectorEnv) -> bool:
    """Whether `reset_mask` is known to cancel a pending autoreset. Wrappers and native envs may ignore it."""
    if isinstance(env, AsyncVectorEnv):
        return env.shared_memory
    return isinstance(env, SyncVectorEnv) or type(env).__name__ == "AtariVectorEnv"


def _limit_of(env: VectorEnv) -> int | None:
    inner: Any = env.unwrapped
    if isinstance(inner, SyncVectorEnv):
        return time_limit(inner.envs[0])
    if isinstance(inner, AsyncVectorEnv) and inner.call("has_wrapper_attr", private.TIME_LIMIT)[0]:
        return inner.get_attr(private.TIME_LIMIT)[0]
    return getattr(inner, "max_episode_steps", None)
