"""Tiny envs whose right answers are known."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import tensorflow as tf
from gymnasium.spaces import Box, Dict, Discrete, Sequence

from tfagents_lite.core import spaces
from tfagents_lite.envs import GraphEnv
from tfagents_lite.logs.log import Log

CUES = 8
"""With two cues, up to half of all untrained networks would answer both. With eight, it is one in 256."""


class Cue(GraphEnv):
    """Shows a random cue. An odd one pays 1 for a high action, and an even one for a low action.

    Only its time limit ends an episode. The actions are `Discrete(2)` or `Box(-1, 1, (1,))`.
    """

    observation_space, max_episode_steps = Discrete(CUES), 5

    def __init__(self, action_space: gym.Space) -> None:
        self.action_space = action_space

    def reset(self, count: int, seed: tf.Tensor) -> tf.Tensor:
        return tf.random.stateless_uniform([count], seed, 0, CUES, tf.int32)

    def step(self, state: tf.Tensor, action: tf.Tensor, seed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        reward = self.reward(state, action)
        return self.reset(state.shape[0], seed), reward, tf.zeros_like(reward, tf.bool)

    def observe(self, state: tf.Tensor) -> tf.Tensor:
        return state

    def reward(self, cues: Any, actions: Any) -> tf.Tensor:
        """From 0 to 1. A Box action earns all of it from halfway to its bound, which a squashed policy can reach."""
        actions = tf.reshape(tf.cast(actions, tf.float32), [-1])
        sides = 2 * actions - 1 if isinstance(self.action_space, Discrete) else tf.clip_by_value(2 * actions, -1, 1)
        return (1 + sides * tf.cast(2 * (cues % 2) - 1, tf.float32)) / 2

    def score(self, actor: Any) -> float:
        """The mean reward of an `agent.actor()` over all cues: 1 at best, and 0.5 by chance."""
        actions = []
        for cue in range(CUES):
            actor.reset()
            actions.append(actor(cue))
        return float(np.mean(self.reward(np.arange(CUES), np.array(actions))))

    def expert_log(self) -> Log:
        return self._log(lambda cues, random: self._actions((2 * (cues % 2) - 1) * random.uniform(0.6, 0.9, len(cues))))

    def random_log(self) -> Log:
        """Its actions ignore the cue, so only its rewards show the answers."""
        return self._log(lambda cues, random: self._actions(random.uniform(-1, 1, len(cues))))

    def _actions(self, sides: np.ndarray) -> np.ndarray:
        if isinstance(self.action_space, Discrete):
            return (sides > 0).astype(np.int64)
        return sides[:, None].astype(np.float32)

    def _log(self, choose: Callable[[np.ndarray, np.random.Generator], np.ndarray], steps: int = 1000) -> Log:
        random = np.random.default_rng(0)
        cues = random.integers(CUES, size=steps + 1)
        actions = choose(cues[:-1], random)
        return Log.from_arrays(
            cues[:-1],
            actions,
            rewards=self.reward(cues[:-1], actions).numpy(),
            next_observations=cues[1:],
            episodes=np.arange(steps) // self.max_episode_steps,
            terminated=np.zeros(steps, bool),
            observation_space=self.observation_space,
            action_space=self.action_space,
        )


class Awkward(gym.Env):
    """Random nested observations. It raises on an action that is outside its space, or that its mask forbids.

    Args:
        lists: each key of the observation that is a list of 2 or 3 items. The action picks from that named "picked".
    """

    def __init__(self, action_space: gym.Space, masked: bool = False, lists: tuple[str, ...] = ()) -> None:
        parts: dict[str, Any] = {key: Sequence(Box(-1, 1, (2,)), stack=True) for key in lists}
        self.observation_space: Any = Dict(far=Box(1000, 1001, (2,)), room=Discrete(3, start=2), **parts)
        self.action_space, self._masked, self._lists = action_space, masked, lists

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self._elapsed = 0
        return self._show()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self.action_space.contains(action) or (self._legal is not None and not self._allows(action)):
            raise AssertionError(f"The action {action!r} is not legal in {self.action_space}.")
        self._elapsed += 1
        observation, info = self._show()
        return observation, float(self.np_random.normal()), self._elapsed == 6, False, info

    def random_log(self, steps: int = 12) -> Log:
        rows: list[dict[str, Any]] = []
        observation, info = self.reset(seed=0)
        self.action_space.seed(0)
        for _ in range(steps):
            masks = {"action_masks": info["action_mask"]} if self._masked else {}
            action = self.action_space.sample(None if self._legal is None else np.int8(self._legal))
            row = {"observations": observation, "actions": action} | masks
            observation, reward, terminated, _, info = self.step(action)
            rows.append(row | {"rewards": reward, "terminated": terminated})
            if terminated:
                observation, info = self.reset()
        lists = {key: [row["observations"].pop(key) for row in rows] for key in self._lists}
        arrays = tf.nest.map_structure(lambda *values: np.stack(values), *rows)
        arrays["observations"] |= lists
        return Log.from_arrays(**arrays, observation_space=self.observation_space, action_space=self.action_space)

    def _allows(self, action: Any) -> bool:
        return bool(self._legal[action - self.action_space.start])  # type: ignore[attr-defined]

    def _show(self) -> tuple[Any, dict[str, Any]]:
        lengths = {key: (int(self.np_random.integers(2, 4)), None) for key in self._lists}
        observation = self.observation_space.sample(dict.fromkeys(self.observation_space) | lengths)
        self._legal: Any = None
        if not (self._masked or "picked" in lengths):
            return observation, {}
        size = spaces.mask_size(self.action_space)
        count = len(observation["picked"]) if "picked" in lengths else size
        mask = np.arange(size) != (self.np_random.integers(count) if self._masked else -1)
        self._legal = mask & (np.arange(size) < count)
        return observation, {"action_mask": mask} if self._masked else {}
