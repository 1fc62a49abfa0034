"""UNREAL's three auxiliary tasks (Jaderberg et al. 2017)."""

import math
from typing import Any

import keras
import tensorflow as tf
from gymnasium.spaces import Box, Discrete

from tfagents_lite import checks
from tfagents_lite.core import spaces
from tfagents_lite.core.distributions import ILLEGAL, join
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.trajectory import Nest, Trajectory, fold_batch, shape_of, take, unfold_batch
from tfagents_lite.learning.tasks.base import AuxiliaryTask
from tfagents_lite.losses.returns import lambda_returns
from tfagents_lite.losses.value import check_same_shape, value_loss
from tfagents_lite.models.encoders import newest_frame
from tfagents_lite.models.layers import dense, dense_stack, flatten, mlp
from tfagents_lite.models.policy import Policy
from tfagents_lite.models.q_networks import dueling
from tfagents_lite.models.screens import shrink_factor

_DENSE_CELLS = 64
"""Up to this many cells, a dense layer is smaller and quicker than a transposed convolution."""


def pixel_change(frames: tf.Tensor, next_frames: tf.Tensor, cell_size: int) -> tf.Tensor:
    """`|next frame - frame|`, averaged over the channels and over square cells of the centre of the frame.

    Takes `[N, height, width, channels]` and returns `[N, height // cell_size, width // cell_size]`.
    """
    check_same_shape(frames=frames, next_frames=next_frames)
    _, height, width, channels = frames.shape
    rows, columns = height // cell_size, width // cell_size
    top, left = height % cell_size // 2, width % cell_size // 2
    change = tf.abs(next_frames - frames)[:, top : top + rows * cell_size, left : left + columns * cell_size]
    return tf.reduce_mean(tf.reshape(change, [-1, rows, cell_size, columns, cell_size * channels]), axis=[2, 4])


def reward_sign_loss(logits: tf.Tensor, rewards: tf.Tensor) -> tf.Tensor:
    """The mean cross-entropy of `[N, 3]` logits for a negative, zero or positive reward `[N]`."""
    check_same_shape(logits=logits[:, 0], rewards=rewards)
    classes = tf.one_hot(tf.cast(tf.sign(rewards), tf.int32) + 1, 3)
    return -tf.reduce_mean(tf.reduce_sum(classes * tf.nn.log_softmax(logits), axis=-1))


class _Task(AuxiliaryTask):
    _arguments: tuple[str, ...] = ()

    def get_config(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("weight", "sequence_steps", "batch_size", *self._arguments)}


def _n_step_loss(
    estimates: tf.Tensor, rewards: tf.Tensor, next_values: tf.Tensor, rows: Trajectory, gamma: Any, traces: Any = 1.0
) -> tf.Tensor:
    """Half the squared error against returns that run to the end of each sequence. All three are folded."""
    rewards, next_values = unfold_batch((rewards, next_values), *shape_of(rows.reward))
    targets = lambda_returns(rewards, next_values, rows.terminated, rows.ended, gamma, traces)
    return 0.5 * value_loss(estimates, fold_batch(targets))


def _changing_leaves(env_spaces: EnvSpaces) -> list[spaces.Leaf]:
    """The images if there are any, and else the other Box leaves."""
    boxes = [leaf for leaf in spaces.leaves(env_spaces.rest) if isinstance(leaf.space, Box)]
    boxes = [leaf for leaf in boxes if (leaf.space.low < leaf.space.high).any() and leaf.path != (spaces.MASK_KEY,)]
    return [leaf for leaf in boxes if spaces.image_axes(leaf.space)] or boxes


class CellQValues(keras.Layer):
    """A duelling Q head for each cell of a grid `(rows, columns)`, or of a flat `(count,)`."""

    def __init__(self, feature_size: int, grid: tuple[int, ...], actions: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.cells, self.actions = math.prod(grid), actions
        if len(grid) == 1 or self.cells <= _DENSE_CELLS:
            layers = dense_stack([128], "relu", self.cells * (actions + 1), gain=0.1)
        else:
            coarse = [math.ceil(side / 3) for side in grid]
            layers = [
                dense(math.prod(coarse) * 32, "relu", name="layer_0"),
                keras.layers.Reshape((*coarse, 32)),
                keras.layers.Conv2DTranspose(actions + 1, 4, 3, data_format="channels_last", name="upsampling"),
                keras.layers.Cropping2D(
                    tuple((0, 3 * few + 1 - side) for few, side in zip(coarse, grid, strict=True)), "channels_last"
                ),
            ]
        self.network = keras.Sequential(layers, name="network")
        self.network.build((None, feature_size))
        self.built = True

    def call(self, features: tf.Tensor) -> tf.Tensor:
        """`[N, cells, actions]`."""
        outputs = tf.reshape(tf.cast(self.network(features), tf.float32), [-1, self.cells, self.actions + 1])
        return dueling(outputs, axis=2)


@keras.saving.register_keras_serializable("tfagents_lite")
class PixelControl(_Task):
    """Learns, for each cell of the image, which actions change that cell most.

    Without an image, each element of the normalised Box observations is a cell.

    Args:
        gamma: the discount of the changes.
        cell_size: the side of a cell in pixels, at the size at which the policy's `cnn` sees them. None is 4, or 1
            for an image under 16 pixels a side.
    """

    _arguments = ("gamma", "cell_size")

    def __init__(self, weight: float = 1.0, *, gamma: float = 0.9, cell_size: int | None = None, **kwargs: Any) -> None:
        super().__init__(weight, **kwargs)
        self.gamma = checks.number(0, 1)("gamma", gamma)
        self.cell_size = checks.optional(checks.integer())("cell_size", cell_size)

    @staticmethod
    def _obstacle(env_spaces: EnvSpaces) -> str | None:
        if env_spaces.picks:
            return "learns a Q-value for each action, so it cannot go with candidates"
        if not isinstance(env_spaces.action, Discrete) or env_spaces.action.n < 2:
            return f"learns Q-values, so it needs a Discrete space of two or more actions, not {env_spaces.action}"
        if not _changing_leaves(env_spaces):
            return f"has nothing to control: {env_spaces.observation} holds no image or Box that can change"
        return None

    def setup(self, policy: Policy) -> None:
        if obstacle := self._obstacle(policy.env_spaces):
            raise ValueError(f"PixelControl {obstacle}. RewardPrediction and ValueReplay suit any spaces.")
        self._cnn = policy.env_spaces.cnn
        grids = [self._grid(leaf.space) for leaf in _changing_leaves(policy.env_spaces)]
        self.heads = [
            CellQValues(policy.feature_size, x, policy.codec.width, name=f"head_{i}") for i, x in enumerate(grids)
        ]

    def q_values(self, features: tf.Tensor) -> tf.Tensor:
        """`[N, cells, actions]`."""
        return tf.concat([head(features) for head in self.heads], axis=1)

    def loss(self, policy: Policy, trajectory: Trajectory) -> tf.Tensor:
        flat = fold_batch(trajectory)
        chosen = tf.one_hot(flat.action, policy.codec.width)[:, None]
        estimates = tf.reduce_sum(self.q_values(policy.unroll(trajectory.inputs)) * chosen, axis=-1)
        following = self.q_values(policy.features(flat.successor))
        if tf.is_tensor(mask := flat.successor.action_mask):
            # The last observation of an episode may allow no action.
            legal = mask | ~tf.reduce_any(mask, axis=-1, keepdims=True)
            following = tf.where(legal[:, None], following, ILLEGAL)
        changes = self._changes(policy, flat.observation, flat.next_observation)
        return _n_step_loss(estimates, changes, tf.reduce_max(following, axis=-1), trajectory, self.gamma)

    def _changes(self, policy: Policy, before: Nest, after: Nest) -> tf.Tensor:
        """`[N, cells]`."""

        def change(leaf: spaces.Leaf) -> tf.Tensor:
            if spaces.image_axes(leaf.space):
                frames = [newest_frame(leaf.space, leaf.pick(x), self._cnn) for x in (before, after)]
                return pixel_change(frames[0], frames[1], self._cell_side(leaf.space))
            convert = policy.trunk.preprocessor.convert
            return tf.abs(tf.subtract(*(tf.cast(leaf.pick(convert(x)), tf.float32) for x in (after, before))))

        return join([flatten(change(leaf)) for leaf in _changing_leaves(policy.env_spaces)])

    def _cell_side(self, space: Box) -> int:
        side = spaces.image_side(space) // shrink_factor(space, self._cnn)
        if self.cell_size and self.cell_size > side:
            raise ValueError(f"PixelControl has nothing to control: no cell of {self.cell_size} fits in {space}.")
        return self.cell_size or (4 if side >= 16 else 1)

    def _grid(self, space: Box) -> tuple[int, ...]:
        if axes := spaces.image_axes(space):
            pixels = shrink_factor(space, self._cnn) * self._cell_side(space)
            return tuple(space.shape[axis] // pixels for axis in axes)
        return (math.prod(space.shape),)


@keras.saving.register_keras_serializable("tfagents_lite")
class RewardPrediction(_Task):
    """Tells from a step's action and the latest `sequence_steps` observations whether its reward is below, at or
    above the usual one. That is what three quarters of the recent steps earn, or else 0.

    Args:
        rewarded_share: of the samples that end in an unusual reward. None samples uniformly.
    """

    _arguments = ("rewarded_share",)
    _takes_usual_reward_off = True

    def __init__(
        self,
        weight: float = 1.0,
        *,
        sequence_steps: int = 3,
        batch_size: int = 96,
        rewarded_share: float | None = 0.5,
        **kwargs: Any,
    ) -> None:
        sequence_steps = checks.integer()("sequence_steps", sequence_steps)
        super().__init__(weight, sequence_steps=sequence_steps, batch_size=batch_size, **kwargs)
        self.rewarded_share = checks.optional(checks.number(0, 1))("rewarded_share", rewarded_share)

    def setup(self, policy: Policy) -> None:
        picks = policy.env_spaces.picks
        size = self.sequence_steps * policy.trunk.size + (
            picks * policy.trunk.item_size if picks else policy.codec.width
        )
        self.head = mlp(size, [128], "relu", 3, gain=0.1, name="head")

    def logits(self, policy: Policy, trajectory: Trajectory) -> tf.Tensor:
        """`[B, 3]`: whether the last reward of each sequence is negative, zero or positive."""
        steps = trajectory.reward.shape[0]
        # The memory is left out, since it would learn that rewards are as common as in these skewed samples.
        features = unfold_batch(policy.trunk.encode(fold_batch(trajectory.observation)), *shape_of(trajectory.reward))
        same_episode = tf.range(steps)[::-1, None] <= trajectory.inputs.elapsed[-1]
        features = tf.unstack(features * tf.cast(same_episode, tf.float32)[..., None], steps)
        if picks := policy.env_spaces.picks:  # A pick is known by its item.
            last = take(trajectory, steps - 1)
            action = flatten(
                policy.torso.with_items(features[-1], last.inputs).at(tf.reshape(last.action, [-1, picks]))
            )
        else:
            action = policy.codec.features(trajectory.action)[-1]
        return self.head(join([*features, action]))

    def loss(self, policy: Policy, trajectory: Trajectory) -> tf.Tensor:
        return reward_sign_loss(self.logits(policy, trajectory), trajectory.reward[-1])


@keras.saving.register_keras_serializable("tfagents_lite")
class ValueReplay(_Task):
    """Fits the critic of the env's reward to n-step returns of replayed steps, bootstrapped from its present values."""

    def loss(self, policy: Policy, trajectory: Trajectory) -> tf.Tensor:
        flat = fold_batch(trajectory)
        values = policy.action_values(policy.unroll(trajectory.inputs), flat.inputs, flat.action)[:, 0]
        after = policy.features(flat.successor)
        next_values = policy.values(after, flat.successor)[:, 0]
        # A critic of actions learns the greedy policy's value, so its return stops at an action that is worse.
        next_actions = fold_batch(tf.nest.map_structure(lambda x: tf.roll(x, -1, axis=0), trajectory.action))
        values_of_next_actions = policy.action_values(after, flat.successor, next_actions)[:, 0]
        as_good = values_of_next_actions >= next_values - 1e-5 * tf.abs(next_values)
        traces = unfold_batch(tf.cast(as_good, tf.float32), *shape_of(trajectory.reward))
        gamma = self.context.now(self.agent_gamma, "gamma")
        return _n_step_loss(values, flat.reward / policy.value_scale, next_values, trajectory, gamma, traces)


def suitable_tasks(env_spaces: EnvSpaces) -> tuple[AuxiliaryTask, ...]:
    """Reward prediction and value replay, and pixel control where there are pixels and it can learn."""
    has_image = any(spaces.image_axes(leaf.space) for leaf in _changing_leaves(env_spaces))
    controls = has_image and not PixelControl._obstacle(env_spaces)
    # At full weight, reward prediction slows the policy's own learning.
    return (*([PixelControl()] if controls else []), RewardPrediction(0.1), ValueReplay())
