"""Every agent, compiled and with its defaults, learns from each kind of source that it declares."""

import catalog
import numpy as np
import pytest
from gymnasium.spaces import Box

import tfagents_lite as rl
from tfagents_lite.testing.agent_checks import check_learning
from tfagents_lite.testing.probes import CUES, Cue

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # The first short fits have not learnt yet, and say so.

SETTLE_QUICKLY = ("A2C", "PPO", "TDL", "DQN", "QRDQN", "QUOTA", "Rainbow", "IQL", "CQL")
"""Once compiled, these reach the exact value in a second or two. test_every_agent.py checks the others' values."""


@pytest.mark.parametrize(("name", "source"), catalog.AGENTS_AND_SOURCES)
def test_it_learns(name, source):
    agent = check_learning(getattr(rl, name), {}, source)
    if source == "env" and name in SETTLE_QUICKLY:
        agent.fit(Cue(catalog.simple_actions(name)), 3 * agent.env_steps, epochs=1, verbose=0, keep="last")
        assert agent.estimates(np.arange(CUES))["value"].mean() == pytest.approx(10, abs=0.7)


@pytest.mark.parametrize(
    ("name", "source"),
    [
        catalog.swept(name, name, source, always=["PPO"] if source == "env" else ["CQL"])
        for name, source in catalog.AGENTS_AND_SOURCES
        if catalog.accepts(name, Box(-1, 1, (1,))) and not isinstance(catalog.simple_actions(name), Box)
    ],
)
def test_one_that_takes_both_kinds_of_action_learns_a_box_too(name, source):
    check_learning(getattr(rl, name), {}, source, Box(-1, 1, (1,)))
