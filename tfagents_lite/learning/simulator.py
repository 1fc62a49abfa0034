"""In-graph envs that start from logged states: one to train a transition model in, and one that runs it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.envs.graph_env import GraphEnv
from tfagents_lite.logs.columns import Columns
from tfagents_lite.logs.logged_arrays import Rows, count_rows, pick_rows
from tfagents_lite.logs.logged_episodes import LoggedEpisodes
from tfagents_lite.models.transition import JointPolicy, TransitionModel
from tfagents_lite.spaces import EnvSpaces, tensor_specs
from tfagents_lite.trajectory import Nest, shape_of


class LoggedStarts(GraphEnv):
    """Goes wherever a `JointPolicy` says, from the start of a logged stretch and for as long as that lasted.

    Generated and logged steps then have the same mix of early and late ones, so the discriminator cannot
    tell them apart by that.
    """

    def __init__(self, log: LoggedEpisodes, env_spaces: EnvSpaces, horizon: int) -> None:
        self.observation_space, self.action_space = env_spaces.observation, env_spaces.action
        self.max_episode_steps = horizon
        self.__name__ = "a model of its log"  # For the start-up line.
        self._stretches = Rows(log.stretches(horizon))

    def reset(self, count: int, seed: tf.Tensor) -> Nest:
        return self._stretches.sample(tf.random.stateless_uniform([count, 2], seed))

    def step(self, state: Nest, action: Nest, seed: tf.Tensor) -> tuple[Nest, tf.Tensor, tf.Tensor]:
        steps_left = state[1] - 1
        return (action[1], steps_left), tf.zeros_like(steps_left, tf.float32), steps_left <= 0

    def observe(self, state: Nest) -> Nest:
        return state[0]


class Simulator(GraphEnv):
    """A learnt transition model as an env. Episodes start as logged ones did, and last `horizon` steps."""

    def __init__(
        self,
        transitions: TransitionModel,
        first_observations: Nest,
        reward: Callable[[Nest, Nest, Nest], Any],
        horizon: int,
        columns: Columns | None,
    ) -> None:
        self.observation_space, self.action_space = transitions.env_spaces.observation, transitions.env_spaces.action
        self.max_episode_steps = horizon
        self._transitions, self._starts, self._reward = transitions, Rows(first_observations), reward
        self._log_columns = columns
        self._check_reward()

    def reset(self, count: int, seed: tf.Tensor) -> Nest:
        return self._starts.sample(tf.random.stateless_uniform([count, 2], seed))

    def step(self, state: Nest, action: Nest, seed: tf.Tensor) -> tuple[Nest, tf.Tensor, tf.Tensor]:
        distribution = self._transitions.distribution(state, action)
        sample = distribution.choose(tf.random.stateless_uniform(shape_of(distribution.outputs), seed))
        following = self._transitions.next_observation(state, sample)
        reward = tf.cast(self._reward(state, action, following), tf.float32)
        return following, reward, tf.zeros_like(reward, tf.bool)

    def observe(self, state: Nest) -> Nest:
        return state

    def _check_reward(self) -> None:
        states, actions = tensor_specs(self.observation_space, 3), tensor_specs(self.action_space, 3)
        traced = tf.function(lambda *batches: tf.cast(self._reward(*batches), tf.float32), autograph=False)
        try:
            shape = traced.get_concrete_function(states, actions, states).output_shapes
        except Exception as error:
            raise ValueError(
                "reward must be a function (state, action, next_state) of batches, in TensorFlow ops, but it raised "
                f"{type(error).__name__}: {error}\nA state is in {self.observation_space}, and an action in "
                f"{self.action_space}."
            ) from error
        if not shape.is_compatible_with([3]):
            raise ValueError(f"reward must give one number for each step, but for 3 steps it gave shape {shape}.")


def generate(joint: JointPolicy, first_observations: Nest, episodes: int, horizon: int, seed: int | None) -> Nest:
    """Episodes of the policy in the transition model, as the arguments of `Demonstrations.from_arrays`."""
    generator, inputs = np.random.default_rng(seed), joint.zero_inputs(episodes)
    observation = pick_rows(first_observations, generator.integers(count_rows(first_observations), size=episodes))
    steps = []
    for _ in range(horizon):
        noise = tf.constant(generator.random((episodes, joint.noise_size), np.float32))
        action, following = joint.step(inputs._replace(observation=observation), noise).action
        steps.append({"observations": observation, "actions": action, "next_observations": following})
        observation = following
    batches = tf.nest.map_structure(lambda *rows: np.stack(rows, 1).reshape(-1, *rows[0].shape[1:]), *steps)
    return batches | {"episodes": np.repeat(np.arange(episodes), horizon)}
