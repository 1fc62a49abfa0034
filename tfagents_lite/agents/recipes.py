"""Tuned settings for well-known envs. Constructors never consult them; the command line does."""

import dataclasses
import fnmatch
import importlib.resources
import re
import tomllib
from typing import Any

from tfagents_lite import checks
from tfagents_lite.agents import argument_text


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Use it as `Agent(**recipe.arguments).fit(env, recipe.steps, num_envs=recipe.num_envs)`."""

    arguments: dict[str, Any]
    steps: int
    num_envs: int | None = None
    scores: tuple[float, ...] = ()
    """The greedy return of each measured seed. Empty if the recipe has not been run for this many steps."""


def recipe(agent: str | type, env: str, steps: int | None = None) -> Recipe:
    """The tuned settings of an agent, given by name or class, for a Gymnasium id.

    With `steps`, the recipe's schedules are stretched or shortened to a run of that length.
    """
    name = argument_text.agent_name(
        checks.instance(str, "an agent's name or class")("agent", getattr(agent, "__name__", agent))
    )
    env = checks.instance(str, "a Gymnasium id")("env", env)
    found = find(name, env, checks.optional(checks.integer())("steps", steps))
    if found is None:
        others = [other for other in table() if find(other, env)]
        hint = f"{', '.join(others)} can offer one" if others else "the default arguments are the place to start"
        raise ValueError(f"There is no recipe for {name} on {env}: {hint}.")
    return dataclasses.replace(found, arguments=argument_text.build(found.arguments))


def find(agent: str, env: str, steps: int | None = None) -> Recipe | None:
    """The recipe with its parts still as text."""
    for pattern, entry in table().get(agent, {}).items():
        if fnmatch.fnmatchcase(env, pattern):
            steps = steps or entry["steps"]
            arguments = {name: _for_steps(value, steps) for name, value in entry.get("arguments", {}).items()}
            scores = entry.get("scores", ()) if steps == entry["steps"] else ()
            return Recipe(arguments, steps, entry.get("num_envs"), tuple(scores))
    return None


def table() -> dict[str, dict[str, Any]]:
    """Agent -> env id or pattern -> entry."""
    return tomllib.loads(importlib.resources.files("tfagents_lite").joinpath("recipes.toml").read_text("utf-8"))


def _for_steps(value: Any, steps: int) -> Any:
    return re.sub(r"\bsteps\b(?!=)", str(steps), value) if isinstance(value, str) else value
