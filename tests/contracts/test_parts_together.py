"""Memory, a bonus, tasks and masks at once."""

import runpy
from pathlib import Path

import catalog
import internals
import keras
import numpy as np
import probes
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Dict, Discrete

import tfagents_lite as rl

LOGS = ["intrinsic_reward", "predictor_loss", "value_loss", "intrinsic_value_loss"]
LOGS += ["pixel_control_loss", "reward_prediction_loss", "value_replay_loss"]


def everything(**arguments):
    tasks = [rl.PixelControl(), rl.RewardPrediction(), rl.ValueReplay()]
    memory = {"memory": "lstm", "memory_units": 4, "previous_action_reward": True, "rollout_steps": 4}
    return {"intrinsic": rl.RND(warmup_steps=0), "auxiliary": tasks, "auxiliary_replay": 32} | memory | arguments


def masked():
    return probes.Masked("observation", length=3)


def trained_weights(agent):
    return [weight.numpy() for weight in agent.policy.trainable_weights]


def fit_and_check_parts(agent, env, steps, num_envs=2):
    """Each part is logged, and each of its networks is trained."""
    before = {}

    def note_weights(logs):
        parts = [*agent.settings.auxiliary, agent.settings.intrinsic.networks.predictor]
        before.update({part: part.get_weights() for part in parts if part.trainable_weights})

    noting = keras.callbacks.LambdaCallback(on_train_begin=note_weights)
    logs = agent.fit(env, steps, num_envs=num_envs, epochs=1, callbacks=[noting], verbose=0).history
    assert all(0 < logs[name][-1] < np.inf for name in LOGS)
    assert len(before) == 3, "two tasks have heads of their own, and RND has its predictor"
    for part, weights in before.items():
        assert not all(map(np.array_equal, weights, part.get_weights())), f"{type(part).__name__} was not trained"
    return agent


def fitted(name, env, steps, **arguments):
    return fit_and_check_parts(catalog.small(name, env, **everything(run_eagerly=True) | arguments), env, steps)


@pytest.fixture(scope="module")
def agent():
    return fitted("PPO", masked, 16, action_mask=True)


def reaches_the_policy(agent_class, part):
    """Whether the policy learns anything else when `part(weight)`, a dict of arguments, has a weight of 1, not 0."""

    def weights_after(weight):
        # Clipping would let a part's gradient for its own head scale the policy's.
        plain = {"hidden_units": (8,), "rollout_steps": 8, "max_grad_norm": None, "run_eagerly": True}
        encoder = keras.layers.Dense(4, kernel_initializer=keras.initializers.GlorotUniform(seed=0))
        agent = agent_class(seed=0, encoder=encoder, **plain | part(weight))
        agent.fit(lambda: probes.AnySpaces(Box(0, 1, (2,)), Discrete(2), reward=float), 32, num_envs=2, verbose=0)
        return np.concatenate([np.ravel(x) for x in trained_weights(agent)])

    return np.abs(weights_after(1.0) - weights_after(0.0)).max() > 1e-5


def task(kind):
    return lambda weight: {"auxiliary": [kind(weight)], "auxiliary_replay": 32}


def bonus(weight):
    return {"intrinsic": rl.RND(weight, warmup_steps=0)}


@pytest.mark.parametrize("kind", [rl.PixelControl, rl.RewardPrediction, rl.ValueReplay, rl.RND])
def test_each_part_changes_what_the_policy_learns(kind):
    assert reaches_the_policy(rl.A2C, bonus if kind is rl.RND else task(kind))


class Detached(rl.RewardPrediction):
    """Its loss is above 0 and trains its head, but never reaches the features."""

    def logits(self, policy, trajectory):
        return self.head(tf.ones([trajectory.reward.shape[1], self.head.input_shape[1]]))


class Constant(rl.RewardPrediction):
    """Its loss is above 0, and has a gradient of 0."""

    def loss(self, policy, trajectory):
        return 1 + 0 * super().loss(policy, trajectory)


class IgnoresTheBonus(rl.A2C.learner):
    """It logs the bonus and learns its value, but acts for the env's reward alone."""

    def setup(self):
        super().setup()
        self.streams.mix = lambda values: values[..., 0]


def test_these_checks_fail_on_a_part_that_is_only_logged():
    assert not reaches_the_policy(rl.A2C, task(Detached))
    assert not reaches_the_policy(type("Broken", (rl.A2C,), {"learner": IgnoresTheBonus}), bonus)
    idle = type("RewardPrediction", (Constant,), {})  # The name is the one that it is logged under.
    with pytest.raises(AssertionError, match="RewardPrediction was not trained"):
        fitted("A2C", probes.Counter, 8, auxiliary=[rl.PixelControl(), idle(), rl.ValueReplay()])


def test_each_part_is_logged_apart_from_the_raw_return(agent):
    logs = agent.history.history
    assert logs["episodes"] == [4] and (4 * logs["episode_return"][0]).is_integer(), "the env pays 0 or 1"
    assert logs["kl"][0] == pytest.approx(0, abs=1e-6), "with one update for each rollout, the ratio is always 1"


def test_a_loaded_agent_has_every_weight_and_trains_on_with_other_envs(agent, tmp_path, monkeypatch):
    monkeypatch.setattr("tfagents_lite.replay.tables.PIECE_BYTES", 100)  # The replay is saved in many pieces.
    agent.save(tmp_path / "agent.keras", replay=True)
    loaded = rl.load(tmp_path / "agent.keras")

    def state(agent):
        optimizers = [*agent.optimizer.variables, *agent.settings.intrinsic.optimizer.variables]
        return [*agent.get_weights(), *(x.numpy() for x in optimizers), *internals.replay_arrays(agent)]

    for ours, theirs in zip(state(agent), state(loaded), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    fit_and_check_parts(loaded, masked, 12, num_envs=3)


def test_the_export_acts_as_the_actor_does(agent, tmp_path):
    serve = tf.saved_model.load(agent.export(tmp_path)).signatures["serving_default"]
    specs, actor, env = serve.structured_input_signature[1], agent.actor(), masked()
    observation, reward, state = env.reset(seed=0)[0], 0.0, np.zeros(specs["state"].shape[1])
    for _ in range(3):
        given = {f"observation_{key}": value for key, value in observation.items()}
        given |= {"state": state, "reward": reward, "action_mask": observation["action_mask"]}
        served = serve(**{name: tf.cast(np.array(given[name])[None], spec.dtype) for name, spec in specs.items()})
        action, state = actor(observation, reward), served["next_state"][0]
        assert served["action"][0] == action
        np.testing.assert_allclose(state, internals.memory_of(actor), atol=1e-6)
        observation, reward, *_ = env.step(action)


def test_compiled_into_one_program_they_learn_to_remember_and_each_loss_falls():
    env = rl.envs.MemoryChain(2)
    agent = rl.A2C(seed=0, hidden_units=(16,), learning_rate=0.01, **everything(memory_units=16, auxiliary_replay=256))
    logs = agent.fit(env, 20_000, num_envs=16, epochs=20, verbose=0, keep="last").history
    assert agent.evaluate(env, 50, seed=0).mean > 0.9  # With no memory it is 0.
    for name in ("predictor_loss", "pixel_control_loss", "reward_prediction_loss", "value_replay_loss"):
        assert logs[name][-1] < max(logs[name]) / 3, name


@pytest.mark.exhaustive
def test_they_take_whole_episodes_of_a_length_that_varies():
    fitted("A2C", probes.Counter, 24, returns="monte_carlo", run_eagerly=False, auxiliary_replay=8)


def test_they_take_a_screen_beside_other_leaves():
    space = Dict(screen=Box(0, 255, (4, 36, 40), np.uint8), room=Discrete(3), health=Box(0, 1, ()))
    fitted("A2C", lambda: probes.AnySpaces(space, Discrete(3)), 8)


def test_a_users_own_parts_train_and_load(tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "own_bonus_and_task.py"))
    parts = {"intrinsic": example["CountBonus"](weight=0.3), "auxiliary": [example["InverseDynamics"](weight=0.1)]}
    agent = catalog.fitted("A2C", lambda: rl.envs.DeepSea(4), 8, rollout_steps=4, **parts)
    assert agent.history.history["inverse_dynamics_loss"][0] > 0
    agent.save(tmp_path / "agent.keras")
    settings = rl.load(tmp_path / "agent.keras").settings
    assert (settings.intrinsic.weight, settings.auxiliary[0].weight) == (0.3, 0.1)
    assert settings.intrinsic.visits.numpy().sum() == 6  # The last observation of an episode is empty.
