"""The checks that the library's own agents pass, for an agent of yours."""

from tfagents_lite.testing.agent_checks import check_agent

__all__ = ["check_agent"]
