"""What an env gives is read alike by every verb, and in every arrangement of envs."""

import array
import collections
import functools
import inspect
import time
import warnings
from contextlib import closing
from fractions import Fraction

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from probes import Counter, Masked
from scripted import ARRANGEMENTS, Scripted, first_step, quick_agent, quick_fit, stepping

import tfagents_lite as rl
from tfagents_lite.envs import graph_env
from tfagents_lite.envs.opening import open_stepper
from tfagents_lite.reading import numbers
from tfagents_lite.reading.leaves import RoundingWatch

BYTES = Box(0, 255, (2,), np.uint8)
INTEGERS = [np.uint8, np.int8, np.int16, np.uint32, np.int32, np.int64]
DTYPES = [*INTEGERS, np.float16, np.float32, np.float64]
CONTAINERS = [
    lambda x: x,
    lambda x: x.tolist(),
    lambda x: tuple(x),
    lambda x: collections.deque(x),
    lambda x: x.astype(object),
    lambda x: x.astype(x.dtype.newbyteorder()),
    lambda x: np.repeat(x, 2)[::2],
    lambda x: [x[:1], x[1]],
    lambda x: array.array("d", x),
    lambda x: [Fraction(item) for item in x.tolist()],
    tf.constant,
]
ONE_NUMBER = [
    int,
    float,
    np.float16,
    np.int8,
    np.array,
    Fraction,
    tf.constant,
    lambda x: [x],
    lambda x: np.array([[x]]),
]
IN_PROCESS = st.sampled_from([name for name in ARRANGEMENTS if "async" not in name])


@functools.cache
def agent_for(dtype):
    return quick_fit(Scripted(Box(0, 100, (2,), dtype)))


@settings(max_examples=60)
@given(
    st.lists(st.integers(0, 100), min_size=2, max_size=2),
    st.sampled_from(DTYPES),
    st.sampled_from([np.uint8, np.int64, np.float32]),
    st.sampled_from(CONTAINERS),
    IN_PROCESS,
)
def test_numbers_in_any_dtype_and_container_are_read_alike(values, given_as, dtype, container, arrangement):
    space, observation = Box(0, 100, (2,), dtype), container(np.array(values, given_as))
    read = first_step(arrangement, lambda: Scripted(space), lambda: Scripted(space, observation)).next.observation
    assert read.dtype == dtype and read[1].tolist() == values
    agent = agent_for(dtype)
    assert agent.estimates(observation)["value"] == agent.estimates(read[1])["value"]
    assert agent.actor()(observation) == agent.predict(observation) == agent.predict(read[1])


@given(st.sampled_from(ONE_NUMBER), st.sampled_from(ONE_NUMBER), st.sampled_from(ONE_NUMBER), IN_PROCESS)
def test_a_reward_a_flag_and_a_scalar_may_each_come_in_any_container(reward, flag, scalar, arrangement):
    def odd():
        return Scripted(Discrete(5), reshape=lambda *_: (scalar(3), reward(2), flag(0), flag(1), {}))

    outcome = first_step(arrangement, lambda: Scripted(Discrete(5), 4, reward=0), odd)
    assert outcome.reward.tolist() == [0, 2] and outcome.final.observation.tolist() == [4, 3]
    assert outcome.truncated.tolist() == [False, True] and not outcome.terminated.any()


def test_an_actor_takes_the_rewards_and_scalars_that_fit_takes():
    env = Scripted(Box(0, 9, (1,)), observation=3, reward=np.array([1.0]))
    agent = quick_fit(env, memory="lstm", memory_units=2, previous_action_reward=True)
    assert agent.evaluate(env, 1).mean == 3
    actor = agent.actor()
    assert all(actor(container(3), container(1)) in (0, 1) for container in ONE_NUMBER)
    for reward, message in [([1, 2], "reward must be one number"), (np.nan, "reward is not finite")]:
        with pytest.raises(ValueError, match=message):
            actor(3, reward)


@given(st.data(), st.sampled_from([np.float64, np.int64]), IN_PROCESS)
def test_wide_leaves_keep_every_bit(data, dtype, arrangement):
    values = data.draw(arrays.arrays(dtype, 2, elements={"allow_nan": False, "allow_infinity": False}))
    space = Dict(wide=Box(0, 1, (2,), dtype), narrow=Box(0, 1, (1,)))
    observation = {"wide": values.tolist(), "narrow": 0.5}
    read = first_step(arrangement, lambda: Scripted(space, observation)).next.observation["wide"]
    assert read.dtype == dtype and read[0].tolist() == values.tolist()


@settings(max_examples=100)
@given(
    st.data(),
    st.sampled_from([np.int8, np.uint32, np.int64, np.uint64, np.float32, np.float64]),
    st.sampled_from([*INTEGERS, np.uint64, bool]),
)
def test_a_cast_loses_nothing_unnoticed_on_the_host_or_in_a_graph(data, given_as, dtype):
    elements = {"allow_subnormal": False} if np.dtype(given_as).kind == "f" else None  # TensorFlow takes those for 0.
    values = data.draw(arrays.arrays(given_as, (3, 1), elements=elements))
    result, lost = numbers.cast(values, np.dtype(dtype))
    in_graph, lost_in_graph = graph_env.cast(tf.constant(values), np.dtype(dtype))
    lost = np.zeros(3, bool) if lost is None else lost[:, 0]
    assert lost.tolist() == ([False] * 3 if lost_in_graph is None else lost_in_graph.numpy().tolist())
    assert (in_graph.numpy() == result)[~lost].all()
    for value, kept, is_lost in zip(values.ravel().tolist(), result.ravel().tolist(), lost, strict=True):
        assert value != kept if is_lost else abs(Fraction(value) - kept) <= numbers.MOST_SLACK


def test_a_float_that_is_whole_but_for_rounding_is_whole():
    outcome = first_step("factory", lambda: Scripted(BYTES, [0.29 * 100, 0.1 * 3 - 0.3]))
    assert outcome.next.observation.tolist() == [[29, 0]]


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
@pytest.mark.filterwarnings("ignore:.*ERROR")
def test_a_value_that_its_space_cannot_hold_is_refused_by_env_and_key(arrangement):
    space = Dict(cue=BYTES)
    whole, fraction = ({"cue": np.array([0, value])} for value in (1.0, 0.9))
    with pytest.raises(ValueError, match=r"observation\['cue'\] of env 1 at step 1 holds 0.9, which Box.* cannot hold"):
        first_step(arrangement, lambda: Scripted(space, whole), lambda: Scripted(space, fraction))


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (BYTES, np.array([0.9, 0]), "holds 0.9"),
        (BYTES, np.array([256, 0]), "holds 256"),
        (BYTES, [-1, 0], "holds -1"),
        (BYTES, [np.nan, 0], "not finite"),
        (Box(0, 255, (8, 8, 3), np.uint8), np.full((8, 8, 3), 0.5), "holds 0.5"),
        (Box(0, 255, (8, 8, 3), np.uint8), np.full((8, 8, 3), 200.5), "holds 200.5.*round it"),
        (Box(0, 1, (2,), bool), [0, 255], "holds 255"),
        (MultiBinary(2), [2, 1], "outside"),
        (Box(0, 1, (2,)), [1e39, 0], r"holds 1e\+39"),
        (Box(0, 1, (2,)), [1j, 0], "not numbers"),
        (Box(0, 1, (2,)), [None, 0], "not numbers"),
        (Discrete(3), 1.5, "holds 1.5"),
        (MultiDiscrete([2, 2]), [0, 2], "outside"),
        (MultiBinary(2), [0.5, 1], "holds 0.5"),
    ],
)
def test_every_verb_refuses_the_same_values(space, value, message):
    env, agent = Scripted(space, value), quick_fit(Scripted(space))
    fit = functools.partial(agent.fit, verbose=0)
    for verb, argument in [(fit, env), (agent.evaluate, env), (agent.predict, value), (agent.actor(), value)]:
        with pytest.raises(ValueError, match=message):
            verb(argument)
    assert agent.env_steps == 4


def test_a_terminal_observation_may_leave_its_dtype_unless_it_is_a_goal():
    def falls_off(key):
        return Scripted(Dict({key: BYTES}), reshape=lambda *_: ({key: [-1, 0]}, 0, True, False, {}))

    assert first_step("factory", lambda: falls_off("place")).terminated.all()
    with pytest.raises(ValueError, match="holds -1"):
        first_step("factory", lambda: falls_off("achieved_goal"))


def show(arrangement, values, dtype=np.float32):
    """Steps an env that shows each of `values` in turn, as a float64."""
    shown = iter(values[1:])

    def make():
        return Scripted(Box(0, 2e9, (1,), dtype), first=values[:1], reshape=lambda *_: ([next(shown)], 0, 0, 0, {}))

    with stepping(arrangement, make) as envs:
        envs.reset(0)
        for _ in values[1:]:
            envs.step(np.zeros(1, np.int64))


@pytest.mark.parametrize("arrangement", ["factory", "sync"])
def test_a_feature_that_the_spaces_dtype_rounds_away_is_refused(arrangement):
    noise = np.random.default_rng(0).random(300)
    for lost in (1.7e9 + 30 * noise.round(), 1.7e9 + np.arange(300), 5e6 + noise):
        with pytest.raises(ValueError, match=r"has varied by .* lost in float32.*dtype=np.float64"):
            show(arrangement, lost)
        show(arrangement, lost, np.float64)
    for kept in (1.7e9 + 3e7 * noise, 1e6 + noise.round(), np.full(300, 1.7e9 + 1), 0.3 + 1e-16 * noise):
        show(arrangement, kept)


def test_rounding_is_also_found_in_a_feature_that_starts_to_vary_late():
    watch = RoundingWatch(np.dtype(np.float32))
    batches = (np.full((32, 1), 1.7e9 + 30 * (step > 100)) for step in range(3000))
    assert any(watch.problem_after(batch) for batch in batches if watch.is_due())


def test_a_trained_agent_answers_for_values_that_happen_to_be_close():
    assert len(agent_for(np.float32).predict(1.7e9 + np.arange(600).reshape(300, 2))) == 300


@pytest.mark.parametrize("arrangement", ["factory", "sync", "async"])
@pytest.mark.parametrize(
    ("reshape", "message"),
    [
        (lambda *result: (*result[:3], {"lives": 3}, False), "info and truncated swapped"),
        (lambda *result: (*result[:3], {}, False), "info and truncated swapped"),
        (lambda *result: (result[0], False, 1, False, {}), "reward of env 0 at step 1 is a bool, and terminated a"),
        (lambda *result: (*result[:2], 2, False, {}), "terminated flag of env 0 at step 1 must be True or False"),
        (lambda *result: (*result[:2], False, None, {}), "truncated flag of env 0 at step 1 must be True or False"),
        (lambda *result: (*result[:4], None), "info of env 0 at step 1 must be a dict"),
        (lambda *result: (np.zeros((1, 2, 1)), *result[1:]), "has shape"),
        (lambda *result: None, "step returned None"),
        (lambda *result: (result[0], False, 0.5, False, {}), "terminated flag of env 0 at step 1 must be True or"),
        (lambda *result: (result[0], None, *result[2:]), "reward of env 0 at step 1 must be one number"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*ERROR")
def test_a_broken_protocol_is_named(arrangement, reshape, message):
    with pytest.raises(ValueError, match=message):
        first_step(arrangement, lambda: Scripted(reshape=reshape))


def test_a_broken_protocol_is_named_under_gymnasiums_wrappers_but_an_envs_own_error_is_not():
    with pytest.raises(ValueError, match=r"^The env's step must return \(observation, reward.*NoneType object\.$"):
        first_step("sync", lambda: gym.wrappers.TimeLimit(Scripted(reshape=lambda *_: None), 5))

    def unpacks(*result):
        _, _ = result

    with pytest.raises(ValueError, match=r"^too many values to unpack"):
        first_step("sync", lambda: Scripted(reshape=unpacks))


class Reusing(Counter):
    """All envs of a process return the one array."""

    shared = np.zeros(2, np.float32)

    def reset(self, **options):
        self.shared[:], info = super().reset(**options)
        return self.shared, info

    def step(self, action):
        self.shared[:], *rest = super().step(action)
        return self.shared, *rest


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_an_env_that_reuses_its_array_gives_the_same_transitions(arrangement):
    with stepping(arrangement, lambda: Reusing(2), lambda: Reusing(3)) as envs:
        first = envs.reset(0)
        outcomes = [envs.step(np.zeros(2, np.int64)) for _ in range(9)]
    before = [first, *(x.next for x in outcomes)]
    for index, length in enumerate((2, 3)):
        pairs = [(view, x.final) for view, x in zip(before, outcomes, strict=False) if x.real[index]]
        seen = [[view.observation[index].tolist() for view in pair] for pair in pairs[:6]]
        assert seen == [[[t // length, t % length], [t // length, t % length + 1]] for t in range(6)]


def test_a_pending_autoreset_does_not_become_a_transition():
    with stepping("async-unshared", lambda: Counter(1)) as envs:
        for _ in range(3):
            envs.reset(0)
            outcome = envs.step(np.zeros(1, np.int64))
            assert outcome.real.all() and outcome.reward.tolist() == [1]


@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_a_vector_env_is_left_as_it_was_found(kind):
    env = kind([lambda: Masked("method")] * 2)
    env.reset(seed=0)
    attributes = [set(x) for x in env.call("__dir__")], set(vars(env))
    quick_agent(action_mask=True).fit(env, 8, validation_env=env, validation_episodes=2, verbose=0)
    assert ([set(x) for x in env.call("__dir__")], set(vars(env))) == attributes
    assert env.reset()[1] == {} and env.copy
    env.close()


def test_an_async_envs_subclass_and_wrappers_still_run_and_its_members_are_still_checked():
    class Doubling(AsyncVectorEnv):
        def step(self, actions):
            observations, rewards, *rest = super().step(actions)
            return observations, 2 * rewards, *rest

    env = gym.wrappers.vector.RecordEpisodeStatistics(Doubling([lambda: Scripted(BYTES, [1.0, 2.0])] * 2))
    with closing(env):
        assert rl.evaluate("random", env, 4).mean == 6 and list(env.return_queue) == [6] * 4
        assert env.reset(seed=0)[0].shape == (2, 2) and env.step([0, 0])[0].tolist() == [[1, 2]] * 2
    env = gym.vector.VectorWrapper(Doubling([lambda: Scripted(BYTES, [0.9, 2.0])]))
    with closing(env), warnings.catch_warnings(action="ignore"), pytest.raises(ValueError, match=r"holds 0\.9"):
        rl.evaluate("random", env, 1)


@pytest.mark.skipif("max_concurrency" not in inspect.signature(AsyncVectorEnv).parameters, reason="Gymnasium 1.3")
def test_an_async_envs_limit_on_concurrency_is_kept():
    def timed(*result):
        started = time.monotonic()
        time.sleep(0.02)
        return [started, time.monotonic()], *result[1:]

    env = AsyncVectorEnv([lambda: Scripted(Box(0, 1, (2,), np.float64), reshape=timed)] * 3, max_concurrency=1)
    with closing(env), closing(open_stepper(env, None, None, masked=False)) as envs:
        envs.reset(0)
        assert (np.diff(envs.step(np.zeros(3, np.int64)).next.observation.ravel()) > 0).all()


def test_an_async_env_with_a_worker_of_its_own_is_refused():
    env = AsyncVectorEnv([Scripted], worker=gym.vector.async_vector_env._async_worker)
    with closing(env), pytest.raises(ValueError, match="a worker function of its own"):
        rl.evaluate("random", env, 1)


def test_a_mask_of_logits_actions_or_weights_is_refused():
    agent = quick_fit(Masked(actions=3), action_mask=True)
    for mask in ([0, -np.inf, 0], [0, 1, 2], [0.2, 0.8, 0], [1, np.nan, 0]):
        with pytest.raises(ValueError, match="1 for a legal action"):
            agent.predict([0, 0], action_mask=mask)


class GraphCue(rl.envs.GraphEnv):
    """Shows 1, but `value` at the second step."""

    action_space, max_episode_steps = Discrete(2), 3

    def __init__(self, space, value):
        self.observation_space, self.value = space, value

    def reset(self, count, seed):
        return tf.zeros([count])

    def step(self, state, action, seed):
        return state + 1, tf.ones_like(state), state < 0

    def observe(self, state):
        return tf.where(state == 2, self.value, 1.0)


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [(Box(0, 9, (), np.uint8), 0.9, "cannot hold"), (Discrete(2), 2.0, "outside")],
)
def test_an_in_graph_env_is_held_to_its_space(space, value, message):
    agent = quick_agent(run_eagerly=message == "outside")
    with pytest.raises(ValueError, match=f"observation of env 0 at step 2 .*{message}"):
        agent.fit(GraphCue(space, value), 8, num_envs=2, verbose=0)
    with pytest.raises(ValueError, match=f"observation of env 0 at step 2 .*{message}"):
        agent.evaluate(GraphCue(space, value))
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert agent.evaluate(GraphCue(space, 0.0), 1).mean == 3


class GraphKeyed(GraphCue):
    """Its one leaf is `[1, 1]`, but `[2, 2]` at the second step."""

    def __init__(self, key, space):
        super().__init__(Dict({key: space}), 2.0)

    def observe(self, state):
        return dict.fromkeys(self.observation_space, tf.stack([super().observe(state)] * 2, axis=1))


@pytest.mark.parametrize(("key", "space"), [("bits", MultiBinary(2)), ("action_mask", Box(0, 9, (2,)))])
def test_bits_and_masks_hold_only_0_and_1_in_a_graph_and_in_an_export(key, space, tmp_path):
    agent = quick_agent(run_eagerly=True, action_mask=key == "action_mask")
    with pytest.raises(ValueError, match=f"{key}.* of env 0 at step . (is outside|holds other numbers)"):
        agent.fit(GraphKeyed(key, space), 8, num_envs=2, verbose=0)
    serve = tf.saved_model.load(agent.export(tmp_path)).signatures["serving_default"]
    with pytest.raises(tf.errors.InvalidArgumentError, match="only 0 and 1"):
        serve(tf.constant([[1, 2]], space.dtype))
