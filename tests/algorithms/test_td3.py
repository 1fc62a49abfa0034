import internals
import numpy as np
import pytest
import tensorflow as tf
from catalog import fitted
from gymnasium.spaces import Box
from probes import Constant

WIDE = Box(100, 200, (1,))


def ready(**arguments):
    agent = fitted("TD3", lambda: Constant(WIDE), steps=8, gamma=0.5, normalize_rewards=False, **arguments)
    return internals.learner_of(agent), internals.replayed_batch(agent)


def test_the_target_is_the_lower_lagging_twin_at_an_action_with_clipped_noise(monkeypatch):
    learner, batch = ready(batch_size=2000, target_noise=0.3, target_noise_clip=0.4)
    # The first critic gives its action plus 10, and the second one more.
    for offset, critic in enumerate(learner.policy.critics.networks):
        critic.set_weights([np.eye(2, 8, -1), np.full(8, 10), np.eye(8, 1), np.full(1, offset)])
    learner.target.update()
    learner.policy.critics.networks[0].layers[-1].bias.assign([-99.0])
    learner.policy.actor.layers[-1].bias.assign([5.0])
    noise = (learner.prepare(batch).extras["target"].numpy() - 1) / 0.5 - 10
    assert (noise.min(), noise.max()) == pytest.approx((-0.4, 0.4), abs=1e-4)
    assert np.mean(np.abs(noise) < 0.3) == pytest.approx(0.68, abs=0.03)


def test_the_actor_and_the_targets_move_at_every_other_update():
    learner, batch = ready()
    watched = [learner.policy.critics, learner.policy.actor, learner.target]
    for moves in ([True, True, True], [True, False, False], [True, True, True]):
        before = [layer.get_weights() for layer in watched]
        learner.update(learner.prepare(batch))
        assert [
            not all(map(np.array_equal, old, x.get_weights())) for old, x in zip(before, watched, strict=True)
        ] == moves


def test_exploration_noise_is_a_share_of_the_bounds():
    policy = ready(exploration_noise=0.1)[0].policy
    actions = policy.step(
        policy.zero_inputs(2000), tf.random.stateless_uniform([2000, policy.noise_size], [0, 0])
    ).action
    assert (np.mean(actions), np.std(actions)) == pytest.approx((150, 5), abs=0.4)
