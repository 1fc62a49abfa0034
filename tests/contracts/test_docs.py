"""Runs the examples and the manual's Python, with training cut short."""

import inspect
import io
import json
import re
import runpy
from pathlib import Path

import gymnasium as gym
import optuna
import pytest
from catalog import EVERY_AGENT

import tfagents_lite as rl
from tfagents_lite.acting.inference import Inference

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *sorted((ROOT / "docs").glob("*.md"))]
LOOP = ROOT / "docs" / "tutorial-bandit.md"
SLOW_EXAMPLES = ("learn_from_logs.py", "tune_with_optuna.py")
EXAMPLES = [
    pytest.param(path, id=path.name, marks=[pytest.mark.exhaustive] * (path.name in SLOW_EXAMPLES))
    for path in sorted((ROOT / "examples").glob("*.py"))
]


def python_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


@pytest.fixture
def fits(monkeypatch, tmp_path):
    """The agents that were fitted. Each `fit` is one short, eager epoch."""
    agents, init, fit, compile_inference = [], rl.Agent.__init__, rl.Agent.fit, Inference.__init__

    brief = {"run_eagerly": True, "rollout_size": 64}

    def short_fit(agent, env, steps=0, **options):
        agents.append(agent)
        if agent.name == "TDL":  # It plays whole episodes, in every env.
            env, options = gym.make(env, max_episode_steps=8), {}
        return fit(agent, env, 4 if isinstance(env, rl.Log) else 64, **options | {"epochs": 1})

    def brief_init(agent, **given):
        one_pass = {"update_epochs": 1} if "update_epochs" in inspect.signature(type(agent)).parameters else {}
        init(agent, **given | brief | one_pass)

    monkeypatch.setattr(rl.Agent, "__init__", brief_init)
    monkeypatch.setattr(rl.Agent, "fit", short_fit)
    monkeypatch.setattr(
        Inference,
        "__init__",
        lambda self, policy, seed=0, eagerly=False, *rest: compile_inference(self, policy, seed, False, *rest),
    )
    monkeypatch.setattr("tfagents_lite.log_models.early_stopping.MOST_ROUNDS", 1)
    monkeypatch.setattr("tfagents_lite.log_models.early_stopping.UPDATES_PER_ROUND", 1)
    monkeypatch.setattr("tfagents_lite.log_models.ensemble.ROUNDS", 1)
    monkeypatch.setattr("tfagents_lite.log_models.ensemble.UPDATES_PER_ROUND", 1)
    monkeypatch.setattr("tfagents_lite.learning.guidance.teacher._UPDATES", 1)
    monkeypatch.setattr("tfagents_lite.learning.guidance.cloning._MOST_UPDATES_IN_A_CALL", 1)
    monkeypatch.setattr("sys.argv", ["example"])
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join("123456789" * 2)))
    monkeypatch.setattr("tfagents_lite.analysis.compare._run_apart", lambda *_: ())
    monkeypatch.setattr("tfagents_lite.system.limits.episodes", lambda name, count: min(count, 2))
    optimize = optuna.Study.optimize
    monkeypatch.setattr(optuna.Study, "optimize", lambda study, objective, _: optimize(study, objective, 2))
    monkeypatch.chdir(tmp_path)
    return agents


@pytest.mark.parametrize("example", EXAMPLES)
def test_example(example, fits):
    runpy.run_path(str(example), run_name="__main__")
    assert fits and all(agent.env_steps for agent in fits)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if python_of(page) and page != LOOP], ids=lambda path: path.name
)
def test_page(page, fits):
    exec(compile(python_of(page), str(page), "exec"), {"__name__": "__main__"})
    assert all(agent.env_steps for agent in fits)


def test_the_third_tutorial_as_it_stands_ends_in_a_release(monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    exec(compile(python_of(LOOP), str(LOOP), "exec"), {"__name__": "__main__"})
    assert capsys.readouterr().out.startswith("{'sku': 'A1'}\n{'sku': 'C2'}\n")
    assert (tmp_path / "models" / "shop" / "2").is_dir()


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_tables_and_the_notebook_are_as_their_sources_say():
    for path, text in runpy.run_path(str(ROOT / "tools" / "generate_docs.py"))["generated"]().items():
        assert path.read_text() == text, f"Run tools/generate_docs.py to bring {path.name} up to date."
    cells = json.loads((ROOT / "docs" / "tutorial.ipynb").read_text())["cells"]
    installing, *code = [cell["source"] for cell in cells if cell["cell_type"] == "code"]
    exec(installing, {})
    assert "\n\n".join(code) == python_of(ROOT / "docs" / "tutorial.md").strip()


def test_the_reference_has_every_public_name_and_argument():
    reference = (ROOT / "docs" / "api.md").read_text()
    arguments = {x for name in EVERY_AGENT for x in inspect.signature(getattr(rl, name)).parameters}
    assert [name for name in sorted({*rl.__all__, *arguments}) if not re.search(rf"\b{name}\b", reference)] == []
