import json

import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from hypothesis import given
from hypothesis import strategies as st

from tfagents_lite.core import spaces
from tfagents_lite.core.distributions import ActionCodec, ActionDistribution, allows_each_part
from tfagents_lite.core.masks import allows_an_action, flat_masks, mask_rows
from tfagents_lite.models.preprocessing import as_floats

HUGE = np.finfo(np.float32).max
LEAVES = [
    Discrete(3, start=-1),
    Discrete(1),
    MultiDiscrete([[2, 3], [4, 1]], start=[[1, 0], [-2, 5]]),
    MultiDiscrete([3, 3, 2, 2, 2, 3]),
    MultiBinary(3),
    MultiBinary((2, 2)),
    Box(-1, 1, ()),
    Box(np.float32([-np.inf, 0, -np.inf, -HUGE, 100, 7]), np.float32([np.inf, np.inf, -3, HUGE, 200, 7])),
    Box(0.1, 0.3, (2, 2), np.float64),
    Box(-3, 250, (2,), np.int16),
    Box(0, 255, (1,), np.uint8),
    Box(0, 1, (2,), bool),
]
nested = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(Tuple)
        | st.dictionaries(st.sampled_from("zab"), inner, min_size=1).map(lambda parts: Dict(list(parts.items())))
    ),
    max_leaves=5,
)


def distribution_over(space, generator, count, scale=1.0):
    codec = ActionCodec(space)
    outputs = tf.constant(generator.normal(0, scale, (count, codec.width)), tf.float32)
    return ActionDistribution(codec, outputs, tf.zeros([codec.continuous_size]))


@given(nested)
def test_spaces_survive_json(space):
    restored = spaces.from_json(json.loads(json.dumps(spaces.to_json(space), allow_nan=False)))
    assert restored == space and spaces.to_json(restored) == spaces.to_json(space)


@given(nested, st.sampled_from([0.1, 1e4]), st.integers(0, 1000))
def test_every_action_is_in_its_space(space, scale, seed):
    generator = np.random.default_rng(seed)
    distribution = distribution_over(space, generator, 3, scale)
    for noise in (None, tf.constant(generator.random((3, distribution.codec.width), np.float32))):
        sample = distribution.choose(noise)
        actions = tf.nest.map_structure(np.asarray, distribution.codec.to_env(sample))
        assert space.contains(spaces.map_leaves(lambda leaf: spaces.row(leaf, actions, 0), space))  # noqa: B023
        assert np.isfinite(distribution.log_prob(sample)).all() and distribution.entropy().shape == (3,)
        again = distribution.codec.to_env(distribution.codec.from_env(actions))
        tf.nest.map_structure(
            lambda a, b: np.testing.assert_allclose(np.float64(a), np.float64(b), 1e-5), again, actions
        )


def test_samples_follow_the_distribution():
    codec, count = ActionCodec(Tuple([Discrete(3), MultiBinary(1), Box(-np.inf, np.inf, (1,))])), 20_000
    outputs = tf.tile([[*np.log([0.1, 0.2, 0.7]).tolist(), float(np.log(0.8 / 0.2)), 3.0]], [count, 1])
    distribution = ActionDistribution(codec, outputs, tf.math.log([0.5]))
    sample = distribution.choose(tf.random.stateless_uniform([count, codec.width], [1, 2]))
    np.testing.assert_allclose(np.bincount(sample[0]) / count, [0.1, 0.2, 0.7], atol=0.01)
    np.testing.assert_allclose([np.mean(sample[1]), np.mean(sample[2]), np.std(sample[2])], [0.8, 3, 0.5], atol=0.015)
    assert -np.mean(distribution.log_prob(sample)) == pytest.approx(float(distribution.entropy()[0]), abs=0.03)


@given(st.lists(st.integers(1, 3), min_size=1, max_size=6), st.integers(0, 1000))
def test_components_that_share_their_ops_act_as_they_do_apart(sizes, seed):
    generator, together = np.random.default_rng(seed), ActionCodec(MultiDiscrete(sizes))
    outputs, noise, allowed = tf.constant(generator.random((3, 4, sum(sizes)), np.float32))
    mask = (allowed > 0.3) | np.isin(np.arange(sum(sizes)), np.cumsum(sizes) - 1)
    ours, apart = (
        ActionDistribution(x, outputs, mask=mask) for x in (together, ActionCodec(Tuple(map(Discrete, sizes))))
    )
    sample, pieces = ours.choose(noise), apart.choose(noise)
    np.testing.assert_array_equal(sample, np.transpose(pieces))
    np.testing.assert_array_equal(together.features(sample), apart.codec.features(pieces))
    np.testing.assert_array_equal(as_floats(together.space, sample), apart.codec.features(pieces))
    np.testing.assert_allclose(ours.log_prob(sample), apart.log_prob(pieces), atol=1e-5)
    np.testing.assert_allclose(ours.entropy(), apart.entropy(), atol=1e-5)
    np.testing.assert_allclose(ours.probabilities(), apart.probabilities(), atol=1e-6)
    for (_, logits, _, index), (_, wanted, _), piece in zip(ours.components(sample), apart.parts, pieces, strict=True):
        np.testing.assert_array_equal(logits, wanted)
        np.testing.assert_array_equal(index[:, 0], piece)
    free = allows_an_action(allowed.numpy() > 0.3, spaces.mask_parts(together.space))
    np.testing.assert_array_equal(allows_each_part(together.space, allowed > 0.3), free)


def test_one_legal_action_among_1400_has_no_entropy_and_a_finite_gradient():
    logits, mask = tf.Variable(tf.random.stateless_normal([1, 1400], [0, 0]) * 1000), np.arange(1400)[None] == 7
    with tf.GradientTape() as tape:
        distribution = ActionDistribution(ActionCodec(Discrete(1400)), logits + 0, mask=tf.constant(mask))
        entropy = distribution.entropy()
    assert float(entropy[0]) == 0 and np.isfinite(tape.gradient(entropy, logits)).all()
    assert int(distribution.choose(tf.zeros([1, 1400]))[0]) == 7


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((7, 7, 3), (0, 1)), ((84, 84), (0, 1)), ((4, 84, 84), (1, 2)), ((210, 160, 3), (0, 1)), ((3, 3, 2), None)],
)
def test_image_axes(shape, axes):
    assert spaces.image_axes(Box(0, 255, shape, np.uint8)) == axes


@pytest.mark.parametrize(("high", "dtype"), [(255, np.uint8), (255, np.float32), (1, np.float32), (1, bool)])
def test_images_are_scaled_once(high, dtype):
    space = Box(0, high, (84, 84, 4), dtype)
    assert float(tf.reduce_max(as_floats(space, tf.constant(space.high[None])))) == pytest.approx(1)


def test_discrete_observations_are_one_hot_from_their_start():
    assert as_floats(Discrete(3, start=2), tf.constant([2, 4])).numpy().tolist() == [[1, 0, 0], [0, 0, 1]]


@pytest.mark.parametrize("form", [list, np.array])
def test_a_batch_of_masks_by_part_is_read_row_by_row(form):
    masks = {"a": form([[1, 0], [0, 1]]), "b": form([[1, 1, 0], [0, 0, 1]])}
    assert flat_masks(masks, 2, 5).reshape(2, 5).tolist() == [[1, 0, 1, 1, 0], [0, 1, 0, 0, 1]]


@pytest.mark.parametrize(
    ("masks", "rows"),
    [
        (([[1, 0, 0], [0, 1, 0], [0, 0, 1]], [[1, 0], [0, 1], [1, 0]]), ["10010", "01001", "00110"]),
        ({"a": [1, 1], "b": [0, 1]}, ["1101", "1101"]),
        ((np.array([[1, 0], [1, 1]]), np.array([[0, 1], [1, 0]])), ["1001", "1110"]),
        ([np.array([[1, 0], [1, 1]]), np.array([[0, 1], [1, 0]])], ["1011", "0110"]),
        ((([1, 0], [1, 1]), ([0, 1], [1, 0])), ["1011", "0110"]),
        (([[1, 0, 0], [1]], [[0, 1, 0], [1]]), ["1001", "0101"]),
    ],
)
def test_batches_of_masks_in_parts_and_in_rows_are_told_apart(masks, rows):
    sizes = len(rows), len(rows[0])
    assert mask_rows(flat_masks(masks, *sizes), *sizes).tolist() == [[x == "1" for x in row] for row in rows]
