"""A code, a boolean or a label stays one, from the log to the served answer."""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Discrete

import tfagents_lite as rl
from tfagents_lite.logs.transitions import fingerprint

ROLES = {"state": "x", "action": "a", "reward": "r"}
RANDOM = np.random.default_rng(0)


def table(actions, states=(False, True), rows=600):
    """The first action is best in the first state, and the last action in any other."""
    random = np.random.default_rng(0)
    x, a = random.integers(len(states), size=rows), random.integers(len(actions), size=rows)
    rewards = 1.0 * (a == np.where(x, len(actions) - 1, 0))
    return pd.DataFrame({"x": np.array(states)[x], "a": np.array(actions)[a], "r": rewards})


def fit(name, log, updates=300):
    agent = getattr(rl, name)(seed=0, hidden_units=(16,), batch_size=64, learning_rate=0.01)
    agent.fit(log, updates, epochs=1, verbose=0)
    return agent


@pytest.mark.parametrize(
    "codes",
    [
        ["00107", "00450", "00982"],
        [10, 20, 40],
        [1, 2, 3],
        [9.99, 14.99, 19.99],
        [2**53 + 1, 2**53 + 2, 2**63 - 1],
        [str(10**20 + n) for n in range(3)],
        ["1.1", "1.10", "1.2"],
        ["1E5", "2E3", "300"],
        [False, True],
        ["123456", "81ce12", "9e1234"],
        ["18-24", "25-34", "65+"],
        list(range(0, 500, 10)),
        list(range(34)),
    ],
    ids=lambda codes: str(codes[1]),
)
def test_actions_that_are_codes_are_choices_spelt_as_in_the_log(codes, tmp_path):
    (frame := table(codes)).to_csv(tmp_path / "log.csv", index=False)
    for log in (rl.Log.from_frame(frame, **ROLES), rl.Log.from_csv(tmp_path / "log.csv", **ROLES)):
        assert repr(log.labels["a"]) == repr(codes) and log.action_space == Discrete(len(codes))
        assert log.to_frame()["a"].tolist() == frame["a"].tolist()


@pytest.mark.parametrize(
    "amounts",
    [
        RANDOM.normal(20, 8, 3000).round().clip(0, 40),
        RANDOM.normal(2, 0.6, 3000).round(1),
        RANDOM.normal(2000, 300, 3000).round(),
        RANDOM.integers(10**6, size=3000),
        RANDOM.normal(size=3000).clip(-1, 1),
    ],
)
def test_amounts_stay_amounts(amounts):
    log = rl.Log.from_frame(pd.DataFrame({"x": amounts, "a": amounts}), state="x", action="a")
    assert isinstance(log.action_space, Box) and not log.labels


def test_evenly_tried_numbers_are_amounts_if_neighbours_earn_alike_or_the_user_says_so():
    frame = table(range(300), rows=5000)
    with pytest.raises(ValueError, match=r"column 'a'.*codes or amounts.*categorical=\['a'\].*amounts=\['a'\]"):
        rl.Log.from_frame(frame, **ROLES)
    assert rl.Log.from_frame(frame, categorical="a", **ROLES).action_space == Discrete(300)
    assert rl.Log.from_frame(frame, amounts="a", **ROLES).action_space == Box(0, 299, (1,), np.int64)
    assert rl.Log.from_frame(frame.assign(r=-abs(frame.a - 99)), **ROLES).action_space == Box(0, 299, (1,), np.int64)


@pytest.mark.parametrize(
    ("states", "are_codes"),
    [
        (["007", "012"], True),
        ([2**53 + 1, 2**53 + 2], True),
        ([10115, 10117, 80331], True),
        ([10, 20, 40], False),
        ([2023, 2024, 2025], False),
        ([1, 2, 3, 999_999], False),
    ],
)
def test_states_are_codes_where_a_number_would_blur_them(states, are_codes):
    assert rl.Log.from_frame(table(["p"], states), **ROLES).labels.get("x") == (states if are_codes else None)


@pytest.mark.parametrize(
    ("name", "states", "actions"),
    [
        ("IQL", [False, True], ["00107", "00450", "00982"]),
        ("CQL", [2**53 + 1, 2**53 + 2], [False, True]),
        ("TD3", [0.1, 0.7], [9.99, 14.99, 39.99]),
    ],
)
def test_a_policy_answers_only_with_logged_codes(name, states, actions, tmp_path):
    declared = ["x"] if name == "TD3" else []
    log = rl.Log.from_frame(table(actions, states), categorical=declared, **ROLES)
    fit(name, log).save(tmp_path / "agent.keras")
    agent, best = rl.load(tmp_path / "agent.keras"), [actions[0], actions[-1]]
    assert repr([agent.predict({"x": x})["a"] for x in states]) == repr(best)
    assert set(agent.predict({"x": states * 100}, deterministic=False)["a"]) <= set(actions)
    agent.export(tmp_path / "model")
    with rl.serving.Server(tmp_path / "model", port=0, grpc_port=0) as server:
        for address in (server.url, server.grpc_url):
            with rl.serving.Client(address, "model") as client:
                assert repr([client({"x": x})["a"] for x in states]) == repr(best)
    sample = tf.saved_model.load(str(tmp_path / "model" / "1")).signatures["sample"]
    sampled = sample(x=tf.constant(np.array(states * 100)))["a"].numpy().tolist()
    assert {x.decode() if isinstance(x, bytes) else x for x in sampled} <= set(actions)


def test_a_log_is_known_again_whether_its_numbers_were_read_as_choices_or_as_amounts():
    frame = table([10, 20, 40]).assign(b=np.arange(600) % 7 + 2)
    logs = [rl.Log.from_frame(frame, **ROLES | {"action": ["a", "b"]}, amounts=names) for names in ([], ["a", "b"])]
    assert logs[0].action_space != logs[1].action_space and fingerprint(logs[0]) == fingerprint(logs[1])


def test_codes_in_arrays_are_kept_to_or_refused():
    frame = table([10, 20, 40])
    agent = fit("IQL", rl.Log.from_arrays(1.0 * frame.x, frame.a, rewards=frame.r))
    assert agent.predict(np.array([0.0, 1.0])).tolist() == [10, 40]
    with pytest.raises(ValueError, match=r"only a few values.*from_frame.*action_space="):
        rl.IQL().fit(rl.Log.from_arrays(1.0 * frame.x, frame.a - 0.01, rewards=frame.r))


@pytest.mark.parametrize("ids", [[7, 3], ["007", "7"], ["zoë", "al"], [2**63 + 1, 2**63 + 2]])
def test_a_log_gives_its_own_ids_back(ids):
    frame = table(["p"], rows=4).assign(customer=ids * 2)
    expected = [ids[0], ids[0], ids[1], ids[1]]
    assert rl.Log.from_frame(frame, episode="customer", **ROLES).to_frame()["customer"].tolist() == expected
    assert rl.Log.from_arrays([0] * 4, [0] * 4, episodes=ids * 2).to_frame()["episode"].tolist() == expected


def test_a_rule_is_shown_booleans(tmp_path):
    table(["p", "q"]).to_csv(tmp_path / "log.csv", index=False)
    log = rl.Log.from_csv(tmp_path / "log.csv", **ROLES)
    assert rl.estimate_value(lambda row: "q" if row["x"] else "p", log).mean == pytest.approx(1, abs=0.05)


def test_a_number_stands_for_the_one_label_that_reads_as_it():
    log = rl.Log.from_frame(table(["p"], ["00", "007", "09", "12", "7"]), **ROLES)
    assert log.encode({"x": [9, 0, 12.0]})["x"].tolist() == [2, 0, 3] and log.encode({"x": "7"}) == {"x": 4}
    with pytest.raises(ValueError, match=r"7 may be any of the labels \['007', '7'\]"):
        log.encode({"x": 7})
    with pytest.raises(ValueError, match="8 is not among"):
        log.encode({"x": 8})
