"""Where a log's episodes end, and data that does not keep to its spaces."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Text
from tables import CHAIN_ROLES, investments

import tfagents_lite as rl
from tfagents_lite.logs.transitions import Transitions

TINY = {"seed": 0, "hidden_units": (4,), "run_eagerly": True}


def patience(episodes=300):
    """Take 1 now, or wait for 5."""
    rows = []
    for waits in np.random.default_rng(0).integers(2, size=episodes):
        rows += [(0.0, 1, 0.0, False), (1.0, len(rows) % 2, 5.0, True)] if waits else [(0.0, 0, 1.0, True)]
    return pd.DataFrame(rows, columns=["x", "a", "r", "over"])


def test_with_no_ids_the_flags_divide_the_episodes():
    frame = patience()
    log = rl.Log.from_arrays(frame.x, frame.a, rewards=frame.r, terminated=frame.over)
    agent = rl.IQL(seed=0, hidden_units=(16,), batch_size=64, learning_rate=0.01)
    agent.fit(log, 400, epochs=1, verbose=0)
    assert agent.predict(0.0) == 1 and log.episodes[-1] == 299
    roles = {"state": "x", "action": "a", "reward": "r", "terminated": "over"}
    for table in (
        rl.Log.from_frame(frame, **roles),
        rl.Log.from_frame(frame.rename_axis("t")[::-1], order="t", **roles),
    ):
        assert table.episodes.tolist() == log.episodes.tolist() and table.rewards.tolist() == log.rewards.tolist()


@pytest.mark.parametrize(
    ("frame", "state", "sign"),
    [
        (investments(20, 6).assign(cash=lambda rows: 1.0 * (rows.year == 5)), "invested", "reward comes in"),
        (investments(20, 2).assign(cash=lambda rows: 1.0 * rows.year), "invested", "reward comes in"),
        (investments(20, 6).query("firm > 1 or year < 3"), "invested", "differ in length"),
        (investments(20, 6), "year", "states that no other row has"),
    ],
)
def test_episodes_that_may_end_are_refused_until_the_log_says(frame, state, sign):
    roles, agent = CHAIN_ROLES | {"state": state}, rl.IQL(**TINY)
    with pytest.raises(ValueError, match=f"{sign}.*terminated=True.*terminated=False"):
        agent.fit(rl.Log.from_frame(frame, **roles), 1, verbose=0)
    agent.fit(rl.Log.from_frame(frame, terminated=True, **roles), 1, verbose=0)
    assert agent.env_steps == 1


def test_observations_may_leave_their_box_and_actions_are_clipped_to_theirs():
    spaces = {"observation_space": Box(0, 1, (1,)), "action_space": Box(-2, 2, (1,))}
    log = rl.Log.from_arrays([[0.5], [1.5], [0.5]], [[2.1], [-9.0], [1.0]], **spaces)
    assert log.observations.ravel().tolist() == [0.5, 1.5, 0.5] and log.actions.ravel().tolist() == [2, -2, 1]
    with pytest.raises(ValueError, match=r"actions\[0\] holds 80.0, which is not in Box"):
        rl.Log.from_arrays([[0.5]] * 3, [[80.0], [35.0], [1.0]], **spaces)


@pytest.mark.parametrize(
    ("env", "rule", "change"),
    [
        ("Pendulum-v1", lambda x: np.clip(5 * x[2:], -1.9999, 2), np.asarray),
        ("Pendulum-v1", lambda x: np.clip(5 * x[2:], -2, 2), lambda actions: 1.05 * actions),
        ("CartPole-v1", lambda x: int(x[2] > 0), lambda actions: actions[:, None]),
        ("MountainCar-v0", lambda x: int(x[1] > 0), np.asarray),  # It never takes the last action.
    ],
)
def test_an_agent_from_an_experts_arrays_runs_in_their_env(env, rule, change, tmp_path):
    played, agent = rl.Log.record(rule, env, 1, seed=0), rl.BC(**TINY)
    agent.fit(rl.Log.from_arrays(played.observations, change(played.actions)), 1, verbose=0)
    agent.save(tmp_path / "agent.keras")
    by_rule = rl.evaluate(agent.predict, gym.wrappers.TimeLimit(gym.make(env), 5), 1, seed=0)
    found = rl.load(tmp_path / "agent.keras").evaluate(gym.wrappers.TimeLimit(gym.make(env), 5), 1, seed=0)
    assert found.mean == pytest.approx(by_rule.mean)


def test_actions_in_other_units_or_of_a_wider_log_are_refused():
    agent, states = rl.BC(**TINY), np.zeros((9, 3))
    agent.fit(rl.Log.from_arrays(states, np.linspace([0], [100], 9)), 1, verbose=0)
    with pytest.raises(ValueError, match=r"action\.low\[0\] is -2\.0, not 0\.0"):
        agent.evaluate("Pendulum-v1")
    with pytest.raises(ValueError, match=r"actions\[8\] holds 110"):
        agent.fit(rl.Log.from_arrays(states, np.linspace([0], [110], 9)), 1, verbose=0)


@pytest.fixture
def data_set(tmp_path, monkeypatch):
    import minari
    from minari.data_collector import EpisodeBuffer

    def make(*changes, space=None):
        steps = {"actions": np.array([0, 1]), "rewards": [1.0, 2.0], "observations": np.float32([[0], [1.5], [1]])}
        steps |= {"terminations": [False, True], "truncations": [False, False]}
        episodes = [EpisodeBuffer(id=number, **steps | change) for number, change in enumerate(changes)]
        spaces = {"observation_space": space or Box(0, 1, (1,)), "action_space": Discrete(2)}
        with pytest.warns(UserWarning):  # Minari asks for an author.
            return minari.create_dataset_from_buffers("made-v0", episodes, **spaces)

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    return make


def test_minari_keeps_masks_and_values_outside_the_spaces(data_set):
    masks = np.array([[1, 0], [1, 1], [0, 1]], np.int8)
    log = rl.Log.from_minari(data_set({"infos": {"action_mask": masks}}))
    steps = Transitions.of(log, log.env_spaces)
    assert (steps.masks == masks[:2]).all() and (steps.next_masks == masks[1:]).all() and log.observations[1] == 1.5


def test_a_broken_minari_episode_is_named(data_set):
    with pytest.raises(ValueError, match="episode 1 has 2 steps and 2 observations, not 3"):
        rl.Log.from_minari(data_set({}, {"observations": np.float32([[0], [1]])}))


@pytest.mark.parametrize("second", ["left", "right"])
def test_minari_text_is_left_out_if_it_never_changes_or_the_user_says_so(data_set, second):
    episodes = [{"observations": {"x": np.array([0, 1, 0]), "mission": [text] * 3}} for text in ("left", second)]
    dataset, options = data_set(*episodes, space=Dict(x=Discrete(2), mission=Text(9))), {}
    if second == "right":
        with pytest.raises(ValueError, match=r"'mission'.*observation_keys=\['x'\]"):
            rl.Log.from_minari(dataset)
        options = {"observation_keys": ["x"]}
    assert rl.Log.from_minari(dataset, **options).observation_space == Dict(x=Discrete(2))


def test_timestamps_keep_the_digits_that_float32_lacks():
    times = 1.7e9 + np.arange(40) / 4
    table = rl.Log.from_frame(pd.DataFrame({"x": times, "a": times}), state="x", action="a")
    arrays = rl.Log.from_arrays(times, times)
    for log, column in ((table, "x"), (arrays, "observation")):
        steps = Transitions.of(log, log.env_spaces)
        seen = steps.observations["x"] if log is table else steps.observations
        assert seen.tolist() == steps.actions.ravel().tolist() == log.to_frame()[column].tolist() == times.tolist()
    assert rl.Log.from_arrays(times - 1.7e9 + 0.1, [0] * 40).observation_space.dtype == np.float32
