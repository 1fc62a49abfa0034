"""`fit` does not end on a collapse, and does not take noise or a changed env for one."""

import warnings

import keras
import numpy as np
import pytest
from cues import Cue, hits

import tfagents_lite as rl

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def learner(name="PPO"):
    return getattr(rl, name)(seed=0, learning_rate=2e-3)


def wrecking(agent, at_epoch):
    """Turns every choice round, and stops the agent from learning that back."""

    def wreck(epoch, logs):
        if epoch == at_epoch:
            for layer in (agent.policy.actor.layers if hasattr(agent.policy, "actor") else agent.policy.head)[-1:]:
                layer.set_weights([-x for x in layer.get_weights()])
            agent.optimizer.learning_rate = 0.0

    return keras.callbacks.LambdaCallback(on_epoch_begin=wreck)


@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_it_goes_back_to_the_better_policy_and_says_so(name, tmp_path):
    agent, checkpoint = learner(name), keras.callbacks.ModelCheckpoint(tmp_path / "last.keras")
    with pytest.warns(UserWarning, match="went back to that of step .* scores 10 where the last one scores 0"):
        agent.fit(Cue, 6000, epochs=3, verbose=0, callbacks=[wrecking(agent, 2), checkpoint])
    assert hits(agent) == hits(rl.load(tmp_path / "last.keras")) == 10 and agent.env_steps >= 6000


def test_last_keeps_the_collapse():
    agent = learner()
    with pytest.warns(UserWarning, match="training return fell"):
        agent.fit(Cue, 6000, epochs=6, verbose=0, callbacks=[wrecking(agent, 4)], keep="last")
    assert hits(agent) == 0
    with pytest.raises(ValueError, match="keep must be"):
        agent.fit(Cue, keep="first")


def test_a_loaded_agent_that_collapses_at_once_goes_back_to_what_was_loaded(tmp_path):
    agent = learner()
    agent.fit(Cue, 4000, verbose=0)
    agent.save(tmp_path / "agent.keras")
    loaded = rl.load(tmp_path / "agent.keras")
    with pytest.warns(UserWarning, match=f"went back to that of step {agent.env_steps:,}"):
        loaded.fit(Cue, 1000, verbose=0, callbacks=[wrecking(loaded, 0)])
    assert hits(loaded) == 10


def test_short_fits_learn_as_if_none_had_gone_back():
    agents = {keep: learner() for keep in ("best", "last")}
    for keep, agent in agents.items():
        agent.fit(Cue, 4000, verbose=0, keep=keep)
        with warnings.catch_warnings(action="ignore"):
            for callbacks in ([wrecking(agent, 0)], [], []):
                agent.fit(Cue, 512, verbose=0, keep=keep, callbacks=callbacks)
                assert hits(agent) == (10 if keep == "best" else 0)
    agents["best"].fit(Cue, 512, verbose=0, keep="last")
    for ours, theirs in zip(*(agent.trainable_weights for agent in agents.values()), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("later", "best"), [(lambda hit: hit - 5, 10), (lambda hit: 0.3 * (1 - hit), 0)], ids=["poorer", "reversed"]
)
def test_a_fall_that_the_env_caused_is_no_collapse(later, best):
    agent = learner()
    with pytest.warns(UserWarning, match="fell .* the env has become harder"):
        agent.fit(lambda: Cue(pay=lambda hit, _, steps: hit if steps < 500 else later(hit)), 16_000, verbose=0)
    assert hits(agent) == best


def test_noise_is_no_collapse_and_costs_a_users_env_no_steps():
    random = np.random.default_rng(0)
    agent, env = learner(), Cue(pay=lambda hit, *_: hit + random.normal())
    agent.fit(env, 10_240, verbose=0)
    assert env.total == agent.env_steps


def test_validation_names_the_candidates_on_a_log():
    agent, log = rl.BC(seed=0, learning_rate=2e-3), rl.Log.record(lambda x: int(x[0]), Cue, episodes=20, seed=0)
    with pytest.warns(UserWarning, match="went back"):
        history = agent.fit(log, 300, epochs=3, validation_env=Cue, verbose=0, callbacks=[wrecking(agent, 2)])
    assert hits(agent) == history.history["val_episode_return"][-1] == 10
