"""Lists in the replays, in saved agents, and in the end of a `fit`."""

import copy
import zipfile

import catalog
import gymnasium as gym
import internals
import keras
import numpy as np
import pytest
import tensorflow as tf
from goal_line import Line
from gymnasium.spaces import Box, Dict, Discrete, Sequence
from list_envs import Neighbour, Queue, Shelf

import tfagents_lite as rl
from tfagents_lite.agents import diagnostics, keep_best
from tfagents_lite.core.env_spaces import EnvSpaces

NUMBERS = Sequence(Box(-1e6, 1e6, (1,)), stack=True)


class Trail(Line):
    """Beside the goals, it lists the places that it has left."""

    observation_space = Dict(**Line.observation_space, trail=NUMBERS)

    def _show(self):
        return super()._show() | {"trail": np.arange(self.start, self.at, dtype=np.float32)[:, None]}


class Unpaid(Queue):
    def step(self, place):
        return {"jobs": self.jobs}, 0.0, True, False, {}


def stored(ring):
    steps = ring.read(tf.range(ring.oldest, ring.written))
    return [x.numpy().tolist() for x in tf.nest.flatten(steps)]


def rings_of(agent):
    tasks = internals.learner_of(agent).tasks
    return [internals.replay_of(agent), *([tasks.replay.ring] if tasks.replay else [])]


@pytest.mark.parametrize(
    ("env", "arguments"),
    [
        (Queue, {"candidates": "jobs", "prioritized": True, "n_step": 3, "auxiliary": [rl.ValueReplay()]}),
        (Neighbour, {"candidates": True, "memory": "gru", "memory_units": 2, "sequence_steps": 2, "burn_in": 1}),
    ],
)
def test_a_replay_of_lists_is_saved_and_copied_whole_and_trains_on(env, arguments, tmp_path, monkeypatch):
    monkeypatch.setattr("tfagents_lite.replay.tables.PIECE_BYTES", 500)
    agent = catalog.fitted("DQN", env, 32, replay_capacity=20, auxiliary_replay=24, item_units=(4,), **arguments)
    agent.save(path := tmp_path / "agent.keras", replay=True)
    with zipfile.ZipFile(path) as archive:
        arrays = [np.load(archive.open(name)) for name in archive.namelist() if name.endswith(".npy")]
    assert arrays and all(array.dtype.kind in "biuf" for array in arrays)
    for other in (copy.deepcopy(agent), rl.load(path)):
        assert list(map(stored, rings_of(other))) == list(map(stored, rings_of(agent)))
    other.fit(env, 8, num_envs=2, epochs=1, verbose=0)
    assert int(other.optimizer.iterations) > int(agent.optimizer.iterations)


def test_a_replay_whose_lists_are_all_empty_is_saved(tmp_path):
    def env():
        return gym.wrappers.TransformObservation(Line(), lambda _: np.zeros((0, 1), np.float32), NUMBERS)

    agent = catalog.fitted("DQN", env, 8, item_units=(4,))
    agent.save(tmp_path / "agent.keras", replay=True)
    assert stored(internals.replay_of(rl.load(tmp_path / "agent.keras")))[0] == [[b""]] * 8


def test_hindsight_keeps_each_list_beside_its_step():
    agent = catalog.fitted("DQN", Trail, 40, hindsight="future", warmup_steps=40, batch_size=64, item_units=(4,))
    internals.trainer_of(agent).resume()
    seen = {key: x.numpy().ravel() for key, x in internals.replayed_batch(agent).inputs.observation.items()}
    assert (seen["desired_goal"] > 0).any()
    for place, trail in zip(seen["observation"], seen["trail"], strict=True):
        assert np.frombuffer(trail, np.float32).tolist() == list(range(int(place // 100 * 100), int(place)))


@pytest.mark.parametrize(("goal", "sets"), [(NUMBERS, ()), (Box(0, 1, (3, 1)), ["achieved_goal", "desired_goal"])])
def test_a_goal_that_is_a_list_is_refused(goal, sets):
    env = Line()
    env.observation_space = Dict(achieved_goal=goal, desired_goal=goal)
    with pytest.raises(ValueError, match=r"a goal that is a list, as observation\['achieved_goal'\]"):
        rl.DQN(hindsight="future", sets=sets).fit(env)


def test_rows_of_items_are_no_screen():
    screen = Box(0, 255, (40, 40), np.uint8)
    env_spaces = EnvSpaces(Dict(items=screen, view=screen), Discrete(40))
    buffer = internals.experience_of(internals.build(rl.DQN(candidates="items"), env_spaces)).buffer
    assert [leaf.path for leaf in buffer._screens] == [("view",)]


@pytest.mark.parametrize(
    ("name", "argument", "more"),
    [("DQN", "replay_capacity", {"warmup_steps": 10**6}), ("A2C", "auxiliary_replay", {"rollout_steps": 4})],
)
def test_lists_that_will_not_fit_are_refused_after_one_rollout(name, argument, more, monkeypatch):
    """A step holds two lists of about 4 kB."""
    monkeypatch.setattr("tfagents_lite.compiling.devices.free_bytes", lambda device: 20_000_000)
    more |= {"auxiliary": [rl.ValueReplay(batch_size=4)]} if name == "A2C" else {}
    arguments = {"candidates": "jobs", "item_units": (4,), argument: 10_000}
    agent = catalog.fitted(name, lambda: Queue(500), 8, **arguments, **more)  # So few steps do fit.
    with pytest.raises(ValueError, match=rf"lists in a replay of 10,000 steps.*lower {argument} to under 2,\d{{3}}"):
        agent.fit(lambda: Queue(500), 50_000, num_envs=2, verbose=0)
    assert agent.env_steps <= 8 + 64


def test_a_full_replay_notices_that_its_lists_grow(monkeypatch):
    agent = catalog.fitted("DQN", Queue, 16, candidates="jobs", item_units=(4,), replay_capacity=16, warmup_steps=999)
    monkeypatch.setattr("tfagents_lite.compiling.devices.free_bytes", lambda device: 50_000)
    monkeypatch.setattr("tfagents_lite.learning.list_memory.ListMemory.measure", lambda _: None)  # The networks fit.
    agent.fit(Queue, 32, num_envs=2, verbose=0)
    with pytest.raises(ValueError, match="lower replay_capacity"):
        agent.fit(lambda: Queue(500), 64, num_envs=2, verbose=0)


def test_load_refuses_other_roles_for_lists_that_look_alike(tmp_path):
    env_spaces = EnvSpaces(Dict(a=NUMBERS, b=NUMBERS, c=NUMBERS), Discrete(5))
    internals.build(rl.A2C(candidates="a", sets=["b"], item_units=(2,)), env_spaces).save(path := tmp_path / "a.keras")
    for name, value in [("candidates", "c"), ("candidates", None), ("sets", ["c"]), ("sets", ())]:
        with pytest.raises(ValueError, match=f"^{name} cannot be changed"):
            rl.load(path, **{name: value})
    assert rl.load(path, candidates=["a"], sets="b", gamma=0.5).settings.gamma == 0.5


def test_the_play_off_plays_the_whole_of_longer_validation_episodes(monkeypatch):
    """The validation score falls with every step of training, which calls for a play-off."""
    agent = catalog.fitted("A2C", lambda: Queue(1), 8, candidates="jobs", item_units=(4,), rollout_steps=4)
    lengths = []

    class Counted(Queue):
        def step(self, place):
            observation, _, ends, *rest = super().step(place)
            lengths.append(self.count - len(self.jobs))
            return observation, -float(agent.env_steps), ends, *rest

    monkeypatch.setattr(keep_best, "EPISODES", 1)
    monkeypatch.setattr(keep_best, "_MOST_ROUNDS", 1)
    agent.fit(lambda: Queue(1), 16, num_envs=2, validation_env=lambda: Counted(5), validation_episodes=1, verbose=0)
    assert lengths.count(1) > 2 and lengths.count(5) == lengths.count(1)


@pytest.mark.exhaustive
def test_a_collapse_with_candidates_is_undone():
    agent = rl.PPO(seed=0, candidates="items", action_mask=True, rollout_size=128, learning_rate=0.003)

    def spoil(epoch, logs):
        for weight in agent.policy.trainable_weights if epoch == 6 else ():
            weight.assign(tf.zeros_like(weight))

    spoiler = keras.callbacks.LambdaCallback(on_epoch_end=spoil)
    with pytest.warns(UserWarning, match="The policy collapsed"):
        agent.fit(lambda: Shelf(form="rows", mask="observation"), 6400, epochs=8, callbacks=[spoiler], verbose=0)
    assert agent.evaluate(Shelf(form="rows", mask="observation"), 100, seed=0).mean > 0.25


def test_a_verdict_on_an_agent_that_could_not_tell_the_places_suggests_candidates(monkeypatch):
    for name in ("LEAST_STEPS", "LEAST_STEPS_TO_IMPROVE", "LEAST_ROLLOUTS"):
        monkeypatch.setattr(diagnostics, name, 1)
    with pytest.warns(UserWarning, match=r"no better.*a place in observation\['jobs'\], name that in candidates"):
        catalog.fitted("A2C", Unpaid, 32, item_units=(4,))
