import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from hypothesis import given
from hypothesis import strategies as st
from probes import Constant, Counter

import tfagents_lite as rl
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.logs.transitions import LoggedEpisodes, ending_rate, pairs

# Every log in this file is made up.
CLEAN = """user,tier,app,spend,offer
a,gold,1,10.5,None
b,basic,0,2.25,coupon
a,gold,0,11,coupon
b,gold,0,3,None
"""
ROLES = {"state": ["tier", "app", "spend"], "action": "offer", "episode": "user"}
EXPECTED = {
    "user": ["a", "a", "b", "b"],
    "tier": ["gold", "gold", "basic", "gold"],
    "app": [1, 0, 0, 0],
    "spend": [10.5, 11, 2.25, 3],
    "offer": ["None", "coupon", "coupon", "None"],
}


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        path = tmp_path / "log.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return rl.Log.from_csv(path, **ROLES | options)

    return read


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (CLEAN, {}),
        *((CLEAN.replace(",", delimiter), {}) for delimiter in (";", "\t", "|", " , ")),
        ("\ufeff" + CLEAN, {}),
        (CLEAN.replace("\n", "\r\n"), {}),
        (CLEAN.replace("\n", "\r"), {}),
        (CLEAN.replace("user,tier", "User,TIER"), {}),
        (CLEAN.replace("\n", "\n\n,,,,\n  \n"), {}),
        ('Offers, by "user"\n\n' + CLEAN, {}),
        (CLEAN.replace("\n", ",\n"), {}),
        (CLEAN.replace("gold", '"gold"'), {}),
        ("\ufeffExport;;;;\r\n" + CLEAN.replace(",", ";").replace(".", ",").replace("\n", "\r\n"), {"decimal": ","}),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
    ],
)
def test_a_log_reads_the_same_however_it_was_saved(read, text, options):
    assert read(text, **options).to_frame().to_dict("list") == EXPECTED


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLEAN.replace("2.25", ""), {}, "row 3, column 'spend': the cell is empty"),
        ("Title\n\n" + CLEAN.replace("\nb,basic", "\n\nb, "), {}, "row 6, column 'tier': the cell is empty"),
        (CLEAN.replace("\nb,gold", "\n,gold"), {}, "row 5, column 'user': the cell is empty"),
        (CLEAN.replace(",3,None", ""), {}, "row 5, column 'spend': the cell is empty"),
        (CLEAN.replace("11", "n/a"), {}, "row 4, column 'spend': 'n/a' is not a number"),
        (CLEAN.replace("11", "inf"), {}, "row 4, column 'spend': 'inf' is not a finite"),
        (CLEAN.replace("11", "1e39"), {}, "row 4, column 'spend': '1e39' is not a finite"),
        (CLEAN.replace("basic", "7"), {}, "row 3, column 'tier': '7' looks like a number, in a column of text"),
        (CLEAN.replace("basic", "Gold"), {}, "row 3, column 'tier': 'Gold' is another spelling"),
        (CLEAN.replace(",1,", ",1,$").replace(",0,", ",0,$"), {}, r"row 2, column 'spend': '\$10.5' is not a number"),
        (CLEAN.replace(",", ";").replace(".", ","), {}, "row 2, column 'spend'.*decimal=\",\""),
        ("user;tier;app;spend;offer\na;x;0;1.200;y\n", {}, "row 2, column 'spend'.*may mark thousands"),
        (CLEAN, {"decimal": ","}, "row 2, column 'spend': '10.5' is not a number"),
        ("Title\n" + CLEAN.replace("2.25", "2,25"), {}, "Expected 5 fields in row 4, saw 6"),
        (CLEAN.replace("10.5", "10,5"), {}, "Expected 5 fields in row 2, saw 6"),
        (CLEAN.replace("basic", '"basic'), {}, "row 3.*quote"),
        ("Title\n" + CLEAN.replace("spend", "spent"), {}, "row 2: there is no column 'spend'.*Did you mean 'spent'"),
        (CLEAN.replace("offer", "offer,Tier"), {}, "column 'tier' more than once"),
        (CLEAN + CLEAN, {}, "row 6: the header is repeated"),
        (CLEAN.splitlines()[0], {}, "no rows"),
        ("", {}, "is empty"),
        (CLEAN.replace("gold", "doré").encode("cp1252"), {}, "is not utf-8 text.*encoding="),
        (CLEAN, {"categorical": {"tier": ["gold"]}}, "row 3, column 'tier': 'basic' is not among the labels"),
        (CLEAN, {"categorical": ["teir"]}, "Did you mean 'tier'"),
        (CLEAN, {"action": "tier"}, "'tier' is named twice"),
        (CLEAN, {"state": []}, "at least one column"),
        (CLEAN, {"next_state": ["x"]}, "a column for each"),
        (CLEAN + "".join(f"c,t{n},0,1,None\n" for n in range(99)), {}, "row 104, column 'tier'.*over 100 labels"),
    ],
)
def test_a_bad_log_is_refused_with_its_cause(read, text, options, message):
    with pytest.raises(ValueError, match=message):
        read(text, **options)


def test_columns_make_the_spaces(read):
    log = read(CLEAN)
    assert log.observation_space == Dict(tier=Discrete(2), app=Discrete(2), spend=Box(-np.inf, np.inf, ()))
    assert log.action_space == Discrete(2)
    assert log.labels == {"tier": ["basic", "gold"], "app": [0, 1], "offer": ["coupon", "None"]}
    assert read(CLEAN, state="tier", action="spend").action_space == Box(2.25, 11, (1,))
    mixed = read(CLEAN, state="tier", action=["spend", "offer"])
    assert mixed.action_space == Dict(spend=Box(2.25, 11, ()), offer=Discrete(2))
    assert mixed.decode({"spend": 3.5, "offer": 0}) == {"spend": 3.5, "offer": "coupon"}


def test_codes_keep_their_spelling(read):
    text = "user,shop,offer\na,007,5\na,12,20\n"
    log = read(text, state="shop", categorical=["shop", "offer"])
    assert log.labels == {"shop": ["007", "12"], "offer": [5, 20]}
    assert read(text, state="shop").action_space == Box(5, 20, (1,), np.int64)


def test_rows_and_actions_convert_to_and_from_the_logs_terms(read):
    log = read(CLEAN)
    observation = log.encode({"tier": "gold", "app": 0, "spend": 4})
    assert observation == {"tier": 1, "app": 0, "spend": 4} and log.observation_space.contains(observation)
    assert log.decode(np.int64(1)) == {"offer": "None"}
    with pytest.raises(ValueError, match="Did you mean 'gold'"):
        log.encode({"tier": "golf", "app": 0, "spend": 4})
    with pytest.raises(ValueError, match="is not in Discrete"):
        log.decode(-1)


def test_one_hot_columns_are_one_category(read):
    text, options = "user,x,y,offer\na,0,1,p\na,1,0,q\n", {"state": "place", "one_hot": {"place": ["x", "y"]}}
    log = read(text, **options)
    assert log.observations["place"].tolist() == [1, 0] and log.encode({"x": 0, "y": 1}) == {"place": 1}
    assert log.to_frame().to_dict("list") == {"user": ["a", "a"], "x": [0, 1], "y": [1, 0], "offer": ["p", "q"]}
    with pytest.raises(ValueError, match="row 3, column 'x': exactly one"):
        read(text.replace("a,1,0", "a,1,1"), **options)


def test_next_state_shares_the_states_labels_and_order_sorts_the_rows(read):
    text = "user,week,tier,then,offer,over\na,10,mid,top,p,TRUE\na,9,low,mid,q,FALSE\n"
    log = read(text, state="tier", next_state="then", order="week", terminated="over")
    assert log.labels["tier"] == ["low", "mid", "top"] and log.terminated.tolist() == [False, True]
    assert (log.observations["tier"].tolist(), log.next_observations["tier"].tolist()) == ([0, 1], [1, 2])
    with pytest.raises(ValueError, match="row 3, column 'then': the cell is empty"):
        read(text.replace("low,mid", "low,"), state="tier", next_state="then")


def test_a_csv_log_fills_an_envs_spaces_in_the_order_named(read):
    env_spaces, roles = EnvSpaces(Box(0, 20, (2,)), Discrete(2, start=5)), {"state": ["spend", "app"]}
    observations, actions = pairs(read(CLEAN, **roles, categorical={"offer": ["None", "coupon"]}), env_spaces)
    assert observations.tolist() == [[10.5, 1], [11, 0], [2.25, 0], [3, 0]] and actions.tolist() == [5, 6, 6, 5]
    with pytest.raises(ValueError, match="labels in the env's order"):
        pairs(read(CLEAN, **roles), env_spaces)
    with pytest.raises(ValueError, match="needs 2 columns"):
        pairs(read(CLEAN), env_spaces)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(
            ({name: np.ma.masked_equal([1, 0], 0)}, rf"{name}\[1\] holds 0, which is masked")
            for name in ("observations", "actions", "rewards", "terminated", "episodes", "action_masks")
        ),
        (
            {"observations": list(np.ma.masked_equal([[1.0], [-9]], -9))},
            r"observations\[1\] holds -9.0, which is masked",
        ),
        ({"actions": [0]}, "actions has 1 rows, but there are 2"),
        ({"observations": [[0.0], [np.nan]]}, r"observations\[1\] holds nan"),
        ({"observations": [[0.0], [1.0, 2.0]]}, "differ in shape"),
        ({"observations": []}, "is empty"),
        ({"actions": ["left", "right"]}, "array of numbers"),
        ({"next_observations": [0.0, 1.0]}, "next_observations have shape"),
        ({"episodes": [0]}, "an id for each"),
        ({"episodes": [0, np.nan]}, "not an id"),
        ({"action_masks": [[0, 2], [1, 2]]}, "such as 2. A mask is not a list of the legal actions"),
        ({"terminated": [0, 2]}, r"terminated\[1\]"),
        ({"action_space": Discrete(1)}, r"actions\[1\] holds 1, which is not in Discrete\(1\)"),
    ],
)
def test_bad_arrays_are_refused(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rl.Log.from_arrays(**{"observations": [[0.0], [1.0]], "actions": [0, 1]} | arguments)


@pytest.mark.parametrize(
    ("observations", "actions", "message"),
    [
        (np.zeros((2, 3)), [0, 1], r"observations have shape \(3,\)"),
        ({"x": np.zeros((2, 1))}, [0, 1], "observations have shape"),
        ([[0.0], [1e39]], [0, 1], r"observations\[1\] holds 1e\+39"),
        (np.zeros((2, 1)), [0, 2], r"actions\[1\] holds 2"),
        (np.zeros((2, 1)), [0.5, 1], r"actions\[0\] holds 0.5"),
    ],
)
def test_demonstrations_that_do_not_fit_the_env_are_refused_before_a_step(observations, actions, message):
    agent, env = rl.GAIL(demonstrations=rl.Log.from_arrays(observations, actions)), Constant()
    with pytest.raises(ValueError, match=message):
        agent.fit(env, 16, verbose=0)
    assert env.steps == 0 and not agent.built


def test_dtypes_suggest_the_spaces():
    observations = {"a": ([-1, 1], [[True, False]] * 2), "b": [[0, 3], [2, 1]], "c": [0.5, 1.0]}
    log = rl.Log.from_arrays(observations, [[1.0], [3.0]])
    choices = Tuple([Discrete(3, start=-1), MultiBinary(2)])
    assert log.observation_space == Dict(a=choices, b=MultiDiscrete([3, 4]), c=Box(-np.inf, np.inf, ()))
    assert log.action_space == Box(1, 3, (1,))
    with pytest.raises(ValueError, match="pass them as floats"):
        _ = rl.Log.from_arrays([0, 10**9], [0, 1]).observation_space


@pytest.mark.parametrize("vector", [False, True])
def test_recording_keeps_true_successors_and_real_endings(vector):
    env = gym.vector.SyncVectorEnv([Counter] * 2) if vector else Counter()
    log = rl.Log.record(lambda observation: int(observation[1] == 1), env, episodes=3)
    assert log.episodes.tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2] and log.actions.tolist() == [0, 1, 0] * 3
    np.testing.assert_array_equal(log.next_observations, np.add(log.observations, [0, 1]))
    ends_by_itself = log.observations[:, 0] % 2 == 0
    np.testing.assert_array_equal(log.terminated, ends_by_itself & (log.observations[:, 1] == 2))
    with pytest.raises(ValueError, match=r"action space is Discrete\(2\), but the env's is Discrete\(3\)"):
        pairs(log, EnvSpaces(Counter.observation_space, Discrete(3)))


def test_recording_an_endless_env_is_capped():
    with pytest.warns(UserWarning, match="2 of 2 episodes were cut"):
        assert len(rl.Log.record(lambda _: 0, Constant(), 2, max_steps=5)) == 10


def test_episodes_that_stop_before_the_time_limit_count_as_ended():
    steps = np.zeros(5), np.zeros(5)
    assert ending_rate(rl.Log.from_arrays(*steps, episodes=[0, 0, 0, 1, 1]), 3) == 1 / 5
    assert ending_rate(rl.Log.from_arrays(*steps, episodes=[0, 0, 0, 1, 1], terminated=[0] * 5), 3) == 0
    assert ending_rate(rl.Log.from_arrays(*steps), 3) is None


@given(st.lists(st.sampled_from("abc"), min_size=4, max_size=30), st.integers(1, 5))
def test_transitions_and_start_states_match_a_plain_loop(ids, horizon):
    log = rl.Log.from_arrays(np.arange(len(ids)) * 1.0, np.arange(len(ids)), episodes=ids)
    found = LoggedEpisodes.of(log, EnvSpaces(log.observation_space, log.action_space))
    episodes = [[row for row, other in enumerate(ids) if other == name] for name in dict.fromkeys(ids)]
    assert found.first_observations.tolist() == [rows[0] for rows in episodes]
    assert found.observations.tolist() == found.actions.tolist() == [row for rows in episodes for row in rows[:-1]]
    assert found.next_observations.tolist() == [row for rows in episodes for row in rows[1:]]
    pieces = [rows[:-1][first : first + horizon] for rows in episodes for first in range(0, len(rows) - 1, horizon)]
    assert list(zip(*found.stretches(horizon), strict=True)) == [(piece[0], len(piece)) for piece in pieces]


def test_without_ids_an_episode_starts_where_the_chain_of_states_breaks():
    log = rl.Log.from_arrays([0, 1, 5, 6], [0] * 4, next_observations=[1, 2, 6, 7])
    found = LoggedEpisodes.of(log, EnvSpaces(log.observation_space, log.action_space))
    assert found.first_observations.tolist() == [0, 5] and found.longest == 2
