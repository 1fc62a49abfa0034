"""Training on a log file, and figures from an env's info."""

import json
from pathlib import Path

import pytest
from cli_runs import cli, command, logged, quick, refusal  # noqa: F401
from tables import offers

import tfagents_lite as rl
from tfagents_lite.cli import log_files, plot

ROLES = ["--state", "region,spend", "--action", "offer", "--reward", "profit"]


def test_a_run_on_a_log_with_a_catalogue_is_judged_on_a_newer_one_and_exported_with_a_fallback(capsys):
    Path("items.csv").write_text("sku;title;price\n007;Hat;3\n7;Cap;8\n")
    Path("newer.csv").write_text("sku,price\n007,3\n7,8\n9,4\n")
    Path("log.csv").write_text("region,sku,shown,click,p\n" + "north,007,007|7,1,0.5\nsouth,7,7|007,0,0.5\n" * 10)
    Path("later.csv").write_text("region,sku,shown,click,p\n" + "north,9,9,1,1\n" * 20)
    roles = ["--state", "region", "--action", "sku", "--reward", "click", "--propensity", "p", "--offered", "shown"]
    items = ["--catalogue", "items.csv", "--features", "price"]
    assert (
        cli("train", "bandit", "log.csv", *roles, *items, "--steps", 1, "--set", "run_eagerly=True", "--out", "run")
        == 0
    )
    assert "'9' is not in the catalogue" in refusal(capsys, "evaluate", "run", "later.csv")
    assert cli("evaluate", "run", "later.csv", "--catalogue", "newer.csv", "--json") == 0
    assert json.loads(capsys.readouterr().out)["mean"] == pytest.approx(1)
    assert cli("export", "run", "--fallback", "region", "south") == 0
    inputs = json.loads(Path(capsys.readouterr().out.strip(), "assets.extra/policy.json").read_text())["inputs"]
    assert inputs["region"]["fallback"] == "south"
    assert sorted(inputs) == ["catalogue_price", "catalogue_sku", "length_catalogue", "region"]


def test_a_run_on_a_log_prints_its_estimate_resumes_and_is_judged_on_another(capsys, monkeypatch):
    monkeypatch.setattr("tfagents_lite.log_models.ensemble.ROUNDS", 4)
    offers().to_csv("last year.csv", sep=";", index=False)
    offers(seed=1).to_parquet("new.parquet")
    assert cli("train", "iql", "last year.csv", *ROLES, "--decimal", ".", "--steps", 300, "--epochs", 2) == 0
    assert "Estimated return" in capsys.readouterr().out
    run = Path("runs/iql-last-year")
    assert cli("train", "--resume", "--out", run, "--steps", 400) == 0 and logged(run)[-1] == 400
    assert rl.load(run / "agent.keras").predict({"region": "south", "spend": 20}) == {"offer": "gift"}
    capsys.readouterr()
    assert cli("evaluate", run, "new.parquet", "--json") == 0
    estimate = json.loads(capsys.readouterr().out)
    assert estimate["low"] < 6000 < estimate["high"] and estimate["reliable"] and not estimate["in_sample"]
    assert "needs an env" in refusal(capsys, "play", run, "--out", "a.gif")


def test_mistakes_are_one_line_and_leave_no_run(capsys):
    offers(20).to_csv("log.csv", index=False)
    assert "--state" in refusal(capsys, "train", "iql", "log.csv")
    assert "not a .csv" in refusal(capsys, "train", "iql", "CartPole-v1", *ROLES)
    assert "nothing.csv" in refusal(capsys, "train", "iql", "nothing.csv", *ROLES)
    assert "unsafe on a log" in refusal(capsys, "train", "dqn", "log.csv", *ROLES)
    assert not list(Path("runs").iterdir())


def test_a_workbook_and_packed_json_are_logs_too():
    frame = offers(40).assign(offer=[10, 20] * 20)
    frame.to_excel("log.xlsx", index=False)
    frame.to_json("log.jsonl.zip", orient="records", lines=True)
    roles = {"state": ["region"], "action": ["offer"], "amounts": ["offer"]}
    for name in ("log.xlsx", "log.jsonl.zip"):
        assert log_files.is_log(name) and log_files.read(name, roles).actions.ravel().tolist() == [10, 20] * 20


def test_info_metrics_reach_the_log_the_plot_and_evaluate(capsys):
    assert cli(*command("run", "--info-metrics", "prob=mean", env="FrozenLake-v1")) == 0
    assert logged(Path("run"), "prob")[-1] > 0.3 and "prob" in capsys.readouterr().out
    assert plot._usual_metrics([Path("run")]) == ["episode_return", "prob"] and cli("plot", "run") == 0
    capsys.readouterr()
    assert cli("evaluate", "run", "--episodes", 2, "--json") == 0
    assert len(json.loads(capsys.readouterr().out)["info"]["prob"]) == 2
