import catalog
import numpy as np
import probes
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Discrete
from handmade import learner_of, rollout_of

import tfagents_lite as rl
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.trajectory import PolicyInput, fold_batch
from tfagents_lite.learning.rewards.revisits import FirstVisits, Habituation
from tfagents_lite.learning.rewards.rnd import Distillation
from tfagents_lite.models.encoders import newest_frame
from tfagents_lite.runners.returns import with_advantages

SPACE = Box(-np.inf, np.inf, (4,))
OBSERVATIONS = np.random.default_rng(0).normal(size=(3, 8, 3, 4)).astype(np.float32)
"""Three rollouts of 7 steps of 3 envs."""


def started(envs=3, **options):
    learner = learner_of(rl.PPO(seed=0, gamma=0.9, intrinsic=rl.RND(**{"warmup_steps": 0} | options)), SPACE)
    learner.streams.start(envs)
    learner.context.env_steps.assign(1)
    return learner, learner.streams.all[1]


def extras_of(learner, rollout, rewards, lambda_):
    batch = learner.receive(rollout)
    batch.extras["rewards"] = tf.stack(rewards, axis=-1)
    return with_advantages(batch, learner.policy, learner.streams, lambda_).extras


def errors_of(rnd, observations):
    whitened = rnd.networks.whiten([tf.constant(observations)])
    return rnd.networks.errors(whitened, rnd.networks.target.embed(whitened)).numpy()


def test_the_bonus_is_the_successors_error_before_training_over_the_spread_of_each_envs_running_return():
    _, rnd = started()
    rnd.networks.update_moments([tf.constant(OBSERVATIONS[2, 0])])
    running, sums = np.zeros(3), []
    for observations in OBSERVATIONS[:2]:
        errors = errors_of(rnd, observations[1:].reshape(-1, 4)).reshape(7, 3)
        for row in errors:
            running = 0.99 * running + row
            sums.append(running)
        bonus = rnd.rewards(rollout_of(observations, terminated=np.eye(7, 3)).trajectory)
        np.testing.assert_allclose(bonus, errors / np.std(sums), rtol=1e-4)
    assert rnd.networks.moments[0].count.numpy() == 3 + 2 * 21


def test_neither_the_order_of_envs_nor_the_units_of_observations_matter():
    def bonus(observations):
        return started()[1].rewards(rollout_of(observations).trajectory).numpy()

    plain = bonus(OBSERVATIONS[0])
    np.testing.assert_allclose(bonus(OBSERVATIONS[0][:, [2, 0, 1]]), plain[:, [2, 0, 1]], rtol=1e-4)
    np.testing.assert_allclose(bonus(OBSERVATIONS[0] * 0.001 + 100), plain, rtol=0.05)


def test_seen_observations_lose_their_bonus_and_only_the_predictor_learns():
    learner, rnd = started(learning_rate=1e-3)
    cells = np.eye(4, dtype=np.float32)
    frozen = [*rnd.networks.target.weights, *learner.policy.weights]
    before = [weight.numpy() for weight in frozen]
    trajectory = rollout_of(cells[np.arange(24).reshape(8, 3) % 3]).trajectory
    rewards = tf.function(lambda: rnd.rewards(trajectory), autograph=False)
    for _ in range(100):
        rewards()
    errors = errors_of(rnd, cells)
    assert errors[3] > 100 * errors[:3].max()
    assert all((weight.numpy() == old).all() for weight, old in zip(frozen, before, strict=True))


def test_a_constant_observation_earns_no_bonus_and_no_nan():
    bonus = started()[1].rewards(rollout_of(np.full((8, 3, 4), 7, np.float32)).trajectory)
    assert not bonus.numpy().any()


def test_the_bonus_crosses_resets_and_the_envs_reward_does_not():
    learner, _ = started(envs=1, gamma=0.5)
    rollout = rollout_of(OBSERVATIONS[0, :5, :1], terminated=[[0], [1], [0], [0]])
    nothing, after_reset = tf.zeros([4, 1]), tf.constant([[0.0], [0], [1], [0]])

    def gain(*rewards):
        base, paid = (extras_of(learner, rollout, x, 1.0) for x in ([nothing] * 2, rewards))
        return (paid["target"] - base["target"]).numpy()[:, 0].T, (paid["advantage"] - base["advantage"]).numpy()[:, 0]

    targets, advantages = gain(nothing, after_reset)
    np.testing.assert_allclose(targets, [[0, 0, 0, 0], [0.25, 0.5, 1, 0]], atol=1e-6)
    np.testing.assert_allclose(advantages, [0.125, 0.25, 0.5, 0], atol=1e-6)
    targets, advantages = gain(after_reset, nothing)
    np.testing.assert_allclose(targets, [[0, 0, 1, 0], [0, 0, 0, 0]], atol=1e-6)
    np.testing.assert_allclose(advantages, [0, 0, 1, 0], atol=1e-6)


def test_each_stream_bootstraps_from_its_own_head():
    learner, _ = started(gamma=0.5)
    rollout, policy = rollout_of(OBSERVATIONS[0]), learner.policy
    targets = extras_of(learner, rollout, [tf.zeros([7, 3])] * 2, 0.0)["target"]
    successors = fold_batch(rollout.trajectory.successor)
    values = policy.values(policy.features(successors), successors)
    np.testing.assert_allclose(fold_batch(targets), values * [0.9, 0.5], atol=1e-5)


def test_nothing_but_the_statistics_learns_during_the_warm_up():
    agent = catalog.fitted("A2C", lambda: probes.Counter(), 32, intrinsic=rl.RND(warmup_steps=32))
    rnd = agent.settings.intrinsic
    assert rnd.networks.moments[0].count.numpy() == 32
    assert agent.optimizer.iterations.numpy() == rnd.optimizer.iterations.numpy() == 0
    agent.fit(lambda: probes.Counter(), 32, num_envs=2, verbose=0)
    assert agent.optimizer.iterations.numpy() == rnd.optimizer.iterations.numpy() == 1


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((4, 40, 40), lambda x: x[:, 3, :, :, None]),
        ((2, 40, 40, 3), lambda x: x[:, 1]),
        ((3, 40, 40), lambda x: x.transpose(0, 2, 3, 1)),
        ((10, 10, 4), lambda x: x),
    ],
)
def test_a_stack_gives_its_newest_frame_and_channels_are_kept(shape, expected):
    images = np.random.default_rng(0).integers(256, size=(2, *shape), dtype=np.uint8)
    np.testing.assert_allclose(newest_frame(Box(0, 255, shape, np.uint8), images), expected(images) / 255, rtol=1e-6)


def test_whitened_screens_have_unit_variance():
    networks = Distillation(EnvSpaces(Box(0, 255, (4, 36, 36), np.uint8), Discrete(2)))
    selected = networks.select(np.random.default_rng(0).integers(256, size=(32, 4, 36, 36), dtype=np.uint8))
    networks.update_moments(selected)
    np.testing.assert_allclose(np.std(networks.whiten(selected)[0], axis=0), 1, rtol=1e-3)


@pytest.mark.parametrize("bad", [{"weight": -1}, {"gamma": 2}, {"update_share": 0}, {"warmup_steps": 0.5}])
def test_a_bad_argument_is_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        rl.RND(**bad)


def test_a_stream_that_returns_the_wrong_shape_is_named():
    class Flat(rl.RewardStream):
        def rewards(self, trajectory):
            return fold_batch(trajectory.reward)

    with pytest.raises(ValueError, match=r"Flat.rewards must return .* \(16, 2\), not \(32,\)"):
        catalog.fitted("A2C", probes.Constant, intrinsic=Flat())


def test_first_visits_are_those_that_a_set_for_each_episode_finds():
    places = np.random.default_rng(0).integers(4, size=(24, 2, 3)).astype(np.float32)  # Before and after, in 3 envs.
    elapsed, finder, found = np.arange(24)[:, None] % np.array([5, 7, 24]), FirstVisits(3), []
    for rows in np.split(np.arange(24), 4):
        before, after = (PolicyInput(tf.constant(places[rows, x]), (), (), (), np.int32(elapsed[rows])) for x in (0, 1))
        found.append(finder.update(rl.Trajectory(before, (), tf.zeros([6, 3]), (), (), after)))
    for (step, env), is_first in np.ndenumerate(np.concatenate(found)):
        assert is_first == (places[step, 1, env] not in places[step - elapsed[step, env] : step + 1, 0, env])
    with pytest.raises(ValueError, match="first_visits"):
        rl.DQN(intrinsic=rl.RND(first_visits=True)).fit(probes.Counter, 8)


def test_habituation_is_the_error_over_the_mean_of_like_errors_in_the_last_512_steps():
    generator, habits = np.random.default_rng(0), Habituation(2, 3)
    colours, errors = np.float32(generator.uniform(0, 0.2, (600, 2, 3))), np.float32(generator.uniform(1, 9, (600, 2)))
    found = np.concatenate([habits.update(colours[rows], errors[rows] ** 2) for rows in np.split(np.arange(600), 3)])
    for (step, env), bonus in np.ndenumerate(found):
        recent = slice(max(0, step - 511), step + 1)
        likeness = np.exp(-np.mean((colours[recent, env] - colours[step, env]) ** 2, axis=-1) / 0.04**2)
        assert bonus == pytest.approx(errors[step, env] / np.mean(likeness * errors[recent, env]), rel=1e-4)


@pytest.mark.parametrize("habituation", [None, False])
def test_a_plain_new_room_outbids_a_textured_old_one_only_with_habituation(habituation):
    screens = np.random.default_rng(0).integers(256, size=(33, 1, 36, 36, 3), dtype="u1")
    screens[-1] = 100
    agent = rl.PPO(seed=0, cnn="compact", intrinsic=rl.RND(warmup_steps=0, habituation=habituation))
    learner = learner_of(agent, Box(0, 255, screens.shape[2:], np.uint8))
    learner.streams.start(1)
    *textured, plain = learner.streams.all[1].rewards(rollout_of(screens).trajectory).numpy()[:, 0]
    assert plain > max(textured) if habituation is None else plain < min(textured)
    assert learner.streams.given_weights[1] == (0.05 if habituation is None else 0.5)


def test_grey_frames_get_the_bare_error_at_its_full_weight():
    learner = learner_of(rl.PPO(cnn="compact", intrinsic=rl.RND()), Box(0, 255, (4, 36, 36), np.uint8))
    assert learner.streams.given_weights[1] == 0.5


def test_habituation_is_refused_with_a_replay_or_with_no_screen():
    with pytest.raises(ValueError, match=r"RND\(habituation=False\)"):
        agent = rl.DQN(cnn="compact", intrinsic=rl.RND())
        learner_of(agent, Box(0, 255, (36, 36, 3), np.uint8)).streams.check_replayable()
    with pytest.raises(ValueError, match="habituation compares colours"):
        started(habituation=True)
