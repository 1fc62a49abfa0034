"""Steps Gymnasium envs in NumPy, giving the same `Outcome` whatever kind of env it is."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
import numpy as np

from tfagents_lite.copies.env_transfer import code_of
from tfagents_lite.copies.outside_use import Watch
from tfagents_lite.core import spaces
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.masks import NO_ACTION
from tfagents_lite.envs.batch import Outcome, View
from tfagents_lite.envs.graph_env import GymnasiumView
from tfagents_lite.envs.host.info_metrics import Tally
from tfagents_lite.envs.host.normalizing_wrappers import keeper_among
from tfagents_lite.reading.protocol import Source
from tfagents_lite.reading.reader import Arrays, Reader, find_mask, find_method
from tfagents_lite.reading.vector_members import is_ale, layers_of
from tfagents_lite.system import private

USUAL_CAP = 27_000
"""The steps after which an episode is taken to be endless, if its env declares no more. It is Atari's half hour."""
_LIMIT_NAMES = (private.TIME_LIMIT, "max_episode_steps", "max_steps", "max_cycles")


class Stepper:
    """B envs on the host. Closing it closes them only if they are `owned`."""

    lags = False
    columns_per_env = 1
    """Above 1 where each player of a game has a column of its own."""

    def __init__(
        self, num_envs: int, env_spaces: EnvSpaces, masked: bool, envs: Sequence[Any], owned: Sequence[Any]
    ) -> None:
        """`envs` are the objects in this process through which the simulators can be stepped."""
        self.num_envs, self.envs, self.watch = num_envs, list(envs), Watch(list(envs))
        for simulator in (env.unwrapped for env in envs):
            if isinstance(simulator, GymnasiumView):
                simulator.forget_traces()
        self._own_spaces, self._masked, self._owned = env_spaces, masked, list(owned)
        self._source = Source()
        self.longest_episode = max(USUAL_CAP, env_spaces.time_limit or 0, *map(_declared_steps, envs))
        self.tally = Tally(num_envs, self.longest_episode)
        self.needs_masks = True
        """If False, an env that gives no mask allows every action."""
        self.checks_after_first_steps: list[Callable[[], None]] = []
        self._none, self._all = np.zeros(num_envs, bool), np.ones(num_envs, bool)
        self._none.flags.writeable = self._all.flags.writeable = False
        self._discrete = isinstance(env_spaces.action, gym.spaces.Discrete)
        self.read_as(None)

    def read_as(self, built_for: EnvSpaces | None, holder: str = "The env") -> None:
        """Gives observations and takes actions in an agent's spaces from the next `reset` on, if they suit the env."""
        self.env_spaces = self._own_spaces.read_as(built_for, holder)
        self._reader = Reader(self.env_spaces, self._masked, self._source)
        self._converts_actions = spaces.to_json(self.env_spaces.action) != spaces.to_json(self._own_spaces.action)

    def pick_from(self, candidates: Any) -> None:
        """Holds the envs to the rules for `candidates` from the next `reset` on, unless `read_as` has already."""
        if candidates is not None and not self.env_spaces.picks:
            self.read_as(self.env_spaces.with_roles(candidates, self.env_spaces.sets))

    def reset(self, seed: int | None) -> View:
        """Env i gets `seed + i`."""
        self.watch.claim()
        self.tally.restart()
        return self._reset(seed)

    def step(self, action: Any, hold_after_end: bool = False) -> Outcome:
        """With `hold_after_end`, an env whose episode ends waits for the next `reset`, if it can."""
        raise NotImplementedError

    @property
    def masked(self) -> bool:
        return bool(self._reader.mask_size)

    def method(self, name: str) -> Any:
        """The env's own, from behind any wrappers; or None."""
        return None

    def layers(self) -> list[Any]:
        """The wrappers and the simulators of the first two envs, which stand for the rest."""
        return [layer for env in self.envs[:2] for layer in layers_of(env)]

    def statistics_keeper(self) -> str | None:
        """The name of a wrapper that rescales the observations by statistics that it goes on updating."""
        return keeper_among(self.layers())

    @property
    def owned(self) -> list[Any]:
        """The envs that `close` will close."""
        return self._owned

    def code(self) -> list[Any]:
        """The classes and the specs of the envs, as `Variables` takes them."""
        layers = self.layers()
        return code_of([*layers, *(x.env for x in layers if isinstance(x, GymnasiumView))])

    def begin_epoch(self) -> None:
        """With `end_epoch`, it checks that envs in other processes still agree with the script's variables."""

    def end_epoch(self) -> None:
        pass

    def pause(self) -> None:
        """Leaves the envs as they were found, but in mid-episode. Another `fit` or `close` follows."""

    def close(self) -> None:
        with ExitStack() as closing:
            while self._owned:
                closing.callback(self._owned.pop().close)

    def _reset(self, seed: int | None) -> View:
        raise NotImplementedError

    def _view(self, arrays: Arrays, masks: Any, over: Collection[int] = ()) -> View:
        reader = self._reader
        if reader.candidates:
            reader.candidates.check_lengths(arrays, over)
        if not reader.mask_size:
            return View(reader.observation(arrays), ())
        try:
            return View(reader.observation(arrays), reader.legal_actions(arrays, masks, over))
        except ValueError as error:
            raise with_remedy(error) from None

    def _unbatch(self, action: Any) -> Sequence[Any]:
        if self._discrete:
            return action.tolist()
        return spaces.rows(self.env_spaces.action, self._in_own_space(action) if self._converts_actions else action)

    def _in_own_space(self, action: Any) -> Any:
        def convert(leaf: spaces.Leaf) -> np.ndarray:
            value = leaf.pick(action).astype(leaf.space.dtype)
            # A bound can round outwards in the agent's dtype.
            return value.clip(leaf.space.low, leaf.space.high) if isinstance(leaf.space, gym.spaces.Box) else value

        return spaces.map_leaves(convert, self._own_spaces.action)


def time_limit(env: Any) -> int | None:
    """The tightest TimeLimit around an env."""
    limits = []
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.wrappers.TimeLimit):
            limits.append(getattr(env, private.TIME_LIMIT))
        env = env.env
    return min(limits, default=getattr(env, "max_episode_steps", None))


def _declared_steps(env: Any) -> int:
    values = [getattr(layer, name, None) for layer in layers_of(env) for name in _LIMIT_NAMES]
    return max((int(x) for x in values if isinstance(x, int | np.integer)), default=0)


def with_remedy(error: ValueError) -> ValueError:
    """Says what to do, if the error is that of a mask that allows nothing."""
    if NO_ACTION not in str(error):
        return error
    return ValueError(
        f"{error} Where nothing is legal any more, end the episode: return terminated=True from that step, in a "
        "wrapper if the env is not yours. If the agent is only to wait, give it an action for that. "
        "Pass a game of turns as its AEC env, not converted to a parallel one."
    )


def spaces_of(env: gym.Env) -> EnvSpaces:
    observation, action = (getattr(env, name, None) for name in ("observation_space", "action_space"))
    return EnvSpaces(observation, action, time_limit(env), is_atari=is_ale(env))


class EnvList(Stepper):
    """Plain envs, stepped in turn. It does less work for each step than `SyncVectorEnv`."""

    def __init__(self, envs: Sequence[gym.Env], masked: bool, owned: bool) -> None:
        count = len(envs)
        super().__init__(count, spaces_of(envs[0]), masked, envs, envs if owned else [])
        self._envs = list(envs)
        self._snapshots: list[list[Any]] = [[None] * count for _ in self._reader.leaves]
        self._masks: list[Any] | None = [None] * count if self._reader.asks_for_masks else None
        self._over: set[int] = set()
        self._terminated: set[int] = set()
        """The envs that wait for a reset, and those of them whose episode was not merely cut."""

    def _reset(self, seed: int | None) -> View:
        self._keepers = [(leaf.snapshot, rows) for leaf, rows in zip(self._reader.leaves, self._snapshots, strict=True)]
        for index in range(self.num_envs):
            self._reset_one(index, None if seed is None else seed + index)
        return self._current_view()

    def step(self, action: Any, hold_after_end: bool = False) -> Outcome:
        self._source.step += 1
        over, keepers, masked, step = self._over, self._keepers, self._masks is not None, self._reader.protocol.step
        actions, rewards, real = self._unbatch(action), [0.0] * self.num_envs, self._all
        if over:
            real = real.copy()
            real[list(over)] = False
        terminated = truncated = self._none
        ended: list[int] = []
        tally = self.tally
        for index, env in enumerate(self._envs):
            if index in over:
                continue
            observation, rewards[index], ends, cut, info = step(env.step, actions[index], index)
            for snapshot, rows in keepers:
                rows[index] = snapshot(observation, index)
            if masked:
                self._keep_mask(index, info, over=ends or cut)
            if tally.watching:
                tally.see(index, info)
            if ends or cut:
                if not ended:
                    terminated, truncated = terminated.copy(), truncated.copy()
                terminated[index], truncated[index] = ends, cut
                ended.append(index)
                tally.end(index, info)
                over.add(index)
                if ends:
                    self._terminated.add(index)
        reward = self._reader.protocol.listed_rewards(rewards)
        final = following = self._current_view()
        if ended and not hold_after_end:
            for index in ended:
                self._reset_one(index, None)
            following = self._current_view()
        return Outcome(reward, terminated, truncated, final, following, real)

    def method(self, name: str) -> Any:
        return find_method(self._envs[0], name)

    def _reset_one(self, index: int, seed: int | None) -> None:
        observation, info = self._reader.protocol.reset(self._envs[index].reset, index, seed=seed)
        for snapshot, rows in self._keepers:
            rows[index] = snapshot(observation, index)
        self._over.discard(index)
        self._terminated.discard(index)
        if self._masks is not None:
            self._keep_mask(index, info, over=False)

    def _keep_mask(self, index: int, info: Mapping[str, Any], over: bool) -> None:
        assert self._masks is not None
        given = find_mask(self._envs[index], info)
        self._masks[index] = self._reader.mask_or_all(given, index, self.needs_masks and not over)

    def _current_view(self) -> View:
        return self._view(self._reader.stack(self._snapshots, self._terminated), self._masks, self._over)
