"""Writes what the manual takes from elsewhere: the tables of agents and defaults, and the tutorial as a notebook."""

import json
import re
from collections import defaultdict
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box, Discrete

import tfagents_lite as rl
from tfagents_lite.agents import defaults
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.logs.transitions import Transitions

DOCS = Path(__file__).parents[1] / "docs"
AGENTS = {name: getattr(rl, name) for name in sorted(rl._ALGORITHMS)}
INSTALLING = """# On Colab, first upload the project's wheel, which `pip wheel --no-deps .` makes.
from pathlib import Path

for wheel in Path().glob("tfagents_lite-*.whl"):
    get_ipython().run_line_magic("pip", f'install --quiet "{wheel}[serve]"')"""


def numbers(count):
    return Box(-1, 1, (count,), seed=0)


CARTPOLE, PENDULUM = EnvSpaces(numbers(4), Discrete(2), 500), EnvSpaces(numbers(3), numbers(1), 200)
HOPPER, SCREEN = EnvSpaces(numbers(11), numbers(3), 1000), Box(0, 255, (4, 84, 84), np.uint8)
LONG = {"steps": defaults.LONG_RUN}
TASKS = {
    "Pendulum (small)": (PENDULUM, {}),
    "Hopper (a body)": (HOPPER, {}),
    "HalfCheetah (many joints), beside Hopper": (EnvSpaces(numbers(17), numbers(6), 1000), {}, HOPPER),
    "CartPole, long": (CARTPOLE, LONG),
    "Pendulum, long, beside short": (PENDULUM, LONG, PENDULUM),
    "Hopper, long, beside short": (HOPPER, LONG, HOPPER),
    "Many choices": (EnvSpaces(numbers(4), Discrete(50), 500), {}),
    "A grid": (EnvSpaces(Box(0, 1, (10, 10, 4)), Discrete(2), 500), {}),
    "Atari": (EnvSpaces(SCREEN, Discrete(6), is_atari=True), {}),
    "A board game": (EnvSpaces(numbers(18), Discrete(9), game="turns"), {}),
    "A parallel game": (EnvSpaces(numbers(18), Discrete(5), game="parallel"), {}),
    "`memory`": (CARTPOLE, {"memory": "lstm"}),
    "`intrinsic`": (CARTPOLE, {"intrinsic": rl.RND()}),
    "`auxiliary`": (CARTPOLE, {"auxiliary": [rl.RewardPrediction()]}),
}
"""An example of each kind of task: its spaces, its arguments, and any other task that it is compared with."""


def table(header, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def agents_table():
    def row(name, agent):
        summary, supports = agent.__doc__.partition(". ")[0].partition(".\n")[0].rstrip("."), agent.supports
        refused = ", ".join(f"`{option}`" for option in supports.refuses)
        return [f"`{name}`", " ".join(summary.split()), supports.learns_from, supports.actions, refused]

    return table(["Agent", "What it is", "Learns from", "Actions", "Refuses"], [row(*x) for x in AGENTS.items()])


def resolved(name, task, options):
    """The settings that an agent's first `fit` would give it, as text; or None if it cannot take the task."""
    kind, options = AGENTS[name], dict(options)
    budget, log = options.pop("steps", 100_000), None
    if not kind.supports.takes(task.action) or not options.keys() <= kind.__signature__.parameters.keys():
        return None
    if options.keys() & kind.supports.refuses.keys() or (kind.supports.clones and task.game):
        return None
    rows = rl.Log.from_arrays(*(np.stack([space.sample()] * 10) for space in (task.observation, task.action)))
    if kind.supports.clones:  # It always starts from a log.
        log = Transitions.of(rows, task)
    kind = type("Documented", (kind,), {"budget": budget})
    agent = kind(**options | ({"demonstrations": rows} if name == "GAIL" else {}))
    settings = defaults.resolve(agent, defaults.Task(task, agent.settings, agent.arguments, budget, log))
    return {argument: text_of(x) for argument, x in settings.as_dict().items() if argument not in options}


def text_of(value):
    if isinstance(value, rl.Log):
        return "required"
    if isinstance(value, rl.RewardStream | rl.AuxiliaryTask):
        return type(value).__name__
    if isinstance(value, tuple):
        return f"({','.join(map(text_of, value))}{',' if len(value) == 1 else ''})"
    return re.sub(r"\w+=| ", "", repr(value))


def usual(name):
    return resolved(name, CARTPOLE, {}) or resolved(name, PENDULUM, {})


def defaults_table():
    holders = defaultdict(lambda: defaultdict(list))
    for name in AGENTS:
        for argument, value in usual(name).items():
            holders[argument][f"`{value}`"].append(name)

    def cell(groups):
        (commonest, _), *others = sorted(groups.items(), key=lambda group: -len(group[1]))
        return "; ".join([commonest, *(f"{value} on {', '.join(names)}" for value, names in others)])

    return table(["Argument", "Default"], [[f"`{name}`", cell(holders[name])] for name in sorted(holders)])


def changes_table():
    def cell(task, options, base=None):
        found = {name: settings for name in AGENTS if (settings := resolved(name, task, options))}
        holders = defaultdict(list)
        for name, settings in found.items():
            before = resolved(name, base, {}) if base else usual(name)
            for argument, value in sorted(settings.items() - before.items()):
                holders[argument, value].append(name)
        groups = defaultdict(list)
        for (argument, value), names in holders.items():
            is_shared = all(settings.get(argument, value) == value for settings in found.values()) and len(names) > 3
            groups["All" if is_shared else ", ".join(names)].append(f"`{argument}={value}`")
        return " ".join(f"**{names}:** {', '.join(groups[names])}." for names in sorted(groups))

    return table(["Task", "Changes"], [[name, cell(*task)] for name, task in TASKS.items()])


def profiles_list():
    return "".join(f"- `{name}`: {profile.description}\n" for name, profile in defaults.PROFILES.items())


def notebook(page):
    """The page's Python as code cells. Its sample outputs and its links to other pages are left out."""
    page = re.sub(r"^```text\n.*?^```\n|^!\[[^\n]*\n", "", page, flags=re.DOTALL | re.MULTILINE)
    pieces = re.split(r"^```python\n(.*?)^```\n", page, flags=re.DOTALL | re.MULTILINE)
    cells = [
        ("code", x) if i % 2 else ("markdown", re.sub(r"\[([^]]+)]\([^)]+\)", r"\1", x)) for i, x in enumerate(pieces)
    ]
    cells.insert(1, ("code", INSTALLING))
    extras = {"code": {"execution_count": None, "outputs": []}, "markdown": {}}
    cells = [{"cell_type": kind, "metadata": {}, "source": x.strip()} | extras[kind] for kind, x in cells if x.strip()]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    return json.dumps({"nbformat": 4, "nbformat_minor": 4, "metadata": kernel, "cells": cells}, indent=1) + "\n"


def filled(path, **texts):
    page = path.read_text()
    for name, text in texts.items():
        start, rest = page.split(mark := f"<!-- generated: {name} -->\n")
        page = f"{start}{mark}\n{text}\n{rest[rest.index('<!-- end -->') :]}"
    return {path: page}


def generated():
    """Each file, and the text that it should have."""
    pages = filled(DOCS / "agents.md", agents=agents_table())
    pages |= filled(DOCS / "defaults.md", defaults=defaults_table(), changes=changes_table(), profiles=profiles_list())
    return pages | {DOCS / "tutorial.ipynb": notebook((DOCS / "tutorial.md").read_text())}


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text)
