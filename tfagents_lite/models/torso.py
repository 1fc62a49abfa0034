"""What lies under every policy and critic: the normaliser, the encoder and the memory."""

from typing import Any

import keras
import tensorflow as tf

from tfagents_lite.compiling.joining import Joiner
from tfagents_lite.core import spaces
from tfagents_lite.core.batch import Batch
from tfagents_lite.core.distributions import ActionCodec
from tfagents_lite.core.trajectory import Nest, PolicyInput, fold_batch, shape_of, unfold_batch, zero_where
from tfagents_lite.models.encoders import DefaultEncoder, Trunk
from tfagents_lite.models.memory import Memory


class Torso(keras.Layer):
    """Turns what a policy sees into float32 features `[N, size]`, as an agent's settings ask."""

    joiner: Joiner | None = None
    """Set by a learner whose rollouts and replay hold their observations joined."""

    def __init__(self, env_spaces: spaces.EnvSpaces, settings: Any) -> None:
        super().__init__(name="torso")
        self.env_spaces, self.masked, space = env_spaces, settings.action_mask, env_spaces.observation
        # Memory and auxiliary tasks need shared features that can learn; otherwise vectors go straight in.
        shared = int(bool(settings.memory or settings.auxiliary) and settings.encoder is None)
        self.head_units = settings.hidden_units[shared:]
        """The `hidden_units` that are left for the networks on top."""
        encoder = settings.encoder or DefaultEncoder(space, settings.hidden_units[:shared], settings.activation)
        self.trunk = Trunk(space, encoder, settings.normalize_observations, settings.raw_inputs)
        self.trunk.preprocessor.pools_goals = bool(settings.hindsight)
        action_size = ActionCodec(env_spaces.action).width if settings.previous_action_reward else 0
        self.memory = settings.memory and Memory(settings.memory, settings.memory_units, self.trunk.size, action_size)
        self.size: int = (self.memory or self.trunk).size
        self.state_size: int = self.memory.state_size if self.memory else 0
        self.uses_reward = bool(action_size)
        self.built = True

    def step(self, inputs: PolicyInput, training: bool = False) -> tuple[tf.Tensor, Nest]:
        """Independent steps `[N, ...]`, each from the state that it carries: their features and the cell's state."""
        features = self.trunk.encode(inputs.observation, training)
        return self.memory.step(features, inputs, training=training) if self.memory else (features, ())

    def unroll(self, inputs: PolicyInput, burn_in: Nest = (), training: bool = False) -> tuple[tf.Tensor, Nest]:
        """The same for sequences `[T, B, ...]`, from the first row's state or the burn-in's. Both come folded."""
        if not self.memory:
            return self.trunk.encode(fold_batch(inputs.observation), training), ()
        before = None
        if burn_in:
            cells = unfold_batch(self.unroll(burn_in)[1], *shape_of(burn_in.reward))
            before = tf.stop_gradient(cells[-1]), burn_in.elapsed[-1]
        features = self.trunk.encode(fold_batch(inputs.observation), training)
        return self.memory.unroll(features, inputs, before, training)

    def encode(self, batch: Batch, training: bool = False) -> tf.Tensor:
        """The features `[T * B, size]` of a batch's steps."""
        return self.unroll(batch.trajectory.with_restarts().inputs, batch.burn_in, training)[0]

    def encode_successors(self, batch: Batch) -> tf.Tensor:
        """The features `[T * B, size]` of what each step led to. A target network unrolls its own state."""
        successor = fold_batch(batch.successor)
        if not self.memory:
            return self.trunk.encode(successor.observation)
        cells = self.unroll(batch.trajectory.with_restarts().inputs, batch.burn_in)[1]
        cells = zero_where(tf.equal(successor.elapsed, 0), cells)
        return self.memory.step(self.trunk.encode(successor.observation), successor, cells)[0]
