"""In-graph envs that start from logged states: one to train a transition model in, and one that runs it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.spaces import tensor_specs
from tfagents_lite.core.trajectory import Nest, select, shape_of, unfold_batch
from tfagents_lite.envs.graph_env import GraphEnv
from tfagents_lite.envs.host.info_metrics import STRAYED
from tfagents_lite.log_models.coverage import Support
from tfagents_lite.log_models.ensemble import MEMBERS, LogModel, Situation, for_each_member
from tfagents_lite.log_models.transition import JointPolicy, TransitionModel
from tfagents_lite.logs.arrays import Rows, count_rows, pick_rows
from tfagents_lite.logs.log import Log
from tfagents_lite.logs.transitions import LoggedEpisodes


class _State(NamedTuple):
    situation: Situation
    overshoot: tf.Tensor
    strays: tf.Tensor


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

    def step_action_specs(self, action: Nest) -> Nest:
        return action, tensor_specs(self.observation_space, tf.nest.flatten(action)[0].shape[0])


class Simulator(GraphEnv):
    """A learnt transition model as an env. Episodes start as logged ones did, and last at most `horizon` steps.

    A step *strays* if the log does not support it, so that the model can only guess. With `cautious`, it pays less
    than any logged step, and goes on as if the logging policy had acted. So no agent can profit from a guess.
    """

    def __init__(
        self,
        transitions: TransitionModel,
        log: Log,
        reward: Callable[[Nest, Nest, Nest], Any] | None,
        horizon: int,
        cautious: bool,
        seed: int,
    ) -> None:
        self.observation_space, self.action_space = transitions.env_spaces.observation, transitions.env_spaces.action
        self.max_episode_steps, self.log_columns = horizon, log.columns
        self._transitions, self._reward, self._cautious = transitions, reward, cautious
        if reward is not None:
            self._check_reward()
        elif log.rewards is None:
            raise ValueError(
                "The log has no rewards to learn: read it with reward=..., or pass a reward function here."
            )
        self._model = LogModel.of(log, seed)
        self._support, steps = self._model.derived(Support), self._model.steps
        self._starts, rewards = Rows(pick_rows(self._model.situations, steps.firsts)), steps.rewards
        if reward is not None:
            rows = self._model.sample[steps.has_successor[self._model.sample]]
            batches = pick_rows((steps.observations, steps.actions, steps.next_observations), rows)
            rewards = np.asarray(reward(*tf.nest.map_structure(tf.constant, batches)), np.float64)
        self._worst, self._penalty = float(rewards.min()), float(rewards.std() or abs(rewards.mean()) or 1)

    def reset(self, count: int, seed: tf.Tensor) -> Nest:
        zeros = tf.zeros([count])
        return _State(self._starts.sample(tf.random.stateless_uniform([count, 2], seed)), zeros, zeros)

    def step(self, state: Nest, action: Nest, seed: tf.Tensor) -> tuple[Nest, tf.Tensor, tf.Tensor]:
        model, transitions, situation = self._model, self._transitions, state.situation
        observation, widths = situation.observation, [model.noise_size, transitions.codec.width, 1, 1]
        noise = tf.split(tf.random.stateless_uniform([shape_of(state.strays)[0], sum(widths)], seed), widths, axis=1)
        strangeness = self._support.strangeness(situation, action, state.overshoot)
        strays = strangeness > 1
        if self._cautious:
            logged = model.behaviour(for_each_member(situation)).choose(for_each_member(noise[0]))
            action = select(strays, model.codec.to_env(_of_one_member(logged)), action)
        distribution = transitions.distribution(observation, action)
        following = transitions.next_observation(observation, distribution.choose(noise[1]))
        asked = for_each_member((situation, action))
        if self._reward is None:
            reward = _mean_of_members(model.rewards(*asked))
        else:
            reward = tf.cast(self._reward(observation, action, following), tf.float32)
        if self._cautious:  # The penalty grows with the distance, so that an agent can find its way back.
            reward = tf.where(strays, self._worst - self._penalty * tf.minimum(strangeness, 10.0), reward)
        overshoot = tf.zeros_like(reward) + transitions.overshoot(observation, distribution)
        ends = tf.ones_like(strays)
        if not model.steps.is_one_step:
            ends = noise[2][:, 0] < _mean_of_members(tf.sigmoid(model.dynamics(*asked)[1]))
            situation = _of_one_member(model.following(*asked, *for_each_member((following, noise[3]))))
        return _State(situation, overshoot, state.strays + tf.cast(strays, tf.float32)), reward, ends

    def observe(self, state: Nest) -> Nest:
        return state.situation.observation

    def action_mask(self, state: Nest) -> tf.Tensor | None:
        return state.situation.mask if self._model.has_masks else None

    def view_info(self, state: Nest) -> dict[str, tf.Tensor]:
        return {STRAYED: state.strays / tf.cast(tf.maximum(state.situation.elapsed, 1), tf.float32)}

    def _check_reward(self) -> None:
        reward: Any = self._reward
        states, actions = tensor_specs(self.observation_space, 3), tensor_specs(self.action_space, 3)
        traced = tf.function(lambda *batches: tf.cast(reward(*batches), tf.float32), autograph=False)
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


def _of_one_member(batch: Nest) -> Nest:
    return tf.nest.map_structure(lambda x: x[0], unfold_batch(batch, MEMBERS))


def _mean_of_members(values: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(unfold_batch(values, MEMBERS), axis=0)


def generate(joint: JointPolicy, first_observations: Nest, episodes: int, horizon: int, seed: int | None) -> Nest:
    """Episodes of the policy in the transition model, as the arguments of `Log.from_arrays`."""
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
