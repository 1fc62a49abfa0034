"""The replay against plain Python lists."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Dict, Discrete
from handmade import learner_of
from hypothesis import given, settings
from hypothesis import strategies as st

import tfagents_lite as rl
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.trajectory import PolicyInput, Trajectory
from tfagents_lite.learning.settings import LiveSettings
from tfagents_lite.models.policy import Policy
from tfagents_lite.models.torso import Torso
from tfagents_lite.replay.buffer import Draw, ReplayBuffer
from tfagents_lite.replay.experience import ReplayedTransitions
from tfagents_lite.replay.priorities import Priorities
from tfagents_lite.replay.ring import Ring, step_specs

SEED = tf.constant([1, 2])
COUNTER = Box(0, 1e6, ())
fits = st.lists(st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 3)), min_size=1, max_size=3)
"""The (envs, rollout steps, rollouts) of each fit."""


class Ignoring(keras.Layer):
    def call(self, observation):
        return tf.zeros([len(tf.nest.flatten(observation)[0]), 1])


def specs_for(space):
    return step_specs(
        Policy(Torso(EnvSpaces(space, Discrete(2)), rl.Settings(encoder=Ignoring(), normalize_observations=False)))
    )


def make_replay(space, capacity, **options):
    return ReplayBuffer(specs_for(space), space, capacity, **options)


def trajectory(before, after, reward, terminated, truncated):
    reward = tf.constant(reward, tf.float32)
    zeros = tf.zeros_like(reward, tf.int32)
    before, after = (PolicyInput(tf.nest.map_structure(tf.constant, x), (), (), reward, zeros) for x in (before, after))
    return Trajectory(before, zeros, reward, tf.constant(terminated), tf.constant(truncated), after)


def held(replay):
    return tf.range(replay.ring.oldest, replay.ring.written)


def fill_with_numbers(replay, plan, seed):
    """Step n shows n and leads to n + 0.5. Returns a dict for each step, with the number of the one after it."""
    random, steps = np.random.default_rng(seed), []
    for envs, length, rollouts in plan:
        replay.open(envs, length)
        first = len(steps)
        for _ in range(rollouts):
            numbers = np.arange(len(steps), len(steps) + length * envs, dtype=np.float32).reshape(length, envs)
            reward, (terminated, truncated) = random.normal(size=numbers.shape), random.random((2, length, envs)) < 0.15
            replay.add(trajectory(numbers, numbers + 0.5, reward, terminated, truncated))
            for row in zip(reward.flat, terminated.flat, truncated.flat, strict=True):
                steps.append({"reward": row[0], "terminated": row[1], "ended": row[1] or row[2], "next": None})
        for number in range(first, len(steps) - envs):
            steps[number]["next"] = number + envs
    return steps


@functools.cache
def learner():
    return learner_of(rl.DQN(gamma=0.9, hidden_units=(), normalize_rewards=False), COUNTER)


def replayed(**arguments):
    settings = LiveSettings(rl.ReplaySettings(**arguments), learner().context)
    return ReplayedTransitions(learner(), settings)


@given(fits, st.integers(1, 30), st.integers(1, 5), st.integers(0, 99))
def test_n_step_transitions_stop_at_ends_at_new_fits_and_at_the_write_head(plan, capacity, n_step, seed):
    experience = replayed(replay_capacity=capacity, n_step=n_step)
    steps = fill_with_numbers(replay := experience.buffer, plan, seed)
    assert held(replay).numpy().tolist() == list(range(len(steps)))[-capacity:]
    replay.draw = lambda *_: Draw(held(replay), tf.ones(len(held(replay))))
    batch = experience.sample(None).folded()
    sums = batch.extras["reward_sum"][:, 0], batch.extras["discount"][:, 0]
    for row, first in enumerate(held(replay).numpy()):
        last, taken, total = first, 1, steps[first]["reward"]
        while taken < n_step and not steps[last]["ended"] and steps[last]["next"] is not None:
            last = steps[last]["next"]
            total, taken = total + 0.9**taken * steps[last]["reward"], taken + 1
        found = [x.numpy()[row] for x in (batch.inputs.observation, batch.successor.observation, *sums)]
        assert found == pytest.approx([first, last + 0.5, total, 0.9**taken * ~steps[last]["terminated"]], abs=1e-5)


@given(fits, st.integers(1, 30), st.integers(2, 4), st.integers(0, 99))
def test_a_sequence_is_chained_only_where_one_step_followed_the_other(plan, capacity, length, seed):
    replay = make_replay(COUNTER, capacity)
    steps = fill_with_numbers(replay, plan, seed)
    rows, real = replay.windows(held(replay), length)
    numbers, ended = rows.observation.numpy().astype(int), rows.ended.numpy()
    assert set(numbers.flat) == set(held(replay).numpy())
    assert (real.numpy()[1:] == (numbers[1:] != numbers[:-1])).all()
    for time, column in np.ndindex(length - 1, numbers.shape[1]):
        step = steps[numbers[time, column]]
        assert ended[time, column] == (step["ended"] or step["next"] != numbers[time + 1, column])


def test_sampled_windows_are_whole_and_cover_every_start():
    replay = make_replay(COUNTER, 14)
    fill_with_numbers(replay, [(2, 5, 3)], seed=0)
    numbers = replay.ring.sample(400, 3, SEED).observation.numpy()
    assert (np.diff(numbers, axis=0) == 2).all()
    assert set(numbers[0]) == set(range(16, 26))


def test_every_dtype_comes_back_unchanged():
    values = {"bool": True, "uint8": 255, "int32": -(2**31), "int64": 2**62 + 1, "float16": 0.1, "float64": 1 + 1e-12}
    observation = {name: np.full((1, 2, 3), value, name) for name, value in values.items()}
    ring = Ring(specs_for(Dict({name: Box(0, 1, (3,), np.dtype(name).type) for name in values})), 4)
    ring.add(trajectory(observation, observation, [[0.25, -3.5]], [[False] * 2], [[False] * 2]))
    found = ring.read(tf.constant([[0, 1]], tf.int64))
    for name, array in observation.items():
        np.testing.assert_array_equal(found.observation[name], array, strict=True)
    assert found.reward.numpy().tolist() == [[0.25, -3.5]]


class Film:
    """One env's stacks of numbered frames, padded at a reset. "unrelated" screens only look like stacks."""

    def __init__(self, shape, axis, style, random, ending):
        self.depth, self.shape, self.axis = 1 if axis is None else shape[axis], shape, axis
        self.style, self.random, self.ending = style, random, ending
        self.reset()

    def reset(self):
        first = self.random.integers(1, 256)
        self.stack = [first if self.style == "copies" else 0] * (self.depth - 1) + [first]

    def step(self):
        before, ended = self.screen(), self.random.random() < self.ending
        kept = [] if self.style == "unrelated" else self.stack[1:]
        self.stack = [*kept, *self.random.integers(256, size=self.depth - len(kept))]
        after = self.screen()
        if ended:
            self.reset()
        return before, after, ended

    def screen(self):
        sizes = [self.depth if axis == self.axis else 1 for axis in range(len(self.shape))]
        pattern = np.indices(self.shape)[1] % 7  # So that a transposed frame would not pass.
        return (np.reshape(self.stack, sizes) * (1 + pattern)).astype(np.uint8)


def play_films(replay, shape, axis, style, plan, seed=0, ending=0.2, grow=True, add=None):
    """Returns every step's screen and successor."""
    random, screens = np.random.default_rng(seed), []
    for envs, length, rollouts in plan:
        replay.open(envs, length)
        films = [Film(shape, axis, style, random, ending) for _ in range(envs)]
        for _ in range(rollouts):
            steps = [film.step() for _ in range(length) for film in films]
            columns = [np.array(column) for column in zip(*steps, strict=True)]
            before, after, ended = (x.reshape(length, envs, *x.shape[1:]) for x in columns)
            (add or replay.add)(trajectory(before, after, np.zeros(ended.shape), np.zeros_like(ended), ended))
            screens += [step[:2] for step in steps]
            if grow:
                replay.between_calls()
    return np.array(screens)


def assert_holds(replay, screens):
    rows = rl.fold_batch(replay.windows(held(replay), 1)[0])
    for column, inputs in enumerate((rows.inputs, rows.successor)):
        np.testing.assert_array_equal(
            replay.with_screens(inputs).observation, screens[held(replay), column], strict=True
        )


@settings(max_examples=20)
@given(
    st.sampled_from([((4, 36, 36), 0), ((36, 36, 4), 2), ((2, 36, 36, 3), 0), ((36, 36, 3), None), ((36, 36), None)]),
    st.sampled_from(["zeros", "copies", "unrelated"]),
    fits,
    st.integers(1, 30),
    st.booleans(),
)
def test_screens_come_back_as_from_naive_storage(layout, style, plan, capacity, grow):
    replay = make_replay(Box(0, 255, layout[0], np.uint8), capacity)
    assert_holds(replay, play_films(replay, *layout, style, plan, grow=grow))


STACK = Box(0, 255, (4, 36, 36), np.uint8)


@pytest.mark.parametrize("xla", [False, True])
def test_a_true_stack_takes_one_frame_a_step_through_several_wraps(xla):
    replay = make_replay(STACK, 400)
    add = tf.function(replay.add, jit_compile=xla, autograph=False)
    screens = play_films(replay, STACK.shape, 0, "zeros", [(2, 2, 220)], ending=0.005, grow=False, add=add)
    assert int(replay.ring.size) == 400
    assert replay.arrays()["screen0.frames"].shape == (420, 36 * 36)
    assert_holds(replay, screens)


@pytest.mark.parametrize("grow", [False, True])
def test_a_look_alike_grows_the_pool_and_until_then_drops_steps_instead_of_spoiling_them(grow):
    replay = make_replay(STACK, 100)
    add = tf.function(replay.add, jit_compile=True, autograph=False)
    screens = play_films(replay, STACK.shape, 0, "unrelated", [(2, 1, 80)], grow=grow, add=add)
    assert int(replay.ring.size) == 100 if grow else 10 < int(replay.ring.size) < 30
    assert_holds(replay, screens)


def test_a_restored_replay_holds_and_draws_the_same():
    replay, copy = (make_replay(STACK, 40, priority_exponent=0.6) for _ in range(2))
    screens = play_films(replay, STACK.shape, 0, "unrelated", [(2, 2, 13)])
    replay.prioritize(held(replay), tf.range(40.0))
    copy.restore({name: np.asarray(x) for name, x in replay.arrays().items()})
    assert_holds(copy, screens)
    np.testing.assert_array_equal(copy.draw(50, SEED), replay.draw(50, SEED))


def test_a_million_atari_steps_need_under_8_gb_and_too_many_are_refused_with_their_size():
    atari = Box(0, 255, (4, 84, 84), np.uint8)
    assert 7.056e9 < make_replay(atari, 10**6, priority_exponent=0.6).bytes_needed < 8e9
    with pytest.raises(ValueError, match=r"needs 7,5\d\d\.\d GB.*replay_capacity"):
        make_replay(atari, 10**9).open(1, 1)


@pytest.mark.parametrize("capacity", [5, 16, 17, 5000])
def test_slots_are_drawn_in_proportion_to_their_priority(capacity):
    tree, slots = Priorities(capacity, 0.5), np.array([0, 1, capacity // 2, capacity - 1])
    tree.add(tf.constant(slots))
    tree.update(tf.constant(slots[[0, 2, 2, 3]]), tf.constant([-4.0, 9.0, 9.0, 16.0]))
    drawn, priorities = (x.numpy() for x in tree.draw(20_000, SEED))
    assert set(drawn) == set(slots)
    assert [(drawn == slot).mean() for slot in slots] == pytest.approx([0.2, 0.1, 0.3, 0.4], abs=0.015)
    assert priorities[drawn == capacity - 1] == pytest.approx(4)


def test_importance_weights_undo_the_priorities_and_new_steps_get_the_highest():
    replay = make_replay(COUNTER, 3, priority_exponent=1.0)
    fill_with_numbers(replay, [(1, 1, 4)], seed=0)
    replay.prioritize(held(replay), tf.constant([8.0, 2.0, np.nan]))  # The NaN gets the highest so far, which is 1.
    fill_with_numbers(replay, [(1, 1, 1)], seed=0)
    numbers, weights = (x.numpy() for x in replay.draw(200, SEED, correction=1.0))
    assert dict(zip(numbers, weights, strict=True)) == pytest.approx({2: 1 / 2, 3: 1, 4: 1 / 8}, abs=1e-5)
