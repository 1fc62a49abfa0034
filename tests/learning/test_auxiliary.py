import catalog
import keras
import numpy as np
import probes
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Dict, Discrete
from handmade import learner_of, rollout_of
from hypothesis import given
from hypothesis import strategies as st

import tfagents_lite as rl
from tfagents_lite.core.trajectory import fold_batch
from tfagents_lite.learning.tasks.unreal import CellQValues, pixel_change, reward_sign_loss
from tfagents_lite.learning.trainer import Trainer
from tfagents_lite.replay.recent import RecentSteps

VECTOR, IMAGE = Box(-np.inf, np.inf, (2,)), Box(0, 255, (5, 5, 1), np.uint8)
RANDOM = np.random.default_rng(0)
TERMINATED, TRUNCATED = np.eye(5, 2, -1, bool), np.eye(5, 2, -3, bool)
SEED = tf.constant([1, 2])


def attached(task, space, **arguments):
    return learner_of(rl.A2C(seed=0, hidden_units=(8,), auxiliary=[task], auxiliary_replay=64, **arguments), space)


def n_step_returns(rewards, next_values, gamma):
    returns = np.zeros_like(next_values)
    for step, env in reversed(list(np.ndindex(5, 2))):
        later = next_values[step, env] if step == 4 or TRUNCATED[step, env] else returns[step + 1, env]
        returns[step, env] = rewards[step, env] + (0 if TERMINATED[step, env] else gamma * later)
    return returns


@given(st.integers(4, 11), st.integers(4, 11), st.integers(1, 3), st.integers(1, 4))
def test_pixel_change_averages_neighbouring_pixels_of_the_centre(height, width, channels, cell):
    before, after = np.random.default_rng(0).random((2, 2, height, width, channels), np.float32)
    change = np.abs(after - before)[:, height % cell // 2 :, width % cell // 2 :]
    expected = np.zeros((2, height // cell, width // cell))
    for n, row, column in np.ndindex(expected.shape):
        expected[n, row, column] = change[n, row * cell : (row + 1) * cell, column * cell : (column + 1) * cell].mean()
    np.testing.assert_allclose(pixel_change(tf.constant(before), tf.constant(after), cell), expected, rtol=1e-5)


def test_reward_classes_are_negative_zero_and_positive():
    logits = tf.math.log([[0.5, 0.3, 0.2]] * 3)
    assert reward_sign_loss(logits, tf.constant([-0.001, 0, 7])).numpy() == pytest.approx(-np.log(0.03) / 3)


@pytest.mark.parametrize("grid", [(7,), (5, 5), (21, 21), (10, 14)])
def test_the_duelling_head_fits_the_grid_and_its_mean_over_actions_is_its_value(grid):
    head, features = CellQValues(4, grid, 3), tf.ones([2, 4])
    values = tf.reshape(head.network(features), [2, np.prod(grid), 4])[..., 0]
    np.testing.assert_allclose(np.mean(head(features), axis=-1), values, atol=1e-6)


@pytest.mark.parametrize("space", [IMAGE, VECTOR], ids=["image", "vector"])
@pytest.mark.parametrize("masked", [False, True])
def test_pixel_control_credits_each_change_to_its_own_action(space, masked):
    task = rl.PixelControl()
    policy = attached(task, space, normalize_observations=False).policy
    frames, actions = RANDOM.integers(256, size=(6, 2, *space.shape)), RANDOM.integers(2, size=(5, 2))
    units = frames / 255
    observations = (frames if space is IMAGE else units).astype(space.dtype)
    trajectory = rollout_of(observations, 9.0, actions, TERMINATED, TRUNCATED).trajectory
    if masked:
        only_first = tf.constant(np.broadcast_to([True, False], (5, 2, 2)))
        trajectory = trajectory._replace(successor=trajectory.successor._replace(action_mask=only_first))
    q_values, following = (
        task.q_values(policy.features(fold_batch(x))).numpy().reshape(5, 2, -1, 2)
        for x in (trajectory.inputs, trajectory.successor)
    )
    changes = np.abs(np.diff(units, axis=0)).reshape(5, 2, -1)
    targets = n_step_returns(changes, following[..., 0] if masked else following.max(-1), 0.9)
    chosen = np.where(actions[..., None] == 1, q_values[..., 1], q_values[..., 0])
    assert task.loss(policy, trajectory).numpy() == pytest.approx(0.5 * np.mean((targets - chosen) ** 2), rel=1e-5)


def test_value_replay_fits_the_first_head_to_present_values_in_the_present_scale():
    task = rl.ValueReplay()
    policy = attached(task, VECTOR, gamma=0.8, intrinsic=rl.RND()).policy
    policy.value_scale.assign(4.0)
    rewards, observations = RANDOM.normal(size=(5, 2)), np.float32(RANDOM.normal(size=(6, 2, 2)))
    trajectory = rollout_of(observations, rewards, 0, TERMINATED, TRUNCATED).trajectory
    values, following = (
        policy.values(policy.features(x), x).numpy()[:, 0].reshape(5, 2)
        for x in fold_batch((trajectory.inputs, trajectory.successor))
    )
    expected = 0.5 * np.mean((n_step_returns(rewards / 4, following, 0.8) - values) ** 2)
    assert task.loss(policy, trajectory).numpy() == pytest.approx(expected, rel=1e-5)


def test_reward_prediction_looks_at_its_own_episode_only():
    task = rl.RewardPrediction()
    policy = attached(task, VECTOR).policy
    trajectory = rollout_of(np.ones((4, 2, 2), np.float32), terminated=[[1, 0], [0, 0], [0, 0]]).trajectory
    with tf.GradientTape() as tape:
        tape.watch(trajectory.observation)
        loss = task.loss(policy, trajectory)
    assert tape.gradient(loss, trajectory.observation).numpy().any(-1).tolist() == [[0, 1], [1, 1], [1, 1]]


def replay_of(rewarded, rows=40, usual=0.0):
    """A replay of 64 steps of 2 envs that has wrapped around. An observation is (row, env)."""
    replay = RecentSteps(learner_of(rl.A2C(hidden_units=()), VECTOR).policy, 64)
    rewards = usual * (1 + 1e-7 * np.random.default_rng(0).normal(size=(rows, 2)))
    rewards[rewarded] = -1
    observations = np.float32(np.moveaxis(np.indices((rows + 1, 2)), 0, -1))
    for first in range(0, rows, 10):
        replay.add(rollout_of(observations[first : first + 11], rewards[first : first + 10]).trajectory)
    return replay


@pytest.mark.parametrize(("usual", "restored"), [(0.0, False), (-4e-4, False), (4.0, True)])
def test_half_of_the_skewed_sequences_end_in_a_reward_and_all_are_whole(usual, restored):
    # Rows 8 to 39 are left. A reward in row 3 is gone, and the one in row 9 has lost the steps before it.
    replay = replay_of(([3, 9, 20, 39], [0, 0, 1, 0]), usual=usual)
    if restored:
        arrays, replay = replay.arrays(), replay_of(slice(0), rows=0)
        replay.restore({name: np.asarray(x) for name, x in arrays.items()})
    sample = replay.sample(4000, 3, SEED, 0.5)
    observations, paid = sample.observation.numpy(), sample.reward[-1].numpy() == -1
    assert paid.mean() == pytest.approx(0.5, abs=0.03)
    assert (np.diff(observations, axis=0) == [1, 0]).all()
    assert set(map(tuple, observations[-1, paid])) == {(20, 1), (39, 0)}
    assert len(set(map(tuple, observations[-1, ~paid]))) == 2 * 30 - 2


@pytest.mark.parametrize(("others", "expected"), [(8, [-3, -2, 0, 1]), (9, [-1, 0, 2, 3])])
def test_a_reward_is_usual_if_three_quarters_of_the_held_steps_earn_it(others, expected):
    replay = replay_of(slice(40 - others, 40), usual=2.0)
    np.testing.assert_allclose(replay.beyond_usual(tf.constant([-1.0, 0, 2, 3])), expected, atol=1e-5)


def test_reward_prediction_tells_a_smaller_reward_from_the_usual_one():
    task = rl.RewardPrediction(rewarded_share=1.0)
    learner = attached(task, VECTOR)
    task.logits = lambda *_: tf.math.log([[0.5, 0.25, 0.25]] * 32)
    learner.tasks.start(2, 8)
    rewards = np.where(np.eye(8, 2, -5), 1.0, 4.0)
    learner.tasks.observe(rollout_of(np.zeros((9, 2, 2), np.float32), rewards).trajectory)
    assert learner.tasks.loss(learner.policy).numpy() == pytest.approx(np.log(2))


@pytest.mark.parametrize("rewarded", [slice(0), slice(None)], ids=["none", "all"])
def test_a_skewed_draw_takes_the_kind_that_there_is(rewarded):
    rows = replay_of(rewarded).sample(500, 3, SEED, 0.5).observation[-1, :, 0]
    assert set(rows.numpy()) == set(range(10, 40))


@pytest.mark.parametrize("envs", [2, 3])
def test_no_sequence_runs_from_one_fit_into_the_next(envs):
    replay = replay_of(slice(0))
    replay.resume(envs)
    replay.add(rollout_of(np.full((5, envs, 2), -1, np.float32)).trajectory)
    sample = replay.sample(500, 3, SEED)
    old = sample.observation.numpy()[..., 0] >= 0
    assert old.any() == (envs == 2)
    np.testing.assert_array_equal(sample.truncated[:-1], old[:-1] & ~old[1:])


@pytest.mark.parametrize("kind", [rl.PixelControl, rl.RewardPrediction, rl.ValueReplay])
def test_a_tasks_loss_reaches_the_shared_features_and_its_own_head(kind):
    rollout = rollout_of(np.float32(np.random.default_rng(0).normal(size=(9, 2, 2))), 1.0)

    def after_one_update(weight):
        task = kind(weight)
        learner = attached(task, VECTOR, optimizer=keras.optimizers.SGD(1.0), max_grad_norm=None)
        training = Trainer(learner, learner.experience())
        training.start(2, training.experience.rollout_steps(2, grouped=False))
        training.learn(rollout)
        parts = (learner.policy.trunk, task, learner.policy.actor)
        return [[weight.numpy() for weight in part.trainable_weights] for part in parts]

    trunk, head, actor = (
        [not np.array_equal(*pair) for pair in zip(*part, strict=True)]
        for part in zip(after_one_update(0), after_one_update(1), strict=True)
    )
    assert trunk and all(trunk) and all(head) and not any(actor)


def test_tasks_see_the_envs_clipped_reward_and_no_bonus_and_each_has_its_log():
    seen = []

    class Spy(rl.AuxiliaryTask):
        def loss(self, policy, trajectory):
            seen.append(trajectory.reward.numpy())
            return tf.constant(2.0)

    arguments = {"clip_rewards": True, "normalize_rewards": True, "intrinsic": rl.RND(warmup_steps=0)}
    logs = catalog.fitted("A2C", probes.Counter, 32, auxiliary=[Spy()] * 2, **arguments).history.history
    np.testing.assert_allclose(seen, 1, rtol=1e-6)
    assert logs["spy_loss"] == logs["spy_2_loss"] == [2] and logs["episode_return"] == [6]


@pytest.mark.parametrize(
    ("observations", "actions", "arguments", "reason"),
    [
        (Discrete(4), Discrete(2), {"auxiliary": [rl.PixelControl()]}, "nothing to control"),
        (IMAGE, Discrete(2), {"auxiliary": [rl.PixelControl(cell_size=6)]}, "nothing to control"),
        (IMAGE, Box(-1, 1), {"auxiliary": [rl.PixelControl()]}, "needs a Discrete"),
        (VECTOR, Discrete(2), {"auxiliary": [rl.RewardPrediction()], "rollout_steps": 2}, "a rollout has only 2"),
        (VECTOR, Discrete(2), {"auxiliary": [rl.RewardPrediction()], "auxiliary_replay": 5}, "at least 6"),
    ],
)
def test_an_impossible_task_is_refused_before_the_first_step(observations, actions, arguments, reason):
    agent = rl.PPO(**arguments)
    with pytest.raises(ValueError, match=reason):
        agent.fit(lambda: probes.AnySpaces(observations, actions), num_envs=2, verbose=0)
    assert agent.env_steps == 0


def test_mistakes_in_a_users_task_are_named():
    class Unbuilt(rl.AuxiliaryTask):
        def setup(self, policy):
            self.head = keras.layers.Dense(1, name="forgotten")

    class Unreduced(rl.AuxiliaryTask):
        def loss(self, policy, trajectory):
            return trajectory.reward

    with pytest.raises(ValueError, match=r"must build its layers.*forgotten"):
        attached(Unbuilt(), VECTOR)
    with pytest.raises(ValueError, match=r"Unreduced\.loss must return a scalar"):
        catalog.fitted("A2C", probes.Constant, auxiliary=[Unreduced()])


@pytest.mark.parametrize("preset", [rl.UNREAL, rl.RANDAL])
@pytest.mark.parametrize(
    ("observations", "actions", "controls_pixels"),
    [
        (Dict(view=IMAGE, place=Discrete(3)), Discrete(2), True),
        (IMAGE, Box(-1, 1), False),
        (VECTOR, Discrete(2), False),
    ],
)
def test_presets_pick_the_tasks_that_suit_the_spaces(preset, observations, actions, controls_pixels):
    agent = preset(hidden_units=(4,), auxiliary_replay=8)
    learner_of(agent, observations, actions)
    expected = [rl.PixelControl] * controls_pixels + [rl.RewardPrediction, rl.ValueReplay]
    assert [type(task) for task in agent.settings.auxiliary] == expected
    assert isinstance(agent.settings.intrinsic, rl.RND) == (preset is rl.RANDAL)
