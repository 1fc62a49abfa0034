"""Faults that RL libraries commonly have, each checked on every agent."""

import gc
import weakref

import gymnasium as gym
import internals
import numpy as np
import pytest
import tensorflow as tf
from catalog import AGENTS, FAMILY_HEADS, SMALL, accepts, fitted, simple_actions, small, swept, takes
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from probes import AnySpaces, Constant, Counter, Masked, time_limited

import tfagents_lite as rl

every_agent = pytest.mark.parametrize("name", [swept(name, always=("PPO", "DQN")) for name in AGENTS])
HUGE = np.finfo(np.float32).max
ODD_BOX = Box(np.float32([-np.inf, 0, -HUGE, 100, 7]), np.float32([np.inf, np.inf, HUGE, 200, 7]))
MIXED = Dict(pair=Tuple([Discrete(2), ODD_BOX]), bits=MultiBinary(2), dials=MultiDiscrete([2, 3]))
EVERY_LEAF = Dict(
    [
        ("z", Discrete(19, start=2)),
        ("picture", Box(0, 255, (7, 7, 3), np.uint8)),
        ("inner", Dict(scalar=Box(-1, 1, (), np.float64), cards=Tuple([Discrete(3), MultiBinary(2)]))),
    ]
)


@pytest.fixture(autouse=True)
def mode(request, monkeypatch):
    """Compiling takes seconds for each agent, so CI runs most of these eagerly."""
    monkeypatch.setitem(SMALL, "run_eagerly", not request.config.getoption("--compiled"))


def same(first, second):
    tf.nest.map_structure(np.testing.assert_array_equal, first, second)


@pytest.mark.parametrize("name", AGENTS)
def test_nested_observations_and_odd_actions(name):
    actions = next(x for x in (MIXED, Discrete(3, start=-1), Box(100, 200, (2,), np.float64)) if accepts(name, x))
    agent = fitted(name, lambda: AnySpaces(EVERY_LEAF, actions))
    observation = EVERY_LEAF.sample()
    for deterministic in (True, False):
        assert actions.contains(agent.actor(deterministic=deterministic)(observation))
    assert agent.estimates(observation)["value"].shape == ()


@every_agent
def test_odd_boxes_work_or_are_refused_for_an_agent_that_can(name):
    for actions in (ODD_BOX, Box(-2, 3, (2,), np.int32), MIXED):
        try:
            agent = fitted(name, lambda actions=actions: AnySpaces(Discrete(2), actions), steps=32)
        except ValueError as error:
            assert "PPO" in str(error) and not accepts(name, actions)
        else:
            assert actions.contains(agent.actor()(1))


@every_agent
def test_logs_budget_and_evaluation(name):
    made = []

    def make_env():
        made.append(time_limited(action_space=simple_actions(name), reward=7.0))
        return made[-1]

    agent = small(name, make_env, clip_rewards=takes(name, "clip_rewards"))
    made.clear()
    logs = agent.fit(make_env, 100, num_envs=3, epochs=2, verbose=0).history
    assert logs["env_steps"][-1] == sum(env.unwrapped.steps for env in made) == agent.env_steps
    assert 100 <= agent.env_steps < 100 + 3 * 20
    assert logs["episode_return"][-1] == 35 and logs["episode_length"][-1] == 5
    assert np.isfinite(logs["loss"]).all() and min(logs["steps_per_second"]) > 0
    weights, steps = agent.get_weights(), agent.env_steps
    assert agent.evaluate(make_env, 3, deterministic=False).mean == 35 and agent.env_steps == steps
    same(weights, agent.get_weights())
    with pytest.warns(UserWarning, match="cut at max_steps=7"):
        assert agent.evaluate(Constant(simple_actions(name)), 1, max_steps=7).lengths.tolist() == [7]


@every_agent
def test_images_of_every_layout(name):
    layouts = {
        "bits": Box(0, 1, (10, 10, 4), np.bool_),
        "grey": Box(0, 255, (36, 36), np.uint8),
        "first": Box(0, 255, (4, 36, 36), np.uint8),
        "last": Box(0, 1, (36, 36, 4)),
    }
    space = Dict(layouts)
    agent = fitted(name, lambda: AnySpaces(space, simple_actions(name)), steps=32)
    assert np.isfinite(agent.history.history["loss"]).all() and int(agent.optimizer.iterations)
    assert simple_actions(name).contains(agent.actor()(space.sample()))


@every_agent
def test_every_autoreset_mode_teaches_the_same(name):
    def make_env(length=3):
        return Counter(length, simple_actions(name))

    def weights_after(mode):
        envs = SyncVectorEnv([make_env, lambda: make_env(5)], autoreset_mode=mode)
        agent = small(name, make_env)
        logs = agent.fit(envs, 32, epochs=1, verbose=0).history
        return agent.get_weights(), logs["env_steps"], logs["episode_return"]

    first, *others = map(weights_after, AutoresetMode)
    for other in others:
        same(first, other)


@every_agent
def test_an_envs_faults_are_its_own_exception_or_one_sentence(name):
    def make_env(step=None):
        env = Constant(simple_actions(name))
        env.step = step or env.step
        return env

    agent = small(name, make_env)
    for step, kind, message in [
        (lambda _: {}["gripper"], KeyError, "^'gripper'$"),
        (lambda _: (np.zeros(1), 0.0, False, {}), ValueError, "^The env's step returned 4 values"),
        (lambda _: (np.zeros(3), 0.0, False, False, {}), ValueError, r"^At step 1 .* has shape \(3,\)"),
        (lambda _: (np.zeros(1), np.inf, False, False, {}), ValueError, "^The reward of env 0 at step 1"),
    ]:
        with pytest.raises(kind, match=message):
            agent.fit(make_env(step), 32, verbose=0)
    assert agent.env_steps == 0 and int(agent.optimizer.iterations) == 0


# Always one of each family, for an env on the host, and those whose exact value test_agents_learn.py leaves out.
@pytest.mark.parametrize("name", [swept(x, always=(*FAMILY_HEADS, "TD3", "TQC", "SyncDQN")) for x in AGENTS])
def test_a_time_limit_is_not_an_ending(name):
    if takes(name, "demonstrations"):
        pytest.skip("It ignores the env's reward.")
    if not takes(name, "gamma"):
        pytest.skip("It ignores the future.")
    quick = {"append_time": False, "target_update_every": 8, "update_epochs": 4, "n_step": 3}
    quick |= {"train_every": 32, "gradient_steps": 8}
    quick = {key: value for key, value in quick.items() if takes(name, key)}

    def make_env():
        return time_limited(action_space=simple_actions(name))

    agent = small(name, make_env, gamma=0.9, learning_rate=0.01, run_eagerly=False, **quick)
    agent.fit(make_env, 6000, num_envs=2, epochs=1, verbose=0)
    assert agent.estimates([0.0])["value"] == pytest.approx(10, abs=0.7)  # An ending would give 2.6.


class Poisoned(gym.ObservationWrapper):
    def __init__(self, env, at_step):
        super().__init__(env)
        self.observation_space, self.left = Dict(good=env.observation_space, bad=Box(-1, 1, (2,))), at_step

    def observation(self, observation):
        self.left -= bool(observation[1])
        return {"good": observation, "bad": np.float32([0, np.nan if self.left == 0 else 0])}


@every_agent
def test_a_nan_is_named_and_the_agent_survives(name, tmp_path):
    def make_env(at_step=-1):
        return Poisoned(Counter(action_space=simple_actions(name)), at_step)

    agent, steps = small(name, make_env), iter([-1, -1, 17])
    with pytest.raises(ValueError, match=r"observation\['bad'\] of env 2 at step 17 is not finite"):
        agent.fit(lambda: make_env(next(steps)), 200, num_envs=3, verbose=0)
    agent.save(tmp_path / "agent.keras")
    agent.fit(make_env, 16, num_envs=1, verbose=0)
    assert all(np.isfinite(weight).all() for weight in agent.get_weights())


@every_agent
def test_masks_hold_in_training_and_acting(name):
    if not accepts(name, Discrete(2)):
        pytest.skip("It takes no discrete actions.")
    agent = fitted(name, lambda: Masked(actions=1400, legal=1), action_mask=True)
    observation, mask = np.zeros(2), np.arange(1400) == 77
    assert agent.actor()(observation, action_mask=mask) == 77
    assert agent.actor(deterministic=False)(observation, action_mask=mask.astype(np.int8)) == 77
    assert np.isfinite(agent.history.history["loss"]).all()
    for bad, message in [(None, "needs action_mask"), (mask & False, "allows no action"), ([1], "1400 entries")]:
        with pytest.raises(ValueError, match=message):
            agent.actor()(observation, action_mask=bad)


@every_agent
def test_seed_save_load_and_resume(name, tmp_path):
    def make_env():
        return AnySpaces(Box(1000, 1001, (2,)), simple_actions(name))

    arguments = {"seed": np.int64(3), "learning_rate": rl.schedules.Linear(0.01, 0, 1000)}
    arguments |= {"gamma": np.float32(0.5)} if takes(name, "gamma") else {}
    agent = fitted(name, make_env, **arguments)
    same(agent.get_weights(), fitted(name, make_env, **arguments).get_weights())
    agent.save(tmp_path / "agent.keras", replay=True)
    loaded = rl.load(tmp_path / "agent.keras")
    assert type(loaded) is type(agent) and loaded.env_steps == agent.env_steps
    same(agent.estimates([1000.5, 1000.1]), loaded.estimates([1000.5, 1000.1]))
    same([x.numpy() for x in agent.optimizer.variables], [x.numpy() for x in loaded.optimizer.variables])
    steps, updates = loaded.env_steps, int(loaded.optimizer.iterations.numpy())
    loaded.fit(make_env, 64, num_envs=2, epochs=1, verbose=0)
    assert loaded.env_steps >= steps + 64 and loaded.optimizer.iterations.numpy() > updates > 0
    assert loaded.optimizer.learning_rate.numpy() == pytest.approx(0.01 * (1 - loaded.env_steps / 1000), rel=0.02)


@every_agent
def test_a_dropped_agent_is_freed_and_a_lambda_schedule_is_refused_at_once(name):
    def make_env():
        return Constant(simple_actions(name))

    with pytest.raises(TypeError, match="could not be saved"):
        small(name, make_env, learning_rate=lambda step: 0.1)
    agent = fitted(name, make_env, steps=32)
    agent.actor()([0.0])
    parts = [weakref.ref(x) for x in (agent, internals.learner_of(agent), agent.policy)]
    del agent
    gc.collect()
    assert [part() for part in parts] == [None] * 3
