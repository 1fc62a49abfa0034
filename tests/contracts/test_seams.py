"""Streams that read the info, mixed experience and profiles, each through public names alone."""

import runpy
from pathlib import Path

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf

import tfagents_lite as rl

pytestmark = pytest.mark.filterwarnings("ignore:.*(training return|warm-up)")


class Offers(gym.Env):
    """Action a earns a. Its info has a cost of 3 for action 2, and a risk of 3 for actions 1 and 2."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(1, np.float32), {"cost": 100.0}

    def step(self, action):
        info = {"cost": 3.0 * (action == 2), "risk": 3.0 * (action > 0)}
        return self.np_random.random(1, np.float32), float(action), self.np_random.random() < 0.5, False, info


@keras.saving.register_keras_serializable("tests")
class Charge(rl.RewardStream):
    def __init__(self, key, **options):
        super().__init__(**options)
        self.info_keys = (key,)

    def rewards(self, trajectory):
        if self.info_keys == ("cost",):
            expected = 3 * tf.cast(trajectory.action == 2, tf.float32)
            self.context.log(mismatch=tf.reduce_max(tf.abs(trajectory.extras["cost"] - expected)))
        return -trajectory.extras[self.info_keys[0]]


@pytest.mark.parametrize("kind", [rl.PPO, rl.DQN])
def test_each_of_several_streams_from_the_info_changes_what_is_best(kind, tmp_path):
    best = []
    for cost, risk in [(1.0, 0.0), (1.0, 1.0)]:
        agent = kind(seed=0, gamma=0.5, intrinsic=[Charge("cost", weight=cost), Charge("risk", weight=risk)])
        logs = agent.fit(Offers, 4000, verbose=0).history
        best.append(agent.predict([0.5]))
        assert max(logs["mismatch"]) == 0
    assert best == [1, 0]  # The env's reward alone would choose 2.
    assert {"intrinsic_reward", "intrinsic_1_reward"} <= logs.keys()

    agent.save(tmp_path / "agent.keras", replay=True)
    if kind is rl.DQN:
        with pytest.raises(ValueError, match=r"holds the info keys \['cost', 'risk'\]"):
            rl.load(tmp_path / "agent.keras", intrinsic=[Charge("risk"), Charge("toll")])
    loaded = rl.load(tmp_path / "agent.keras", run_eagerly=True)
    assert [stream.info_keys for stream in loaded.settings.intrinsic] == [("cost",), ("risk",)]
    assert max(loaded.fit(Offers, 16, verbose=0).history["mismatch"]) == 0


@pytest.mark.parametrize("mode", list(gym.vector.AutoresetMode))
def test_a_vector_env_gives_each_step_its_own_info(mode):
    envs = gym.wrappers.vector.RecordEpisodeStatistics(gym.vector.SyncVectorEnv([Offers] * 3, autoreset_mode=mode))
    envs = envs if mode is gym.vector.AutoresetMode.NEXT_STEP else envs.unwrapped  # The wrapper makes envs lag.
    agent = rl.A2C(seed=0, intrinsic=Charge("cost"), rollout_steps=16, run_eagerly=True)
    logs = agent.fit(envs, 48, verbose=0).history
    assert logs["mismatch"] == [0] and logs["intrinsic_reward"][0] < 0


def test_a_source_without_that_info_is_refused():
    def agent(key="cost"):
        return rl.PPO(intrinsic=Charge(key), run_eagerly=True)

    with pytest.raises(ValueError, match=r"reads info\['costs'\].*Did you mean 'cost'"):
        agent("costs").fit(Offers, 8, verbose=0)
    with pytest.raises(ValueError, match=r"reads info\['cost'\]"):  # Not its in-graph twin, which has no info at all.
        agent().fit("CartPole-v1", 8, verbose=0)
    with pytest.raises(ValueError, match="An in-graph env has no info"):
        agent().fit(rl.envs.CartPole(), 8, verbose=0)
    with pytest.raises(ValueError, match="a live system has no info"):
        agent().online(Offers.observation_space, Offers.action_space)


def mixed(base, log, share):
    class Learner(base.learner):
        def experience(self):
            return rl.Mix(super().experience(), rl.DataSet(self, log), share)

        def loss(self, batch):
            self.log(logged_share=tf.reduce_mean(tf.cast(batch.trajectory.reward == 7, tf.float32)))
            return super().loss(batch)

    return type("Mixed", (base,), {"learner": Learner})


def test_a_log_in_the_batches_teaches_what_the_env_alone_does_not():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "mix_log_with_replay.py"))
    scores = []
    for kind in (rl.DQN, example["MixedDQN"]):
        agent = kind(seed=10)
        agent.fit(example["make_env"], 8000, verbose=0)
        scores.append(agent.evaluate(example["make_env"], 1).mean)
    assert scores == [0, 1]


@pytest.mark.parametrize("options", [{"prioritized": True}, {"memory": "gru", "sequence_steps": 2, "burn_in": 1}])
def test_the_log_has_its_share_of_each_batch(options):
    rows = np.random.default_rng(0).random((40, 1), np.float32)
    log = rl.Log.from_arrays(rows, np.arange(40) % 3, rewards=np.full(40, 7.0), terminated=np.arange(40) % 4 == 3)
    agent = mixed(rl.DQN, log, 0.25)(seed=0, warmup_steps=0, batch_size=16, n_step=1, run_eagerly=True, **options)
    assert agent.fit(Offers, 24, num_envs=1, epochs=1, verbose=0).history["logged_share"] == [0.25]


class Corridor(gym.Env):
    """Each step costs a little. Only ten steps right in a row win the prize."""

    observation_space, action_space = gym.spaces.Discrete(11), gym.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return 0, {}

    def step(self, action):
        self.place += 1
        won = self.place == 10 and action == 1
        return self.place, 10.0 if won else -0.01, won or action != 1, False, {}


def test_a_logs_prize_counts_in_full_though_the_env_has_paid_only_small_costs():
    agent = mixed(rl.DQN, rl.Log.record(lambda _: 1, Corridor, 1), 0.25)(seed=0)
    agent.fit(Corridor, 4000, verbose=0)
    assert agent.estimates(9)["q_values"][1] == pytest.approx(10, abs=1) and agent.evaluate(Corridor, 1).mean > 9


def test_a_mix_needs_a_replay_and_rewards():
    rows = np.zeros((40, 1), np.float32), np.arange(40) % 3
    with pytest.raises(TypeError, match="replay must be a replay"):
        mixed(rl.PPO, rl.Log.from_arrays(*rows, rewards=np.ones(40)), 0.5)().fit(Offers)
    with pytest.raises(ValueError, match="needs rewards"):
        mixed(rl.DQN, rl.Log.from_arrays(*rows), 0.5)().fit(Offers)
    with pytest.raises(ValueError, match="leaves one of the two out"):
        mixed(rl.DQN, rl.Log.from_arrays(*rows, rewards=np.ones(40)), 0.001)().fit(Offers)


def test_a_subclass_adds_profiles_on_top_of_its_bases():
    kind = type("Patient", (rl.PPO,), {"profiles": {"any": {"gamma": 0.5}, "screen": {"gamma": 0.1}}})
    agent = kind(run_eagerly=True, rollout_size=64, update_epochs=1)
    agent.fit(Offers, 8, verbose=0)
    assert (agent.settings.gamma, agent.settings.batch_size, agent.settings.rollout_size) == (0.5, 64, 64)
    with pytest.raises(ValueError, match=r"cannot have 'screens'\. Did you mean 'screen'"):
        type("Misspelt", (rl.PPO,), {"profiles": {"screens": {}}})


@pytest.mark.parametrize("late", [{"seed": 0}, {"action_mask": True}, {"hindsight": "future"}])
def test_a_profile_cannot_set_what_is_needed_before_the_task_is_known(late):
    with pytest.raises(ValueError, match=f"cannot set {next(iter(late))}"):
        type("Late", (rl.DQN,), {"profiles": {"any": late}})().fit(Offers)


def test_a_fit_that_is_refused_leaves_an_agent_as_its_log_made_it():
    generator = np.random.default_rng(0)
    observations, actions = generator.normal(size=(200, 3)), generator.choice([-1.5, 1.5], (200, 1))
    log = rl.Log.from_arrays(observations, actions + generator.normal(0, 0.01, (200, 1)), rewards=np.ones(200))
    agent = rl.IQL(seed=0, run_eagerly=True)
    agent.fit(log, 2, verbose=0)
    before = agent.predict(observations)
    with pytest.raises(ValueError, match="validation env"):
        agent.fit("Pendulum-v1", validation_env="CartPole-v1", verbose=0)
    assert (agent.predict(observations) == before).all() and agent.get_build_config()["lacks_log"]


def test_a_fit_that_is_refused_leaves_no_runner_that_its_trainer_has_outgrown():
    agent = rl.PPO(
        seed=0, auxiliary=[rl.ValueReplay(sequence_steps=9)], rollout_size=96, update_epochs=1, run_eagerly=True
    )
    agent.fit("CartPole-v1", 8, num_envs=8, verbose=0)
    with pytest.raises(ValueError, match="sequences of 9 steps"):
        agent.fit("CartPole-v1", 8, num_envs=16, verbose=0)
    agent.fit("CartPole-v1", 8, num_envs=8, verbose=0)
    assert agent.env_steps == 192
