"""The policy step with flat, named inputs and outputs: what every export format holds."""

import copy
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from tfagents_lite.core import spaces
from tfagents_lite.core.picks import leaves_a_choice
from tfagents_lite.core.propensities import propensity_of
from tfagents_lite.core.trajectory import Nest, PolicyInput
from tfagents_lite.models.encoders import flatten
from tfagents_lite.models.policy import Policy
from tfagents_lite.serving.protocol import DESCRIBE, MAX_BODY_BYTES, PROPENSITY, Arrays, named_leaves
from tfagents_lite.system import private

Tensors = dict[str, tf.Tensor]
Conditions = Callable[[Tensors], Iterator[tuple[tf.Tensor, str]]]
"""What must hold of the inputs, each with the refusal if it does not."""


class Signature:
    """Renames the inputs and outputs of `policy.step`. It holds no policy logic."""

    def __init__(self, policy: Policy) -> None:
        self.policy, env_spaces = policy, policy.env_spaces
        self.observations = _named("observation", env_spaces.observation)
        given = policy.input_specs()
        specs = {name: leaf.pick(given.observation) for name, leaf in self.observations.items()}
        if policy.mask_size and not env_spaces.mask_in_observation:
            specs["action_mask"] = given.action_mask
        if policy.state_size:
            specs["state"] = given.state
        if policy.uses_reward:
            specs["reward"] = given.reward
        self.specs = {name: tf.TensorSpec(spec.shape, spec.dtype, name) for name, spec in specs.items()}
        self.actions = _named("action", env_spaces.action, taken=tuple(specs))
        self.tables: list[Any] = []

    def greedy(self, inputs: Tensors) -> Tensors:
        return self._step(inputs, None)

    def sample(self, inputs: Tensors) -> Tensors:
        # tf.random would bake in a global seed, so that every replica and restart replayed the same numbers, and
        # under op determinism it refuses to run without one.
        seed = tf.raw_ops.NonDeterministicInts(shape=[3], dtype=tf.int64)
        noise = tf.raw_ops.StatelessRandomUniformV2(
            shape=[self._batch_size(inputs), self.policy.noise_size],
            key=tf.bitcast(seed[:1], tf.uint64),
            counter=tf.bitcast(seed[1:], tf.uint64),
            alg=tf.random.Algorithm.PHILOX.value,
        )
        return self._step(inputs, noise)

    def guarded(self, step: Callable[[Tensors], Tensors]) -> Callable[[Tensors], Tensors]:
        """`step`, refusing what `predict` refuses. The checks are ops, so that any server runs them."""

        def checked_step(inputs: Tensors) -> Tensors:
            with ExitStack() as after:
                for conditions in self._stages():
                    checks = [
                        tf.raw_ops.Assert(condition=tf.reduce_all(holds), data=[problem])
                        for holds, problem in conditions(inputs)
                    ]
                    after.enter_context(tf.control_dependencies(checks))
                return step({name: tf.identity(tensor) for name, tensor in inputs.items()})

        return checked_step

    def trace(self, step: Callable[[Tensors], Tensors]) -> Any:
        """`step` as a concrete function, for any batch size."""

        def policy_step(*tensors: tf.Tensor) -> Tensors:
            return step(dict(zip(self.specs, tensors, strict=True)))

        return tf.function(policy_step, autograph=False).get_concrete_function(*self.specs.values())

    def examples(self, count: int) -> Arrays:
        """A batch of valid, randomly generated inputs. Its first row starts an episode."""
        generator, examples = np.random.default_rng(0), {}
        for name, leaf in self.observations.items():
            space = copy.deepcopy(leaf.space)
            if space.dtype == np.float64:  # Gymnasium cannot sample between the largest floats.
                space = Box(*spaces.bounds(space), dtype=np.float64)
            space.seed(0)
            rows = np.stack([space.sample() for _ in range(count)])
            if rows.dtype.kind == "f":  # A huge bound only stands for "unbounded".
                rows = np.where(np.isinf(spaces.bounds(space)).any(0), rows.clip(-3, 3), rows)
                rows = rows.clip(space.low, space.high)
            is_mask = self.policy.mask_size and leaf.path[:1] == (spaces.MASK_KEY,)
            examples[name] = np.ones_like(rows) if is_mask else rows
        if "action_mask" in self.specs:
            examples["action_mask"] = np.ones((count, self.policy.mask_size), bool)
        for name in ("state", "reward"):
            if name in self.specs:
                examples[name] = generator.random((count, *self.specs[name].shape[1:]), np.float32)
                examples[name][0] = 0
        return examples

    def trials(self) -> list[Arrays]:
        """The batches on which an export is compared with the live policy."""
        return [self.examples(8)]

    def settle_ties(self, inputs: Arrays, outputs: Arrays) -> Arrays:
        """The outputs in a form that is the same for actions that are equally right."""
        return outputs

    def other_functions(self) -> dict[str, Any]:
        """A client must know what the tensors stand for, and Serving hands out nothing but signatures' answers."""
        text = json.dumps(self.describe_for_client())

        def describe(rows: tf.Tensor) -> Tensors:
            is_small = tf.size(rows) <= max(MAX_BODY_BYTES // len(text), 1)
            with tf.control_dependencies([tf.raw_ops.Assert(condition=is_small, data=["Ask with a single row."])]):
                return {"spaces": tf.fill([tf.size(rows)], text)}  # Serving's batching wants a row for each row.

        spec = tf.TensorSpec([None], tf.int32, "rows")
        return {DESCRIBE: tf.function(describe, autograph=False).get_concrete_function(spec)}

    def describe_for_client(self) -> dict[str, Any]:
        """Under "names" is each tensor's column, for a table, and otherwise None."""
        policy, tensors = self.policy, {"observations": self.observations, "actions": self.actions}
        names = {role: {name: self.describe(name).get("column") for name in x} for role, x in tensors.items()}
        facts = {"masked": bool(policy.mask_size), "memory": bool(policy.torso.memory), "names": names}
        return {"candidates": None, "sets": (), "columns": None} | self.describe_spaces() | facts

    def describe_spaces(self) -> dict[str, Any]:
        env_spaces = self.policy.env_spaces.to_json()
        return {"observation_space": env_spaces["observation"], "action_space": env_spaces["action"]}

    def describe(self, name: str) -> dict[str, Any]:
        """What an input or output stands for, in the export's description."""
        leaves = self.observations | self.actions
        return {"path": list(leaves[name].path)} if name in leaves else {}

    def _step(self, inputs: Tensors, noise: tf.Tensor | None) -> Tensors:
        count, observation = self._batch_size(inputs), self._observation(inputs)
        reward = inputs["reward"] if "reward" in inputs else tf.zeros([count])
        elapsed = tf.zeros([count], tf.int32)
        given = PolicyInput(observation, self._mask(inputs), inputs.get("state", ()), reward, elapsed)
        decision = self.policy.step(given, noise)
        outputs = {name: leaf.pick(decision.action) for name, leaf in self.actions.items()} | decision.estimates
        if noise is not None and (logs := self.policy.log_propensity_of(decision, given, noise)) is not None:
            outputs[PROPENSITY] = tf.reshape(propensity_of(logs, self.policy.env_spaces.action), [count])
        return outputs | {"next_state": decision.state} if self.policy.state_size else outputs

    def _observation(self, inputs: Tensors) -> Nest:
        return spaces.pack(self.policy.env_spaces.observation, [inputs[name] for name in self.observations])

    def _batch_size(self, inputs: Tensors) -> tf.Tensor:
        return tf.shape(inputs[next(iter(self.observations))])[0]

    def _mask(self, inputs: Tensors) -> Nest:
        if not self.policy.mask_size or "action_mask" in inputs:
            return inputs.get("action_mask", ())
        names = [name for name, leaf in self.observations.items() if leaf.path[0] == spaces.MASK_KEY]
        return tf.concat([tf.cast(flatten(inputs[name]), tf.bool) for name in names], axis=1)

    def _stages(self) -> list[Conditions]:
        """Each is checked only once those before it hold."""
        return [self._conditions]

    def _conditions(self, inputs: Tensors) -> Iterator[tuple[tf.Tensor, str]]:
        yield from self._shape_conditions(inputs)
        yield from self._finite_conditions(inputs)
        yield from self._range_conditions(inputs)
        yield from self._mask_conditions(inputs)

    def _range_conditions(self, inputs: Tensors) -> Iterator[tuple[tf.Tensor, str]]:
        for name, leaf in self.observations.items():
            if isinstance(space := leaf.space, Discrete | MultiDiscrete):
                sizes, starts = spaces.categories(space)
                values = flatten(tf.cast(inputs[name], tf.int64))
                yield (values >= starts) & (values < starts + sizes), f"{name} holds a value that is not in {space}."
            is_mask = self.policy.mask_size and leaf.path[:1] == (spaces.MASK_KEY,)
            if (is_mask or isinstance(space, MultiBinary)) and space.dtype != bool:
                yield tf.equal(inputs[name], 0) | tf.equal(inputs[name], 1), f"{name} must hold only 0 and 1."
            if limit := spaces.pixel_limit(space):  # NaN passes here, to get its own refusal.
                yield ~(abs(inputs[name]) > limit), f"{name} {spaces.wrong_pixel_scale(space)}."

    def _shape_conditions(self, inputs: Tensors) -> Iterator[tuple[tf.Tensor, str]]:
        # Serving feeds a tensor of any shape, and one that is too narrow would be broadcast silently.
        return shape_conditions(inputs, self.specs, self._batch_size(inputs), {})

    def _finite_conditions(self, inputs: Tensors) -> Iterator[tuple[tf.Tensor, str]]:
        for name, tensor in inputs.items():
            if tensor.dtype.is_floating:
                yield tf.math.is_finite(tensor), f"{name} holds a value that is not finite."

    def _mask_conditions(self, inputs: Tensors) -> Iterator[tuple[tf.Tensor, str]]:
        if self.policy.mask_size:
            yield leaves_a_choice(self.policy.env_spaces, self._mask(inputs)), "action_mask allows no action."


@contextmanager
def recurrent_layers_with(policy: Policy, **options: bool) -> Iterator[None]:
    """Changes, for a while, options of Keras's RNN layers that choose their ops and not their results."""
    with ExitStack() as restoring:
        for layer in private.layers_in(policy):
            for name, value in options.items():
                if isinstance(layer, keras.layers.RNN) and hasattr(layer, name):
                    restoring.callback(setattr, layer, name, getattr(layer, name))
                    setattr(layer, name, value)
        yield


def _named(root: str, space: Any, taken: tuple[str, ...] = ()) -> dict[str, spaces.Leaf]:
    return {name: spaces.Leaf(*leaf) for name, leaf in named_leaves(root, space, taken).items()}


def shape_conditions(
    inputs: Tensors, specs: dict[str, tf.TensorSpec], batch_size: tf.Tensor, as_wide_as: dict[str, str]
) -> Iterator[tuple[tf.Tensor, str]]:
    """`as_wide_as` has, for each array of a list, that list's first array."""
    for name, tensor in inputs.items():
        sizes, row, like = [batch_size], list(specs[name].shape[1:]), ""
        if first := as_wide_as.get(name):
            sizes.append(tf.concat([tf.shape(inputs[first]), [0, 0]], axis=0)[1])  # It may have too few axes.
            row[0], like = "width", "" if name == first else f", as wide as {first}"
        wanted = tf.stack([*sizes, *row[len(sizes) - 1 :]])
        fits = tf.reduce_all(tf.raw_ops.Equal(x=tf.shape(tensor), y=wanted, incompatible_shape_error=False))
        problem = f"{name} must have shape [{', '.join(map(str, ['batch', *row]))}]{like}."
        yield fits & tf.equal(tf.size(tf.shape(tensor)), len(row) + 1), problem
