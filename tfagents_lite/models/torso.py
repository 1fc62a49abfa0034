"""What lies under every policy and critic: the normaliser, the encoder and the memory."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfagents_lite.compiling.joining import Joiner
from tfagents_lite.core.batch import Batch
from tfagents_lite.core.distributions import ActionCodec
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.picks import WithItems, legal_places
from tfagents_lite.core.trajectory import Nest, PolicyInput, fold_batch, shape_of, unfold_batch, zero_where
from tfagents_lite.models.encoders import DefaultEncoder, Trunk
from tfagents_lite.models.list_trunk import ListTrunk
from tfagents_lite.models.memory import Memory


class Torso(keras.Layer):
    """Turns what a policy sees into float32 features `[N, size]`, as an agent's settings ask.

    With `candidates`, the features are `WithItems`: that tensor, and a row for each candidate.
    """

    joiner: Joiner | None = None
    """Set by a learner whose rollouts and replay hold their observations joined."""

    def __init__(self, env_spaces: EnvSpaces, settings: Any) -> None:
        super().__init__(name="torso")
        self.env_spaces, self.masked, space = env_spaces, settings.action_mask, env_spaces.observation
        # Memory and auxiliary tasks need shared features that can learn; otherwise vectors go straight in.
        shared = int(bool(settings.memory or settings.auxiliary) and settings.encoder is None and not env_spaces.lists)
        self.head_units = settings.hidden_units[shared:]
        """The `hidden_units` that are left for the networks on top."""
        self.trunk: Any
        if env_spaces.lists:
            self.trunk = ListTrunk(
                env_spaces, settings.item_units, settings.normalize_observations, settings.encoder, settings.raw_inputs
            )
        else:
            encoder = settings.encoder or DefaultEncoder(
                space,
                settings.hidden_units[:shared],
                settings.activation,
                settings.cnn,
                settings.normalize_observations,
            )
            self.trunk = Trunk(space, encoder, settings.normalize_observations, settings.raw_inputs)
        self.trunk.preprocessor.pools_goals = bool(settings.hindsight)
        action_size = ActionCodec(env_spaces.action).width if settings.previous_action_reward else 0
        self.memory = settings.memory and Memory(settings.memory, settings.memory_units, self.trunk.size, action_size)
        self.size: int = (self.memory or self.trunk).size
        self.state_size: int = self.memory.state_size if self.memory else 0
        self.uses_reward = bool(action_size)
        self.built = True

    @property
    def encoded_by(self) -> Trunk:
        """The part that holds the user's `encoder`, if there is one."""
        return self.trunk.lists[-1].trunk if self.env_spaces.lists else self.trunk

    def step(self, inputs: PolicyInput, training: bool = False) -> tuple[Any, Nest]:
        """Independent steps `[N, ...]`, each from the state that it carries: their features and the cell's state."""
        features, add_items = self._encode(inputs, training)
        features, cells = self.memory.step(features, inputs, training=training) if self.memory else (features, ())
        return add_items(features), cells

    def unroll(self, inputs: PolicyInput, burn_in: Nest = (), training: bool = False) -> tuple[Any, Nest]:
        """The same for sequences `[T, B, ...]`, from the first row's state or the burn-in's. Both come folded."""
        before = None
        if burn_in and self.memory:
            cells = unfold_batch(self.unroll(burn_in)[1], *shape_of(burn_in.reward))
            before = tf.stop_gradient(cells[-1]), burn_in.elapsed[-1]
        features, add_items = self._encode(fold_batch(inputs), training)
        features, cells = self.memory.unroll(features, inputs, before, training) if self.memory else (features, ())
        return add_items(features), cells

    def encode(self, batch: Batch, training: bool = False) -> Any:
        """The features `[T * B, size]` of a batch's steps."""
        return self.unroll(batch.trajectory.with_restarts().inputs, batch.burn_in, training)[0]

    def encode_successors(self, batch: Batch) -> Any:
        """The features `[T * B, size]` of what each step led to. A target network unrolls its own state."""
        successor = fold_batch(batch.successor)
        features, add_items = self._encode(successor)
        if self.memory:
            cells = self.unroll(batch.trajectory.with_restarts().inputs, batch.burn_in)[1]
            features = self.memory.step(features, successor, zero_where(tf.equal(successor.elapsed, 0), cells))[0]
        return add_items(features)

    def with_items(self, features: Any, inputs: PolicyInput) -> WithItems:
        """For an agent with candidates. An auxiliary task holds only the tensor, so its items are encoded again."""
        return features if isinstance(features, WithItems) else self._encode(inputs)[1](features)

    def _encode(self, inputs: PolicyInput, training: bool = False) -> tuple[tf.Tensor, Callable[[tf.Tensor], Any]]:
        """What goes into the memory, and a function that completes what comes out of it."""
        if not self.env_spaces.picks:
            return self.trunk.encode(inputs.observation, training), lambda features: features
        legal = legal_places(self.env_spaces, inputs)
        features, items, segments = self.trunk.encode_with_items(inputs.observation, legal, training)
        return features, lambda features: WithItems(features, items, segments, legal)
