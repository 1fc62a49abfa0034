"""Tiny envs whose right answers are known, and demonstrations for an agent that needs some."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import tensorflow as tf
from gymnasium.spaces import Box, Dict, Discrete

from tfagents_lite import spaces
from tfagents_lite.envs import GraphEnv
from tfagents_lite.logs.log import Log


class Cue(GraphEnv):
    """Shows -1 or 1, and pays 1 for an action on that side. Only its time limit ends an episode."""

    observation_space, max_episode_steps = Box(-1, 1, (1,)), 5

    def __init__(self, action_space: gym.Space) -> None:
        self.action_space = action_space

    def reset(self, count: int, seed: tf.Tensor) -> tf.Tensor:
        return tf.sign(tf.random.stateless_uniform([count, 1], seed) - 0.5)

    def step(self, state: tf.Tensor, action: tf.Tensor, seed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        side = tf.reshape(tf.cast(action, tf.float32), [-1])
        right = 2 * side - 1 if isinstance(self.action_space, Discrete) else tf.clip_by_value(2 * side, -1, 1)
        reward = (1 + right * state[:, 0]) / 2
        return self.reset(state.shape[0], seed), reward, tf.zeros_like(reward, tf.bool)

    def observe(self, state: tf.Tensor) -> tf.Tensor:
        return state

    def expert(self, observation: np.ndarray) -> Any:
        return int(observation[0] > 0) if isinstance(self.action_space, Discrete) else 0.75 * observation


class Awkward(gym.Env):
    """Random nested observations. It raises on an action that is outside its space, or that its mask forbids."""

    def __init__(self, action_space: gym.Space, masked: bool = False) -> None:
        self.observation_space = Dict(far=Box(1000, 1001, (2,)), room=Discrete(3, start=2))
        self.action_space, self._masked = action_space, masked

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self._elapsed = 0
        return self._show()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self.action_space.contains(action) or (self._masked and action == self._forbidden):
            raise AssertionError(f"The action {action!r} is not legal in {self.action_space}.")
        self._elapsed += 1
        observation, info = self._show()
        return observation, float(self.np_random.normal()), self._elapsed == 6, False, info

    def legal_action(self, observation: Any) -> Any:
        self.action_space.seed(int(self.np_random.integers(2**31)))
        action = self.action_space.sample()
        return self.legal_action(observation) if self._masked and action == self._forbidden else action

    def _show(self) -> tuple[Any, dict[str, Any]]:
        if not self._masked:
            return self.observation_space.sample(), {}
        (size,), (start,) = spaces.categories(self.action_space)  # type: ignore[arg-type]
        self._forbidden = start + self.np_random.integers(size)
        return self.observation_space.sample(), {"action_mask": start + np.arange(size) != self._forbidden}


def demonstrations(env: gym.Env, choose: Callable[[Any], Any], steps: int) -> Log:
    observations, actions, masks, episodes, (observation, info) = [], [], [], [0], env.reset(seed=0)
    for _ in range(steps):
        observations.append(observation)
        actions.append(choose(observation))
        masks += [info["action_mask"]] if "action_mask" in info else []
        observation, _, terminated, truncated, info = env.step(actions[-1])
        episodes.append(episodes[-1] + (terminated or truncated))
        observation, info = env.reset() if terminated or truncated else (observation, info)
    batches = [tf.nest.map_structure(lambda *rows: np.stack(rows), *rows) for rows in (observations, actions)]
    known = {"observation_space": env.observation_space, "action_space": env.action_space}
    return Log.from_arrays(*batches, episodes=episodes[:-1], action_masks=masks or None, **known)
