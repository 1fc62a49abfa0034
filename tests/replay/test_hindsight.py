"""Relabelled batches against a plain loop."""

import runpy
from pathlib import Path

import catalog
import gymnasium as gym
import internals
import numpy as np
import probes
import pytest
import tensorflow as tf
from goal_line import Line
from gymnasium.spaces import Box, Dict, Discrete

import tfagents_lite as rl

pytestmark = pytest.mark.filterwarnings("ignore:.*were a warm-up")


def wrapped():
    return gym.wrappers.RecordEpisodeStatistics(Line())


def filled(name="DQN", env=wrapped, steps=120, num_envs=3, **arguments):
    """No update is made, and the last fit, of one round, finds goals for the episodes before it."""
    given = {"hindsight": "future", "normalize_rewards": False, "gamma": 0.5, "warmup_steps": 10**6, "batch_size": 512}
    agent = catalog.fitted(name, env, steps, num_envs, **given | arguments)
    agent.fit(env, 1, num_envs=num_envs, verbose=0)
    return agent


def sampled(agent):
    return tf.nest.map_structure(np.asarray, internals.replayed_batch(agent))


def check_against_a_loop(batch, n_step):
    """Returns how far ahead each relabelled goal is."""
    distances = []
    for column in range(batch.weight.shape[1]):
        at, goal = (batch.inputs.observation[key][0, column, 0] for key in ("observation", "desired_goal"))
        end, steps = at // 100 * 100 + Line.length, int(batch.extras["steps"][0, column])
        assert goal == -7 or at < goal <= end, "a goal is reached later in the same episode"
        assert batch.successor.observation["desired_goal"][0, column, 0] == goal
        assert batch.successor.observation["observation"][0, column, 0] == at + steps
        assert steps <= min(n_step, end - at, goal - at if goal > 0 else n_step)
        total = sum(0.5**k * ((at + k + 1 == goal) - 1.25) for k in range(steps))
        ends = at + steps == goal or (at + steps == end and end % 200 > 100)
        assert batch.extras["reward_sum"][0, column, 0] == pytest.approx(total)
        assert batch.extras["discount"][0, column, 0] == pytest.approx(0 if ends else 0.5**steps)
        distances += [(goal - at, end - goal, steps)] * int(goal > 0)
    return np.array(distances)


@pytest.mark.parametrize(
    "arguments",
    [{"n_step": 1}, {"n_step": 3, "prioritized": True, "replay_capacity": 50}, {"n_step": 2, "hindsight": "final"}],
    ids=str,
)
def test_rewards_endings_and_n_step_sums_follow_the_new_goal(arguments):
    ahead, left, steps = check_against_a_loop(sampled(filled(**arguments)), arguments["n_step"]).T
    assert 0.65 < len(ahead) / 512 < 0.87 and set(ahead) == {1, 2, 3, 4, 5} and steps.max() == arguments["n_step"]
    assert left.any() == ("hindsight" not in arguments)


def test_a_saved_replay_gets_its_goals_again(tmp_path):
    filled(n_step=2).save(tmp_path / "agent.keras", replay=True)
    loaded = rl.load(tmp_path / "agent.keras")
    loaded.fit(lambda: gym.vector.SyncVectorEnv([Line] * 2), 1, verbose=0)
    assert len(check_against_a_loop(sampled(loaded), 2)) > 300


def test_sequences_keep_one_goal_to_their_episodes_end():
    batch = sampled(filled(memory="gru", memory_units=2, sequence_steps=4, burn_in=0))
    at, goal = (batch.inputs.observation[key][..., 0] for key in ("observation", "desired_goal"))
    same_episode = at // 100 == at[0] // 100
    assert (goal == np.where(same_episode, goal[0], -7)).all() and (goal > 0).any()


def test_equal_goals_are_normalised_alike():
    agent = filled()
    row = dict.fromkeys(Line.observation_space, np.float32([[300]]))
    features = agent.policy.trunk.preprocessor.convert(row)
    assert features["achieved_goal"].numpy() == pytest.approx(features["desired_goal"].numpy())
    assert agent.history.history["success_rate"] == [0] and agent.evaluate(Line, 2).success_rate == 0


@pytest.mark.parametrize("name", ["SAC", "TD3", "QRDQN"])
def test_other_replay_agents_take_it(name):
    kind = type("Steered", (Line,), {"action_space": catalog.simple_actions(name)})
    assert int(filled(name, kind, 24, warmup_steps=16, batch_size=8).optimizer.iterations)


def test_an_env_without_goals_is_refused_and_one_with_them_gets_a_hint():
    with pytest.raises(ValueError, match=r"lacks observation\['achieved_goal'\] and .* compute_reward"):
        rl.DQN(hindsight="future").fit(probes.Constant)
    with pytest.raises(ValueError, match="lacks a method compute_reward"):
        rl.SAC(hindsight="final").fit(lambda: probes.AnySpaces(Line.observation_space, Box(-1, 1, (1,))))
    with pytest.warns(UserWarning, match='use DQN or SAC with hindsight="future"'):
        catalog.fitted("PPO", Line, 16)


class Walk(gym.Env):
    """Steps left or right among 5 places for 6 steps, and pays -1 away from the goal."""

    place = Box(0, 4, (1,))
    observation_space, action_space = Dict(achieved_goal=place, desired_goal=place), Discrete(2)
    ends_at_goal = False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.at, self.goal), self.steps = np.float32(self.np_random.integers(5, size=(2, 1))), 0
        return self._show(), {}

    def step(self, action):
        self.at, self.steps = np.clip(self.at + 2 * int(action) - 1, 0, 4), self.steps + 1
        won = bool(self.at == self.goal)
        return self._show(), self.pay(won, action), won and self.ends_at_goal, self.steps == 6, {"is_success": won}

    def pay(self, won, action):
        return won - 1.0

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(axis=-1) - 1.0

    def _show(self):
        return {"achieved_goal": self.at.copy(), "desired_goal": self.goal.copy()}


def walk(**members):
    return type("Changed", (Walk,), members)


def walked(env):
    """For each replayed step: whether it reached its goal, real or not; its reward; and whether it ended."""
    batch = sampled(filled(env=env, steps=600, num_envs=100, rollout_steps=6, replay_capacity=2000))
    after, extras = batch.successor.observation, batch.extras
    reached = (after["achieved_goal"] == after["desired_goal"]).ravel()
    return reached, extras["reward_sum"].ravel(), extras["discount"].ravel() == 0


def test_a_compute_reward_that_is_wrong_in_a_few_rows_of_a_batch_does_no_harm():
    def compute_reward(self, achieved_goal, desired_goal, info):
        rewards = Walk.compute_reward(self, achieved_goal, desired_goal, info)
        if achieved_goal.ndim > 1:
            rewards[2:-1:11] = 5
        return rewards

    reached, rewards, _ = walked(walk(compute_reward=compute_reward))
    np.testing.assert_array_equal(rewards, reached - 1.0)


def test_an_ending_at_the_real_goal_is_no_ending_for_another():
    reached, _, ended = walked(walk(ends_at_goal=True))
    assert ended.any() and reached[ended].all()


class Restless(Walk):
    """Draws a new goal when it is told that one was reached, and its step would notice."""

    def reset(self, **options):
        observation, info = super().reset(**options)
        self.announced = self.goal.tolist()
        return observation, info

    def step(self, action):
        assert self.goal.tolist() == self.announced
        return super().step(action)

    def compute_terminated(self, achieved_goal, desired_goal, info):
        if (achieved_goal == desired_goal).all():
            self.goal += 7
            self.goal = self.goal + 7
        return False


@pytest.mark.parametrize("kind", [gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv])
def test_relabelling_does_not_move_the_live_envs_goal(kind):
    envs = kind([lambda: gym.wrappers.RecordEpisodeStatistics(Restless())] * 2, autoreset_mode="SameStep")
    agent = catalog.fitted("DQN", envs, 600, None, hindsight="future", warmup_steps=10**6, run_eagerly=False)
    envs.close()
    assert agent.env_steps >= 600 and internals.last_relabelled_step(agent) > 400


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (walk(compute_reward=lambda self, a, b, info: info.get("is_success", 0)), "ignores its achieved_goal and its"),
        (walk(compute_reward=lambda self, a, b, info: info.get("is_success")), "compute_reward must give one finite"),
        (walk(compute_reward=lambda self, a, b, info: (a == self.goal) - 1.0), "ignores its desired_goal"),
        (walk(compute_reward=lambda self, a, b, info: (self.at == b) - 1.0), "ignores its achieved_goal"),
        (walk(compute_terminated=lambda *_: True), "compute_terminated is True for most"),
        (walk(pay=lambda self, won, action: 11 * won - 1 - action / 4), "beside its compute_reward near the goal"),
        (walk(pay=lambda self, won, action: (won - 1) / 100), "at the same scale"),
        (lambda: gym.wrappers.TransformReward(Walk(), lambda reward: 10 * reward), "TransformReward may be why"),
    ],
)
def test_methods_that_do_not_describe_the_envs_steps_are_refused(env, message):
    with pytest.raises(ValueError, match=message):
        walked(env)


def test_a_cost_of_acting_is_kept_for_every_goal():
    reached, rewards, _ = walked(walk(pay=lambda self, won, action: won - 1 - action / 4))
    assert set(rewards[reached]) == {0, -0.25} and set(rewards[~reached]) == {-1, -1.25}


@pytest.mark.exhaustive
def test_compiled_it_learns_to_flip_bits_and_repeats_itself():
    flipping = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/learning/goal_envs.py"))["BitFlipping"]
    agents = [rl.DQN(seed=0, hindsight="future", hidden_units=(64,)) for _ in range(2)]
    for agent in agents:
        agent.fit(lambda: flipping(8), 15_000, verbose=0)
    assert agents[0].evaluate(lambda: flipping(8), 50, seed=0).success_rate > 0.9
    tf.nest.map_structure(np.testing.assert_array_equal, *(agent.get_weights() for agent in agents))
