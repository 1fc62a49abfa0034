"""The pseudo-rewards and losses of UNREAL's auxiliary tasks (Jaderberg et al. 2017)."""

import tensorflow as tf

from tfagents_lite.losses.shapes import check_same_shape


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
