"""Rewards, dates, empty cells and the kinds of source."""

import unicodedata

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from tables import OFFER_ROLES, offers

import tfagents_lite as rl
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.logs.transitions import Transitions

ROLES = {"state": "x", "action": "a", "reward": "r", "episode": "who", "order": "day"}


def dated(*days, **columns):
    numbers = np.arange(len(days)) + 0.5
    return pd.DataFrame({"who": 1, "day": days, "x": numbers, "a": numbers, "r": numbers} | columns)


def transitions(log):
    return Transitions.of(log, EnvSpaces(log.observation_space, log.action_space))


def test_every_source_gives_the_same_log_and_writes_it_back(tmp_path):
    frame, roles = offers(50), OFFER_ROLES | {"propensity": "chance"}
    frame.to_csv(tmp_path / "log.csv.gz", index=False)
    frame.to_csv(tmp_path / "local.csv", index=False, sep=";", decimal=",")
    frame.to_parquet(tmp_path / "log.parquet")
    for log in (
        rl.Log.from_frame(frame, **roles),
        rl.Log.from_csv(tmp_path / "log.csv.gz", **roles),
        rl.Log.from_csv(tmp_path / "local.csv", decimal=",", **roles),
        rl.Log.from_parquet(tmp_path / "log.parquet", **roles),
    ):
        pd.testing.assert_frame_equal(log.to_frame(), frame, check_dtype=False)
        assert transitions(log).is_one_step


def test_a_table_with_no_reward_keeps_its_other_columns():
    frame = pd.DataFrame({"x": [0.5, 1.5], "a": ["p", "q"], "nx": [1.5, 2.5], "t": [False, True], "pr": [0.2, 0.4]})
    log = rl.Log.from_frame(frame, state="x", action="a", next_state="nx", terminated="t", propensity="pr")
    pd.testing.assert_frame_equal(log.to_frame()[list(frame)], frame, check_dtype=False)


@pytest.mark.parametrize(
    "days",
    [
        ("2025-01-02", "2024-12-31", "2025-01-13"),
        ("02.01.2025", "31.12.2024", "13.01.2025"),
        ("2/1/2025", "31/12/2024", "13/1/2025"),
        ("1/2/2025", "12/31/2024", "1/13/2025"),
        ("2 Jan 2025", "31 Dec 2024", "13 Jan 2025"),
        ("2025-01-01T01:00+00:00", "2025-01-01T02:00+03:00", "2025-01-01T00:00-05:00"),
        ("10", "9", "100"),
        ("Sun Oct 27 2024 02:15:00 GMT+0100 (CET)", "Sun Oct 27 2024 02:30:00 GMT+0200 (CEST)", "28 Oct 2024"),
        ("27.10.2024 02:15 GMT+0100", "27.10.2024 02:30 GMT+0200", "27.10.2024 03:00 GMT+0100"),
        ("1/13/25 1:00 PM", "1/13/25 11:00 AM", "1/14/25"),
        ("1:00 PM", "9:30 AM", "5:00 PM"),
        ("2024.02", "2024.01", "2024.11"),
        (20250102, 20241231, 20250113),
        (0.5, 0.25, 10.125),
        (1.2, 1.1, 2.1),
        tuple(str(1_700_000_000_000_000_000 + n) for n in (2, 1, 3)),
        tuple(pd.to_datetime(["2025-01-02", "2024-12-31", "2025-01-13"])),
    ],
    ids=lambda days: str(days[0]),
)
def test_dates_order_the_rows(days):
    assert rl.Log.from_frame(dated(*days), **ROLES).rewards.tolist() == [1.5, 0.5, 2.5]


@pytest.mark.parametrize(
    ("days", "date_format"),
    [
        (("11.2024", "12.2024", "01.2025"), "%m.%Y"),
        ((11.2019, 12.2019, 1.2020), "%m.%Y"),
        (("2024.9", "2024.10", "2024.11"), "%Y.%m"),
        ((2024.09, 2024.10, 2024.11), "%Y.%m"),
        (("2024.9", "2024.10", "2024.52"), "%G.%V"),
        (("30122024", "31122024", "01012025"), "%d%m%Y"),
        ((30122024, 31122024, 1012025), "%d%m%Y"),
        ((112024, 122024, 12025), "%m%Y"),
        (("301224", "311224", "010125"), "%d%m%y"),
        (("30.01", "31.01", "01.02"), "%d.%m"),
        ((2024.25, 2024.5, 2025.25), "number"),
    ],
    ids=str,
)
def test_dates_that_pass_for_numbers_need_their_format(days, date_format):
    with pytest.raises(ValueError, match=r"column 'day'.*ambiguous date.*date_format"):
        rl.Log.from_frame(dated(*days), **ROLES)
    assert rl.Log.from_frame(dated(*days)[::-1], date_format=date_format, **ROLES).rewards.tolist() == [0.5, 1.5, 2.5]


@pytest.mark.parametrize(
    ("days", "date_format"),
    [
        (("23:40", "23:50", "00:00"), None),
        (("00:00", "23:40", "23:50", "00:10"), "%H:%M"),
        (("30 Dec", "31 Dec", "1 Jan"), "%d %b"),
        ((50, 51, 52, 1, 2), None),
    ],
    ids=str,
)
def test_times_that_begin_again_are_refused(days, date_format):
    with pytest.raises(ValueError, match=r"row [23], column 'day': .*the time begins again.*date_format"):
        rl.Log.from_frame(dated(*days), date_format=date_format, **ROLES)


def repeated(days, episodes=12):
    return pd.concat([dated(*days, who=who) for who in range(episodes)], ignore_index=True)


NIGHT = [f"2024-10-27 {time}" for time in ("01:45", "02:10", "02:35", "02:00", "02:25", "02:50", "03:15")]


@pytest.mark.parametrize(
    ("days", "cause"),
    [
        (("2330", "2345", "0000", "0015"), "begins again"),
        (("1024", "1124", "1224", "0125"), "begins again"),
        (("1.8", "1.9", "1.10", "1.11"), "misread"),
        ((65534, 65535, 0, 1), "begins again"),
        ((1, 0, 65535, 65534), "begins again"),
        ((1700000000, 1700000100000, 1700000200), "misread"),
        (("11:30", "12:30", "1:30", "2:30"), "begins again"),
        ([f"2025-01-01 {time}" for time in ("11:30", "12:30", "01:30", "02:30")], "12 hours"),
        (NIGHT, "clocks go back"),
        (pd.to_datetime(NIGHT), "clocks go back"),
        (("2024-12-30", "2024-12-31", "1970-01-01", "2025-01-02"), "missing date"),
        (("2024-12-30", "2199-12-31", "2025-01-01", "2025-01-02"), "missing date"),
    ],
    ids=lambda x: x if isinstance(x, str) else str(x[0]),
)
def test_a_column_that_may_mislead_does_not_rearrange_rows_that_seem_in_order(days, cause):
    with pytest.raises(
        ValueError, match=rf"row \d, column 'day': .* of row \d, .*{cause}.*`order` out.*sort the table"
    ):
        rl.Log.from_frame(repeated(days), **ROLES)


@pytest.mark.parametrize(
    ("days", "date_format"),
    [
        (range(7), "number"),
        (range(20250101, 20250108), None),
        (range(1_700_000_000, 1_700_000_007), None),
        (pd.date_range("2024-10-20 02:00", periods=7, freq="5min").astype(str), None),
        (pd.date_range("2024-10-27 02:00", periods=7, freq="5min", tz="UTC"), None),
        (pd.date_range("2024-10-27 02:00", periods=7, freq="5min", tz="UTC").astype(str), None),
        (pd.date_range("2020-01-01", periods=7, freq="YS"), None),
    ],
    ids=lambda x: str(x[0]) if x is not None else "",
)
@pytest.mark.parametrize("rows", [[0, 1, 3, 4, 2, 5, 6], [4, 5, 6, 0, 1, 2, 3]], ids=["late", "joined"])
def test_times_that_cannot_have_wrapped_sort_late_rows_and_joined_files(days, date_format, rows):
    log = rl.Log.from_frame(repeated([days[row] for row in rows]), date_format=date_format, **ROLES)
    assert log.rewards.tolist() == (np.argsort(rows) + 0.5).tolist() * 12


@pytest.mark.parametrize(("episodes", "steps"), [(1, 30), (12, 2), (12, 4), (200, 3)])
def test_shuffled_and_reversed_counts_are_sorted(episodes, steps):
    frame = repeated(range(steps), episodes)
    for rows in (frame[::-1], *(frame.sample(frac=1, random_state=seed) for seed in range(10))):
        assert rl.Log.from_frame(rows, **ROLES).rewards.tolist() == frame.r.tolist()


def test_a_repeated_time_is_refused_with_no_rewards_too():
    with pytest.raises(ValueError, match="row 2, column 'day': this time repeats that of row 0"):
        rl.Log.from_frame(dated(1, 2, 1), **ROLES | {"reward": None})


def test_an_ambiguous_date_is_named_until_its_format_is_given():
    frame = dated("01/02/2025", "02/01/2025")
    with pytest.raises(ValueError, match=r"row 0, column 'day': '01/02/2025' is an ambiguous date.*date_format"):
        rl.Log.from_frame(frame, **ROLES)
    assert rl.Log.from_frame(frame, date_format="%d/%m/%Y", **ROLES).rewards.tolist() == [1.5, 0.5]


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (dated(1, 2, r=[1, np.nan], p=1), "row 1, column 'r': the cell is empty or NaN.*missing="),
        (dated(1, 2, r=[1, np.inf], p=1), "row 1, column 'r': 'inf' is not a finite"),
        (dated(1, 2, p=[1, 0]), "row 1, column 'p': 0 is not a density"),
        (dated(1, 2, a=["on", "off"], p=[1.5, 1]), "row 0, column 'p': 1.5 is not a probability"),
        (dated(1, 2, 1, p=1), "row 2, column 'day': this time repeats that of row 0"),
        (dated("2025-01-02", "soon", p=1), "row 1, column 'day': 'soon' is not a number or date"),
    ],
)
def test_a_bad_cell_is_named_by_row_and_column(frame, message):
    with pytest.raises(ValueError, match=message):
        rl.Log.from_frame(frame, propensity="p", **ROLES)


def test_the_rows_around_a_dropped_one_are_not_taken_for_a_step():
    frame = dated(1, 2, 3, 4, 5, x=[0.5, 1.5, None, 3.5, 4.5])
    assert transitions(rl.Log.from_frame(frame, missing="drop", **ROLES)).goes_on.tolist() == [True, False, True, False]
    filled = rl.Log.from_frame(frame, missing={"x": 9}, **ROLES)
    assert filled.observations["x"].tolist() == [0.5, 1.5, 9, 3.5, 4.5]


def test_a_label_is_one_in_both_unicode_spellings():
    frame = dated(1, 2, 3, x=["café", unicodedata.normalize("NFD", "café"), "tea"])
    assert rl.Log.from_frame(frame, **ROLES).labels["x"] == ["café", "tea"]


@pytest.mark.parametrize("terminated", [None, True])
def test_an_episodes_last_row_is_an_ending_only_if_the_log_says_so(terminated):
    steps = transitions(rl.Log.from_frame(dated(1, 1, 2, 2, who=[1, 2, 1, 2]), terminated=terminated, **ROLES))
    assert steps.rewards.tolist() == [0.5, 2.5, 1.5, 3.5] and steps.has_successor.tolist() == [True, False] * 2
    assert steps.terminated.tolist() == [False, bool(terminated)] * 2


def test_minari_gives_what_was_recorded(tmp_path, monkeypatch):
    import minari
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    played = rl.Log.record(lambda _: 0, "CartPole-v1", 1, seed=0)
    episode = EpisodeBuffer(
        observations=np.concatenate([played.observations, played.next_observations[-1:]]),
        actions=played.actions,
        rewards=played.rewards,
        terminations=played.terminated,
        truncations=played.terminated & False,
    )
    with pytest.warns(UserWarning):  # Minari asks for an author.
        minari.create_dataset_from_buffers("falls-v0", [episode], env=gym.make("CartPole-v1"))
    pd.testing.assert_frame_equal(rl.Log.from_minari("falls-v0").to_frame(), played.to_frame())


def test_times_rank_the_rows_over_the_whole_table():
    days = ["2025-01-09", "2025-01-02", "2025-01-01", "2025-01-02"]
    frame = pd.DataFrame({"id": [7, 8, 8, 7], "day": days, "x": [1.5, 2.5, 3.5, 4.5], "a": list("abab")})
    log = rl.Log.from_frame(frame, state="x", action="a", episode="id", order="day")
    assert log.observations["x"].tolist() == [4.5, 1.5, 3.5, 2.5]
    assert log.times.tolist() == [1, 2, 0, 1]
    assert rl.Log.from_frame(frame, state="x", action="a").times is None
