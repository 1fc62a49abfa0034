"""The public seam: what an agent declares, and learners that users write."""

import ast
import runpy
from pathlib import Path

import catalog
import probes
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete

import tfagents_lite as rl
from tfagents_lite.testing.probes import Cue

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("actions", [Discrete(2), MultiDiscrete([2, 2]), Box(-1, 1, (1,))], ids=str)
def test_other_action_spaces_are_refused_with_the_name_of_an_agent_that_takes_them(actions):
    for name in [name for name in catalog.AGENTS if not catalog.accepts(name, actions)]:
        with pytest.raises(ValueError, match=f"{name} needs .* use .*PPO"):
            getattr(rl, name)().fit(probes.Constant(actions), 8)


def test_td3_uses_only_public_names():
    tree = ast.parse((ROOT / "tfagents_lite/algorithms/td3.py").read_text())
    imported = [x.module for x in ast.walk(tree) if isinstance(x, ast.ImportFrom)]
    imported += [name.name for x in ast.walk(tree) if isinstance(x, ast.Import) for name in x.names]
    assert [name for name in imported if name.startswith("tfagents_lite")] == ["tfagents_lite"]
    assert [x.attr for x in ast.walk(tree) if isinstance(x, ast.Attribute) and x.attr.startswith("_")] == ["__init__"]


def test_a_term_added_to_ppos_loss_is_trained_logged_and_saved_with_its_argument(tmp_path):
    kind = runpy.run_path(str(ROOT / "examples/own_loss_term.py"))["SmoothPPO"]

    def trained(smoothness):
        agent = kind(seed=0, smoothness=smoothness, hidden_units=(), learning_rate=0.01, rollout_steps=32)
        return agent, agent.fit(Cue(Box(-1, 1, (1,))), 4096, epochs=2, verbose=0).history["jerk"][-1]

    (agent, jerk), (_, free_jerk) = trained(10.0), trained(0.0)
    assert jerk < 0.1 * free_jerk
    agent.save(tmp_path / "agent.keras")
    assert type(loaded := rl.load(tmp_path / "agent.keras")) is kind and loaded.settings.smoothness == 10
    with pytest.raises(ValueError, match="smoothness"):
        kind(smoothness=-1)


def test_mistakes_in_writing_an_agent_are_named():
    with pytest.raises(TypeError, match=r"subclass of rl\.Learner"):
        type("Wrong", (rl.PPO,), {"learner": rl.PPO})
    with pytest.raises(NotImplementedError, match="must write setup"):
        type("Empty", (rl.Agent,), {})().fit(probes.Constant(), 8)
    with pytest.raises(TypeError, match="needs a type annotation"):
        type("Bare", (rl.Settings,), {"gamma": 0.5})
