"""The normaliser is right at any offset and scale that a leaf's dtype can express."""

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Discrete
from hypothesis import given
from hypothesis import strategies as st

import tfagents_lite as rl
from tfagents_lite.models.preprocessing import Preprocessor

LEVELS = np.random.default_rng(0).integers(4, size=(3, 20, 1))


def box(dtype, shape=(1,)):
    limits = np.finfo(dtype) if np.dtype(dtype).kind == "f" else np.iinfo(dtype)
    return Box(limits.min, limits.max, shape, dtype)


def assert_standardised(values):
    preprocessor = Preprocessor(box(values.dtype), normalize=True)
    for batch in values:
        preprocessor.update(tf.constant(batch))
    expected = (LEVELS[0] - LEVELS.mean()) / LEVELS.std()
    np.testing.assert_allclose(preprocessor.convert(tf.constant(values[0])), expected, atol=0.07)


@given(st.sampled_from([np.float16, np.float32, np.float64]), st.floats(-0.9, 0.7), st.floats(0, 1), st.booleans())
def test_floats(dtype, size, offset, negative):
    limits = np.finfo(dtype)
    step = 2.0 ** int(size * (limits.maxexp - 3))
    start = min(2.0 ** int(offset * (limits.nmant - 4)) * step, 2.0 ** (limits.maxexp - 3))
    assert_standardised(((-1) ** negative * start + LEVELS * step).astype(dtype))


@given(st.sampled_from([np.uint8, np.int16, np.int32, np.uint32, np.int64]), st.data())
def test_integers(dtype, data):
    limits = np.iinfo(dtype)
    step = data.draw(st.integers(1, limits.max // 4))
    assert_standardised((data.draw(st.integers(limits.min, limits.max - 3 * step)) + LEVELS * step).astype(dtype))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_what_never_changed_gives_zero_and_a_first_change_is_squashed(dtype):
    preprocessor = Preprocessor(box(dtype), normalize=True)
    for _ in range(3):
        preprocessor.update(np.full((7, 1), 1234.567).astype(dtype))
    same, changed = preprocessor.convert(np.array([[1234.567], [1236]]).astype(dtype)).numpy()[:, 0]
    assert same == 0 and 10 < changed < 13


class Cue(gym.Env):
    """Shows `show(cue, steps so far)`, and pays `rewards[1]` for the action that matches the cue."""

    action_space = Discrete(2)

    def __init__(self, space, show, rewards=(0, 1)):
        self.observation_space, self._show, self._rewards, self.steps = space, show, rewards, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._next(), {}

    def step(self, action):
        self.steps, reward = self.steps + 1, self._rewards[int(action == self.cue)]
        return self._next(), reward, self.steps % 10 == 0, False, {}

    def _next(self):
        self.cue, space = int(self.np_random.integers(2)), self.observation_space
        return np.full(space.shape, self._show(self.cue, self.steps), space.dtype)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_timestamp_is_learnt_from_and_exported(tmp_path):
    agent = rl.PPO(seed=0)
    agent.fit(lambda: Cue(box(np.float64), lambda cue, _: 1.7e9 + 30 * cue), 4096, verbose=0)
    observations = np.array([[1.7e9], [1.7e9 + 30]])
    served = tf.saved_model.load(agent.export(tmp_path)).signatures["serving_default"](observation=observations)
    assert agent.predict(observations).tolist() == served["action"].numpy().tolist() == [0, 1]
    with pytest.raises(ValueError, match="64-bit"):
        agent.export(tmp_path / "policy.tflite", format="litert")


@pytest.mark.exhaustive
def test_a_table_with_a_screens_shape_keeps_its_values_and_rewards():
    def make_env():
        return Cue(Box(-1e10, 1e10, (64, 64)), lambda cue, _: 10 + cue, rewards=(5, 10))

    agent = rl.PPO(seed=0, rollout_steps=16, batch_size=32, update_epochs=2)
    agent.fit(make_env, 768, verbose=0)
    assert not agent.settings.clip_rewards and agent.evaluate(make_env, 2, seed=0).mean == 100


def held_angle(share_swinging):
    random = np.random.default_rng(0)
    return np.where(random.random(1024) < share_swinging, random.uniform(-3, 3, 1024), random.normal(0, 1e-3, 1024))


def adapted(values):
    """What the networks get for `[N]` values, once the normaliser has seen them in batches."""
    preprocessor = Preprocessor(box(values.dtype), normalize=True)
    for batch in np.split(values[:, None], 4):
        preprocessor.adapt(tf.constant(batch))
    return preprocessor.convert(tf.constant(values[:, None])).numpy()[:, 0]


@given(
    st.sampled_from([np.float32, np.float64]),
    st.floats(-1e3, 1e3),
    st.floats(-8, 8),
    st.floats(0, 4),
    st.sampled_from([0, 0.001, 0.01, 0.1]),
    st.sampled_from([1e4, -1e9, 1e20]),
)
def test_no_offset_scale_tail_or_outlier_hides_a_features_order(dtype, offset, log_scale, tail, share, outlier):
    random = np.random.default_rng(0)
    z, is_outlier = random.normal(size=1024), random.random(1024) < share
    values = np.exp(tail * z) if tail > 0.1 else z
    values = np.where(is_outlier, outlier * values.max(), values)
    given = adapted(((values + offset) * 10**log_scale).astype(dtype))
    lower, middle, upper = (given[~is_outlier][np.argmin(np.abs(z[~is_outlier] - x))] for x in (-0.67, 0, 0.67))
    assert middle - lower > 0.1 and upper - middle > 0.1 and np.abs(given).max() < 13


@pytest.mark.parametrize(
    "values",
    [np.arange(1024) % 200 == 7, np.arange(1024), np.random.default_rng(0).exponential(size=1024), held_angle(0.12)],
    ids=["rare flag", "clock", "waiting time", "an angle that is mostly held"],
)
def test_an_ordinary_feature_is_only_standardised(values):
    values = np.float32(values)
    expected = (values - values.mean()) / values.std()
    usual = np.abs(expected) < 5
    np.testing.assert_allclose(adapted(values)[usual], expected[usual], atol=0.05)


def test_rare_swings_from_a_point_of_rest_stay_apart():
    values = np.float32(held_angle(0.04))
    given = adapted(values)
    small, large = (given[np.argmin(np.abs(values - x))] for x in (0.5, 1.5))
    assert large - small > 1
