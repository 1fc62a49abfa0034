"""Every agent, compiled and with its defaults, learns from each kind of source that it declares."""

import catalog
import pytest
from gymnasium.spaces import Box

import tfagents_lite as rl
from tfagents_lite.testing.agent_checks import check_learning

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # The first short fits have not learnt yet, and say so.


@pytest.mark.parametrize(("name", "source"), catalog.AGENTS_AND_SOURCES)
def test_it_learns(name, source):
    check_learning(getattr(rl, name), {}, source)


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
