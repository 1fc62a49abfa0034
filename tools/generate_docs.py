"""Writes what the manual takes from elsewhere: the tables of agents, and the tutorial as a notebook."""

import json
import re
from collections import defaultdict
from pathlib import Path

import tfagents_lite as rl

DOCS = Path(__file__).parents[1] / "docs"
AGENTS = {name: getattr(rl, name) for name in sorted(rl._ALGORITHMS)}
INSTALLING = """# On Colab, first upload the project's wheel, which `pip wheel --no-deps .` makes.
from pathlib import Path

for wheel in Path().glob("tfagents_lite-*.whl"):
    get_ipython().run_line_magic("pip", f'install --quiet "{wheel}[serve]"')"""


def table(header, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def agents_table():
    def row(name, agent):
        summary, supports = agent.__doc__.partition(". ")[0].partition(".\n")[0].rstrip("."), agent.supports
        refused = ", ".join(f"`{option}`" for option in supports.refuses)
        return [f"`{name}`", " ".join(summary.split()), supports.learns_from, supports.actions, refused]

    return table(["Agent", "What it is", "Learns from", "Actions", "Refuses"], [row(*x) for x in AGENTS.items()])


def defaults_table():
    holders = defaultdict(lambda: defaultdict(list))
    for name, agent in AGENTS.items():
        for argument in agent.__signature__.parameters.values():
            default = "required" if argument.default is argument.empty else f"`{argument.default!r}`"
            holders[argument.name][default].append(name)

    def cell(groups):
        (usual, most), *others = sorted(groups.items(), key=lambda group: -len(group[1]))
        is_shared = sum(map(len, groups.values())) == len(AGENTS)
        first = usual if is_shared else f"{usual} on {', '.join(most)}"
        return "; ".join([first, *(f"{value} on {', '.join(names)}" for value, names in others)])

    return table(["Argument", "Default"], [[f"`{name}`", cell(holders[name])] for name in sorted(holders)])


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


def generated():
    """Each file, and the text that it should have."""
    page = (DOCS / "agents.md").read_text()
    for name, text in {"agents": agents_table(), "defaults": defaults_table()}.items():
        start, rest = page.split(mark := f"<!-- generated: {name} -->\n")
        page = f"{start}{mark}\n{text}\n{rest[rest.index('<!-- end -->') :]}"
    return {DOCS / "agents.md": page, DOCS / "tutorial.ipynb": notebook((DOCS / "tutorial.md").read_text())}


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text)
