"""Stops training at a point where the agent is whole. It is one state for the process, as signals are."""

from collections.abc import Callable
from typing import Any

requested = False
between_updates = False
"""Whether no update is under way. If so, none begins once a stop is requested, and any thread may save the agent."""


class Stopped(BaseException):
    """Like KeyboardInterrupt, it passes through `except Exception`."""


def stop_point(*, updates_follow: bool) -> None:
    """Call it where no update is under way. It raises `Stopped` if a stop was requested."""
    global between_updates
    between_updates = not updates_follow
    if requested:
        between_updates = True
        raise Stopped


def stoppable(wait_for_envs: Callable[..., Any]) -> Callable[..., Any]:
    """Puts a stop point before and after a function that runs envs and leaves the agent alone."""

    def call(*arguments: Any) -> Any:
        stop_point(updates_follow=False)
        result = wait_for_envs(*arguments)
        stop_point(updates_follow=True)
        return result

    return call
