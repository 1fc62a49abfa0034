"""Steps a Gymnasium `VectorEnv`, in any autoreset mode."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from tfagents_lite.core import spaces
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.envs.batch import Outcome, View
from tfagents_lite.envs.host.steppers import Stepper, time_limit
from tfagents_lite.reading.reader import NO_MASK, Arrays
from tfagents_lite.reading.vector_members import is_ale, is_envpool, members_of, plays_atari
from tfagents_lite.system import private


class VectorStepper(Stepper):
    def __init__(self, env: VectorEnv, masked: bool, owned: bool) -> None:
        inner: Any = env.unwrapped
        _check_steps_all(env)
        observation, action = (getattr(env, f"single_{role}_space", None) for role in ("observation", "action"))
        env_spaces = EnvSpaces(observation, action, _limit_of(env))
        envs = [env, *(inner.envs if isinstance(inner, SyncVectorEnv) else [])]
        super().__init__(env.num_envs, env_spaces, masked, envs, [env] if owned else [])
        self._env = env
        # ale-py writes its mode into metadata that all vector envs share, so the attribute comes first.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(inner, "autoreset_mode", declared))
        # For these, `reset_mask` cancels a pending autoreset. Wrappers and other native envs may ignore it.
        resets_by_mask = isinstance(env, SyncVectorEnv | AsyncVectorEnv | AtariVectorEnv)
        self.lags = self._mode is AutoresetMode.NEXT_STEP and not resets_by_mask
        self._real = self._all
        self._members = members_of(env, self._reader.asks_for_masks, self._source)
        self.watch.run = self._members.run
        self._own_spaces = dataclasses.replace(env_spaces, is_atari=all(self._members.run(None, plays_atari)))
        self.read_as(None)

    def step(self, action: Any, hold_after_end: bool = False) -> Outcome:
        reader, protocol, count, real = self._reader, self._reader.protocol, self.num_envs, self._real
        self._source.step += 1
        action = self._in_own_space(action) if self._converts_actions else action
        batch, rewards, terminated, truncated, info = protocol.step(self._members.step, action, None)
        terminated = protocol.flags("terminated", terminated, count) & real
        truncated = protocol.flags("truncated", truncated, count) & real
        reward, ended = protocol.rewards(rewards, count), terminated | truncated
        if (any_ended := np.count_nonzero(ended)) or self.tally.watching:
            self._tally(info, real, ended)
        if not any_ended:
            self._real = self._all
            final = following = self._view(reader.batch(batch, count), self._masks(info, self._all))
        elif self._mode is AutoresetMode.SAME_STEP:
            arrays, masks = reader.batch(batch, count), self._masks(info, self._all)
            final, following = self._final_view(arrays, masks, info, terminated, ended), self._view(arrays, masks)
        else:
            arrays, masks = reader.batch(batch, count, _indices(terminated)), self._masks(info, ~ended)
            final = following = self._view(arrays, masks, _indices(ended))
            if self.lags:
                self._real = ~ended
            else:
                following = self._reset_ended(arrays, masks, ended)
        return Outcome(reward, terminated, truncated, final, following, real)

    def method(self, name: str) -> Any:
        return self._members.method(name)

    def statistics_keeper(self) -> str | None:
        inner: Any = self._env.unwrapped
        if isinstance(inner, AsyncVectorEnv) and all(inner.call("has_wrapper_attr", "obs_rms")):
            can_freeze = all(inner.call("has_wrapper_attr", "update_running_mean"))
            if not can_freeze or any(inner.get_attr("update_running_mean")):
                return "NormalizeObservation"
        return super().statistics_keeper()

    def pause(self) -> None:
        self._members.release()

    def close(self) -> None:
        try:
            self._members.release()
        finally:
            super().close()

    def _reset(self, seed: int | None) -> View:
        self._real = self._all
        batch, info = self._reader.protocol.reset(self._members.reset, None, seed=seed)
        return self._view(self._reader.batch(batch, self.num_envs), self._masks(info, self._all))

    def _tally(self, info: Mapping[str, Any], real: np.ndarray, ended: np.ndarray) -> None:
        for env in _indices(real if self.tally.watching else ended):
            infos = info.get("final_info", info) if ended[env] and self._mode is AutoresetMode.SAME_STEP else info
            own = _info_of(env, infos) if isinstance(infos, Mapping) else infos[env] or {}
            if self.tally.watching:
                self.tally.see(env, own)
            if ended[env]:
                self.tally.end(env, own)

    def _reset_ended(self, arrays: Arrays, masks: Any, ended: np.ndarray) -> View:
        batch, info = self._reader.protocol.reset(self._members.reset, None, options={"reset_mask": ended.copy()})
        fresh, going = self._reader.batch(batch, self.num_envs), ~ended
        for kept, replaced in zip(arrays, fresh, strict=True):
            replaced[going] = kept[going]
        return self._view(fresh, _merge_masks(masks, self._masks(info, ended), ended))

    def _final_view(
        self, arrays: Arrays, masks: Any, info: Mapping[str, Any], terminated: np.ndarray, ended: np.ndarray
    ) -> View:
        if "final_obs" not in info:
            raise ValueError(
                'The vector env\'s autoreset_mode is SAME_STEP, but an episode ended with no info["final_obs"]. '
                'If it resets at the next step, give its class metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}.'
            )
        over, snapshots = _indices(ended), [list(array) for array in arrays]
        for leaf, rows in zip(self._reader.leaves, snapshots, strict=True):
            for index in over:  # `final_obs` holds None or junk for the envs that go on.
                rows[index] = leaf.snapshot(info["final_obs"][index], index)
        if masks is not None:
            final_info = info.get("final_info")
            known = isinstance(final_info, Mapping) and spaces.MASK_KEY in final_info
            unknown = np.ones((self.num_envs, self._reader.mask_size), bool)
            masks = _merge_masks(masks, self._masks(info["final_info"], self._none) if known else unknown, ended)
        return self._view(self._reader.stack(snapshots, _indices(terminated)), masks, over)

    def _masks(self, info: Mapping[str, Any], acting: np.ndarray) -> Any:
        """`[B, mask_size]`, which must be given if any env is `acting`. An env that gave none gets all ones.

        Masks of candidates may differ in length, so they are a list.
        """
        reader, count = self._reader, self.num_envs
        if not reader.asks_for_masks:
            return None
        ones = np.ones((count, reader.mask_size), bool)
        masks: Any = list(ones) if reader.candidates else ones
        if (rows := info.get(spaces.MASK_KEY)) is None and (rows := _ask_for_masks(self._env)) is None:
            if acting.any() and self.needs_masks:
                raise ValueError(NO_MASK)
            return masks
        given = _indices(info.get(f"_{spaces.MASK_KEY}", self._all))
        if len(given) == count and not reader.env_spaces.lists:
            return reader.mask(rows, None, count).reshape(masks.shape)
        if isinstance(rows, Mapping) or len(rows) != count:
            raise self._source.error(spaces.MASK_KEY, None, f"must hold one mask for each of the {count} envs")
        for index in given:
            masks[index] = reader.mask(rows[index], index)
        return masks


def _check_steps_all(env: VectorEnv) -> None:
    """A pool can answer with whichever envs are ready first, and so in any order."""
    inner: Any = env.unwrapped
    if is_envpool(env) and inner.config["max_num_players"] > 1:
        raise ValueError("This EnvPool env has several players in each game: for games, use a PettingZoo env.")
    at_once = inner.batch_size if is_ale(env) else inner.config["batch_size"] if is_envpool(env) else env.num_envs
    if at_once < inner.num_envs:
        raise ValueError(
            f"This {type(inner).__name__} steps only {at_once} of its {inner.num_envs} games at a time, "
            "but a rollout needs them all: leave its batch_size out."
        )


def _info_of(env: int, info: Mapping[str, Any]) -> dict[str, Any]:
    """A vector env has an array for each key, and under `_key` the envs that gave it."""
    arrays = {key: x for key, x in info.items() if isinstance(x, np.ndarray) and x.ndim and len(x) > env}
    return {
        k: x[env] for k, x in arrays.items() if not str(k).startswith("_") and arrays.get(f"_{k}", {env: True})[env]
    }


def _indices(flags: np.ndarray) -> list[int]:
    return np.asarray(flags).nonzero()[0].tolist()


def _merge_masks(old: Any, new: Any, chosen: np.ndarray) -> Any:
    if isinstance(old, list):
        return [new[env] if is_new else old[env] for env, is_new in enumerate(chosen)]
    return None if old is None else np.where(chosen[:, None], new, old)


def _ask_for_masks(env: Any) -> Any:
    inner = env.unwrapped
    if isinstance(inner, SyncVectorEnv | AsyncVectorEnv) and all(inner.call("has_wrapper_attr", "action_masks")):
        return list(inner.call("action_masks"))
    return next((x.action_masks() for x in (inner, env) if hasattr(x, "action_masks")), None)


def _limit_of(env: VectorEnv) -> int | None:
    inner: Any = env.unwrapped
    if isinstance(inner, SyncVectorEnv):
        return time_limit(inner.envs[0])
    if isinstance(inner, AsyncVectorEnv) and inner.call("has_wrapper_attr", private.TIME_LIMIT)[0]:
        return inner.get_attr(private.TIME_LIMIT)[0]
    if is_envpool(env):  # Where there is no limit, it has the largest int32.
        return limit if (limit := inner.config["max_episode_steps"]) < 2**31 - 1 else None
    return getattr(inner, "max_episode_steps", None)
