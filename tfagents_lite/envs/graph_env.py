"""Envs written in TensorFlow ops, which train inside one XLA program with the agent."""

from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np
import tensorflow as tf

from tfagents_lite.compiling import shared_programs
from tfagents_lite.copies.variables import Fingerprint, Variables
from tfagents_lite.core import spaces
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.lists import picks_and_places
from tfagents_lite.core.masks import NO_ACTION, NOT_A_MASK, candidate_mask
from tfagents_lite.core.picks import leaves_a_choice
from tfagents_lite.core.trajectory import Nest, Trajectory, select, shape_of, take, unfold_batch
from tfagents_lite.envs.batch import EnvBatch, Outcome, View
from tfagents_lite.reading.numbers import NOT_FINITE, Ops, Rule, checked_cast, not_bits
from tfagents_lite.reading.protocol import Source
from tfagents_lite.reading.reader import Reader

GRAPH_OPS = Ops(tf.cast, tf.where, tf.round, tf.math.is_finite)
_SEED = tf.TensorSpec([2], tf.int32)


class GraphEnv:
    """Subclass this, set the two spaces, and write `reset`, `step` and `observe` in TensorFlow ops.

    The env holds no state: a state is any nest of tensors with a leading batch axis. Seeds are int32 `[2]`,
    for `tf.random.stateless_*`. The library applies the time limit and resets finished episodes.
    """

    observation_space: gym.Space
    action_space: gym.Space
    max_episode_steps: int | None = None
    supports_xla: bool = True

    def reset(self, count: int, seed: tf.Tensor) -> Nest:
        """The first states of `count` independent episodes."""
        raise NotImplementedError

    def step(self, state: Nest, action: Nest, seed: tf.Tensor) -> tuple[Nest, tf.Tensor, tf.Tensor]:
        """The next state, the reward `[B]`, and whether the episode terminated, bool `[B]`."""
        raise NotImplementedError

    def observe(self, state: Nest) -> Nest:
        """A batch of observations."""
        raise NotImplementedError

    def action_mask(self, state: Nest) -> tf.Tensor | None:
        """Optional: the legal actions, `[B, number of actions]`."""
        return None

    def view_info(self, state: Nest) -> dict[str, tf.Tensor]:
        """What a `GymnasiumView` adds to its info."""
        return {}

    def step_action_specs(self, action: Nest) -> Nest:
        """The specs of what `step` is given, from those of an action."""
        return action


def cast(values: tf.Tensor, dtype: np.dtype) -> tuple[tf.Tensor, tf.Tensor | None]:
    """A batch `[B, ...]` in `dtype`, and the rows with a value which that cannot hold: None if it holds any."""
    if values.dtype in (tf.float16, tf.bfloat16):
        values = tf.cast(values, tf.float32)
    result, lost = checked_cast(values, np.dtype(values.dtype.as_numpy_dtype), dtype, GRAPH_OPS)
    return result, None if lost is None else tf.reduce_any(lost, list(range(1, values.shape.rank)))


class GraphBatch(EnvBatch):
    """A `GraphEnv` as an `EnvBatch`."""

    in_graph = True

    def __init__(self, env: GraphEnv, num_envs: int, masked: bool, built_for: EnvSpaces | None = None) -> None:
        self.env, self.num_envs, self._masked = env, num_envs, masked
        self.supports_xla = env.supports_xla
        own_spaces = EnvSpaces(env.observation_space, env.action_space, env.max_episode_steps)
        if own_spaces.lists:
            raise ValueError(
                "A GraphEnv's tensors have fixed shapes, so it cannot give a Sequence or a Graph: give the items as "
                "the rows of a Box, and name that in candidates or sets."
            )
        self.env_spaces = own_spaces.read_as(built_for)
        self._converts_actions = spaces.to_json(self.env_spaces.action) != spaces.to_json(own_spaces.action)
        self._checksums: dict[str, list[int]] = {}

    def draw(self, steps: int, seed: tf.Tensor) -> Nest:
        # One draw for the whole rollout: a random op in every step would cost more than the step.
        fresh = unfold_batch(self.env.reset(steps * self.num_envs, seed), steps, self.num_envs)
        return fresh, tf.random.stateless_uniform([steps, 2], ~seed, None, None, tf.int32)

    def reset(self, seed: tf.Tensor) -> tuple[Nest, Outcome]:
        state, elapsed = self.env.reset(self.num_envs, seed), tf.zeros([self.num_envs], tf.int32)
        view, misfits = self._view(state)
        outcome = Outcome.of_reset(view, elapsed > 0, tf.zeros([self.num_envs]))
        return (state, elapsed, misfits), outcome._replace(misfits=misfits)

    def step(self, state: Nest, action: Nest, drawn: Nest, hold_after_end: Any = None) -> tuple[Nest, Outcome]:
        (state, elapsed, misfits), (fresh, seed) = state, drawn
        if self._converts_actions:
            action = spaces.map_leaves(lambda x: tf.cast(x.pick(action), x.space.dtype), self.env.action_space)
        state, reward, terminated = self.env.step(state, action, seed)
        reward = tf.cast(self._shaped("reward", reward, ()), tf.float32)
        terminated = tf.cast(self._shaped("terminated", terminated, ()), tf.bool)
        truncated = elapsed + 1 >= (self.env.max_episode_steps or tf.int32.max)
        ended, (final, final_misfits) = terminated | truncated, self._view(state)
        # No action follows a terminal observation, so it may be anything.
        misfits = {leaf: misfits[leaf] | (final_misfits[leaf] & ~terminated) for leaf in misfits}
        state = select(ended, fresh, state)
        following, next_misfits = self._view(state)
        outcome = Outcome(reward, terminated, truncated, final, following, tf.ones_like(ended), misfits)
        return (state, tf.where(ended, 0, elapsed + 1), next_misfits), outcome

    def observe(self, state: Nest) -> list[tf.Tensor]:
        """Each leaf, in the dtype that the env gave it."""
        raw, leaves = self.env.observe(state), spaces.leaves(self.env_spaces.observation)
        return [self._shaped(leaf.name("observation"), leaf.pick(raw), leaf.space.shape) for leaf in leaves]

    def _view(self, state: Nest) -> tuple[View, dict[int, tf.Tensor]]:
        """The view, and its `Outcome.misfits`."""
        space = self.env_spaces.observation
        pairs = [cast(x, leaf.space.dtype) for x, leaf in zip(self.observe(state), spaces.leaves(space), strict=True)]
        observation = spaces.pack(space, [value for value, _ in pairs])
        misfits = {index: lost for index, (_, lost) in enumerate(pairs) if lost is not None}
        if not self._masked:
            return View(observation, ()), misfits
        mask = observation[spaces.MASK_KEY] if self.env_spaces.mask_in_observation else self.env.action_mask(state)
        if mask is None:
            raise ValueError(f"action_mask=True, but {type(self.env).__name__} has no action_mask method.")
        if self.env_spaces.picks:
            mask = self._for_each_pick(tf.convert_to_tensor(mask))
        mask = self._shaped("action_mask", mask, (spaces.mask_size(self.env_spaces.action),))
        return View(observation, tf.cast(mask, tf.bool)), misfits

    def _for_each_pick(self, mask: tf.Tensor) -> tf.Tensor:
        """A mask of candidates in any of its forms, as `[B, picks * places]`. Any other is left to be refused."""
        picks, places = picks_and_places(self.env_spaces.action)
        width = mask.shape[1] if mask.shape.rank == 2 else None
        if (columns := candidate_mask(np.arange(width or 0), places, picks, places)) is None:
            return mask
        return tf.gather(tf.cast(mask, tf.bool), columns.ravel(), axis=1)

    def _shaped(self, name: str, value: Any, shape: tuple[int, ...]) -> tf.Tensor:
        value, expected = tf.convert_to_tensor(value), (self.num_envs, *shape)
        if not value.shape.is_compatible_with(expected):
            env = type(self.env).__name__
            raise ValueError(f"The {name} of {env} has shape {value.shape}, but must have {expected}.")
        return tf.ensure_shape(value, expected)

    def method(self, name: str) -> Any:
        return getattr(self.env, name, None)

    def take_over(self, other: "GraphBatch") -> None:
        self.env, self._checksums = other.env, other._checksums

    def identify(self, is_traced: bool) -> None:
        """Sets `key`. Tracing bakes in all that the env's methods read, so the key is what they trace to now."""
        self._is_traced, self._checksums = is_traced, Variables(self.env, [type(self.env)]).checksums()
        if not is_traced:
            self.key = self.num_envs, type(self.env), self._checksums
            return

        def one_step(seed: tf.Tensor, action: Nest) -> Nest:
            return self.step(self.reset(seed)[0], action, take(self.draw(1, seed), 0))

        action = self.env.step_action_specs(spaces.tensor_specs(self.env_spaces.action, self.num_envs))
        traced = tf.function(one_step, autograph=False).get_concrete_function(_SEED, action)
        definitions = shared_programs.register(traced)
        if any("PyFunc" in node.op for definition in definitions for node in definition.node_def):
            self.key = self.num_envs, id(self.env), self._checksums  # Each trace names the Python function anew.
            return
        captured = [x.ref() if x.dtype == tf.resource else Fingerprint(x).checksum for x in traced.captured_inputs]
        self.key = definitions[-1].signature.name, captured, self.supports_xla

    def begin_epoch(self) -> bool:
        if Variables(self.env, [type(self.env)]).checksums() == self._checksums:
            return False
        key = self.key
        self.identify(self._is_traced)
        return self.key != key


class GymnasiumView(gym.Env):
    """A `GraphEnv` as an ordinary Gymnasium env, for evaluation and for other libraries."""

    def __init__(self, env: GraphEnv) -> None:
        self.env = env
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.max_episode_steps = env.max_episode_steps
        self._batch = GraphBatch(env, 1, masked=False)
        self._reader = Reader(self._batch.env_spaces, False, Source())
        self._state: Nest = None
        self._elapsed = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._state, view = self._reset(self._seed())
        self._elapsed = 0
        return self._unbatch(view)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        batch = spaces.map_leaves(lambda x: np.asarray(x.pick(action), x.space.dtype)[None], self.action_space)
        self._state, view, reward, terminated = self._step(self._state, batch, self._seed())
        self._elapsed += 1
        self._reader.source.step += 1
        terminated = bool(terminated.numpy()[0])
        observation, info = self._unbatch(view, terminated)
        truncated = self._elapsed == self.max_episode_steps
        return observation, float(reward.numpy()[0]), terminated, truncated, info

    def forget_traces(self) -> None:
        """So that a change to the env takes effect."""
        self.max_episode_steps = self.env.max_episode_steps
        for name in ("_reset", "_step"):
            vars(self).pop(name, None)

    @cached_property
    def _reset(self) -> Any:
        def reset(seed: tf.Tensor) -> tuple[Nest, Nest]:
            state = self.env.reset(1, seed)
            return state, self._view(state)

        return tf.function(reset, autograph=False).get_concrete_function(_SEED)

    @cached_property
    def _step(self) -> Any:
        def step(state: Nest, action: Nest, seed: tf.Tensor) -> tuple[Nest, ...]:
            state, reward, terminated = self.env.step(state, action, seed)
            return state, self._view(state), reward, terminated

        state = tf.nest.map_structure(tf.TensorSpec.from_tensor, self._state)
        action = spaces.tensor_specs(self.action_space, 1)
        return tf.function(step, autograph=False).get_concrete_function(state, action, _SEED)

    def _view(self, state: Nest) -> Nest:
        info = self.env.view_info(state)
        if (mask := self.env.action_mask(state)) is not None:
            info = info | {spaces.MASK_KEY: tf.cast(mask, tf.int8)}
        return self._batch.observe(state), info

    def _seed(self) -> np.ndarray:
        return self.np_random.integers(2**31, size=2, dtype=np.int32)

    def _unbatch(self, view: Nest, terminated: bool = False) -> tuple[Any, dict[str, Any]]:
        batches, info = tf.nest.map_structure(lambda tensor: tensor.numpy(), view)
        rows = [
            (batch if batch.dtype == leaf.dtype else leaf.convert(batch, [0] if terminated else ()))[0]
            for leaf, batch in zip(self._reader.leaves, batches, strict=True)
        ]
        return self._reader.observation(rows), {key: value[0] for key, value in info.items()}


class FaultFinder:
    """Nothing can raise inside XLA, so it keeps the first bad value in a variable, for `raise_fault`."""

    def __init__(self, env_spaces: EnvSpaces) -> None:
        self._leaves = spaces.leaves(env_spaces.observation)
        self._env_spaces = env_spaces
        self._problems: list[tuple[str, str]] = []
        self.fault = tf.Variable([-1, 0, 0], dtype=tf.int64, trainable=False)  # problem, env, step

    def inspect(self, trajectory: Trajectory, misfits: Any, steps_before: tf.Tensor) -> None:
        """`misfits` is the `Outcome`'s."""
        steps, envs = shape_of(trajectory.reward)

        def anywhere(flags: tf.Tensor) -> tf.Tensor:
            return tf.reduce_any(tf.reshape(flags, [steps, envs, -1]), axis=-1)

        bad, mask = {}, trajectory.inputs.action_mask
        for index, leaf in enumerate(self._leaves):
            key, rule = leaf.name("observation"), Rule(leaf.space, GRAPH_OPS)
            before, after = leaf.pick(trajectory.observation), leaf.pick(trajectory.next_observation)
            if index in misfits:
                bad[key, rule.why_lost()] = misfits[index]
            if rule.allows:
                bad_after = anywhere(~rule.allows(after))
                if not after.dtype.is_floating:  # Nothing is predicted from a terminal observation, but NaN spreads.
                    bad_after &= ~trajectory.terminated
                bad[key, rule.why_invalid()] = anywhere(~rule.allows(before)) | bad_after
            if tf.is_tensor(mask) and leaf.path[:1] == (spaces.MASK_KEY,) and before.dtype != tf.bool:
                bad[key, NOT_A_MASK] = anywhere(not_bits(before))
        bad["reward", NOT_FINITE] = ~tf.math.is_finite(trajectory.reward)
        if tf.is_tensor(mask):
            bad["action_mask", NO_ACTION] = ~leaves_a_choice(self._env_spaces, mask)
        self._problems = list(bad)
        flat = tf.reshape(tf.stack(list(bad.values()), axis=-1), [-1])
        first = tf.argmax(tf.cast(flat, tf.int32))
        found = [first % len(bad), first // len(bad) % envs, steps_before + first // (len(bad) * envs) + 1]
        self.fault.assign(tf.where(tf.reduce_any(flat), tf.stack(found), -1))

    @property
    def clean(self) -> tf.Tensor:
        return self.fault[0] < 0

    def raise_fault(self) -> None:
        index, env, step = self.fault.numpy().tolist()
        if index >= 0:
            self.fault.assign([-1, 0, 0])
            key, problem = self._problems[index]
            raise Source(step).error(key, env, problem)
