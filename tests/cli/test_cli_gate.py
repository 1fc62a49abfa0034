"""An export that is published only if a log shows it to be better, on a shop with a catalogue."""

import contextlib
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cli_runs import cli, quick, refusal  # noqa: F401

import tfagents_lite as rl
from tfagents_lite.serving.versions import versions_in

pytestmark = pytest.mark.filterwarnings("ignore:This log cannot tell")

ITEMS = pd.DataFrame({"sku": ["a", "b", "c"], "size": [-1.5, 0.5, 1.5], "kind": ["hat", "cap", "hat"]})
ROLES = {"state": ["taste", "region"], "action": "sku", "reward": "paid", "propensity": "p"}


def visits(seed, items=ITEMS, sign=1, regions=("north", "south")):
    """An item pays its size times the visitor's taste."""
    random = np.random.default_rng(seed)
    shown, taste = items.iloc[random.integers(len(items), size=900)], random.normal(size=900).round(4)
    paid = (sign * taste * shown["size"].to_numpy() + random.normal(0, 0.3, 900)).round(4)
    cells = {"taste": taste, "region": random.choice(regions, 900), "sku": shown.sku.to_numpy(), "paid": paid}
    return pd.DataFrame(cells | {"p": 1 / len(items)})


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A run that was trained on the command line, with its first export."""
    with contextlib.chdir(folder := tmp_path_factory.mktemp("shop")):
        ITEMS.to_csv("items.csv", index=False)
        for name, seed in {"old": 0, "new": 1}.items():
            visits(seed).to_csv(f"{name}.csv", index=False)
        flags = ["--state", "taste,region", "--action", "sku", "--reward", "paid", "--propensity", "p"]
        flags += ["--catalogue", folder / "items.csv", "--out", "run", "--seed", 0, "--epochs", 1, "--steps", 20]
        assert cli("train", "bandit", "old.csv", *flags, "--set", "hidden_units=()") == 0
    return folder


@pytest.fixture(scope="module")
def agent(shop):
    return rl.load(shop / "run/agent.keras")


@pytest.fixture
def gate(shop, agent, capsys, monkeypatch):
    """Runs the command, and gives its exit code and all that it printed."""
    monkeypatch.setattr("tfagents_lite.cli.commands.load_agent", lambda _: agent)

    def run(log, *more, saved=shop / "run"):
        capsys.readouterr()
        return cli("export", saved, "--out", "served", "--if-better-on", log, *more), "".join(capsys.readouterr())

    return run


def test_a_first_release_must_beat_the_log_and_a_later_one_the_version_in_service(shop, gate):
    visits(2, sign=-1).to_csv("changed.csv", index=False)
    code, text = gate("changed.csv")
    assert code == 3 and "Estimated gain -" in text and "policy is worse" in text and not Path("served").exists()
    code, text = gate(shop / "new.csv")
    assert code == 0 and "the policy that made the log" in text and "Reliably better" in text
    code, text = gate(shop / "new.csv")
    assert code == 3 and "served/1" in text and "act alike in every row" in text
    assert list(versions_in(Path("served"))) == [1]


def test_a_log_with_rows_that_the_agent_learnt_from_releases_nothing(shop, gate):
    pd.concat([visits(0)[600:], visits(1)]).sample(frac=1, random_state=0).to_csv("grown.csv", index=False)
    for log in (shop / "old.csv", "grown.csv"):
        code, text = gate(log, "--against", "random")
        assert code == 3 and "the agent learnt from this log" in text and not Path("served").exists()


def test_an_agent_outside_a_run_knows_its_columns(shop, gate):
    saved = shutil.copy(shop / "run/agent.keras", "alone.keras")
    code, text = gate(shop / "new.csv", "--against", shop / "run/export", saved=saved)
    assert code == 1 and "the log needs one" in text
    code, text = gate(
        shop / "new.csv", "--against", shop / "run/export", "--catalogue", shop / "items.csv", saved=saved
    )
    assert code == 3 and "act alike in every row" in text


def test_a_gate_that_cannot_be_run_is_an_error_and_no_release(shop, gate, capsys):
    for flags, problem in [
        (["--against", "random"], "name its log with --if-better-on"),
        (["--state", "taste"], "name its log with --if-better-on"),
        (["--if-better-on", "nothing.csv"], "nothing.csv"),
        (["--if-better-on", shop / "new.csv", "--since", "2025-01-01"], "as that is a table"),
        (["--if-better-on", shop / "new.csv", "--format", "onnx"], "name the old policy with --against"),
        (["--if-better-on", shop / "new.csv", "--against", shop], "holds no exported version"),
    ]:
        assert problem in refusal(capsys, "export", shop / "run", "--out", "served", *flags)
    assert not Path("served").exists()


def test_policies_choose_from_the_catalogue_of_the_log_that_judges_them(shop, agent):
    """It has a new item, another order, and its labels are numbered otherwise."""
    items = pd.DataFrame({"sku": ["d", "c", "a"], "size": [3.0, 1.5, -1.5], "kind": "hat"})
    frame = visits(3, items, regions=["south"]).assign(shown="a c d")
    log = rl.Log.from_frame(frame, **ROLES, catalogue=items, offered="shown")
    sizes = agent.predict(frame, catalogue=items).sku.map(items.set_index("sku")["size"])
    gain = rl.estimate_value(agent, log, against=lambda row: row["shown"][1])
    assert gain.is_better and abs(gain.mean - np.mean(frame.taste * (sizes - 1.5))) < gain.high - gain.low < 0.4
    assert rl.estimate_value(agent, log, against=str(shop / "run/export/1")).differing == 0
    assert "could not have taken" in str(rl.estimate_value(agent, log, against=lambda _: "b"))


def test_rows_with_a_label_that_a_policy_refuses_are_not_covered(agent):
    log = rl.Log.from_frame(visits(4, regions=["north", "west"]), **ROLES, catalogue=ITEMS)
    gain = rl.estimate_value(agent, log, against="random")
    assert not gain.is_better and "no action for rows whose 'region' is 'west'" in str(gain)


def test_an_old_agent_that_learnt_from_the_log_leaves_only_the_lower_end(agent):
    log = rl.Log.from_frame(visits(0), **ROLES, catalogue=ITEMS)
    gain = rl.estimate_value(lambda _: "b", log, against=agent)
    assert gain.in_sample and gain.low < gain.mean < -1 and gain.high > 0 and "may be higher" in str(gain)


def test_a_journal_that_has_grown_is_judged_by_its_new_rows(shop, gate, monkeypatch):
    """The server chooses at random, and the new agent learns from the journal's first 300 decisions."""

    def serve(frame):
        with rl.load(shop / "run/agent.keras").online(journal="shop.db", min_probability=1 / 3) as live:
            for row in frame.to_dict("records"):
                action, ticket = live.act(row)
                live.observe(ticket, row["taste"] * ITEMS.set_index("sku")["size"][action["sku"]], terminated=True)

    serve(visits(5)[:300])
    assert (
        cli("train", "bandit", "shop.db", "--out", "next", "--steps", 5, "--epochs", 1, "--set", "hidden_units=()") == 0
    )
    new = rl.load("next/agent.keras")
    monkeypatch.setattr("tfagents_lite.cli.commands.load_agent", lambda _: new)
    code, text = gate("shop.db", saved="next")
    assert code == 3 and "the agent learnt from this log" in text
    serve(visits(6)[:300])
    gain = rl.estimate_value(new, rl.Log.from_journal("shop.db"), against="logged")
    assert gain.is_better and gain.left_out == 300 and not gain.in_sample
    code, text = gate("shop.db", "--against", shop / "run/export", "--since", "2020-01-01", saved="next")
    assert code == 3 and "first 300 rows are left out" in text
