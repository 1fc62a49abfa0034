"""MkDocs hooks: the reference from docstrings, and a page for each source file that the manual links to."""

import re
from pathlib import Path

from mkdocs.structure.files import File

import tfagents_lite as rl

ROOT = Path(__file__).parents[1]
SOURCE_LINK = re.compile(r"\]\(\.\./([^)]+\.(py|toml))\)")


def on_files(files, config):
    names = rl._PUBLIC | {"Live": "sources.live.live"}
    options = {"Live": "    options: {inherited_members: true}\n"}  # Its base has `close` and `expired`.
    entries = "".join(
        f"::: tfagents_lite.{names[name]}.{name}\n{options.get(name, '')}\n" for name in sorted(names, key=str.lower)
    )
    pages = {
        "reference.md": f"# Docstrings\n\nEach name is `rl.NAME`, but for `Live`, which `online` returns.\n\n{entries}"
    }
    for page in (ROOT / "docs").glob("*.md"):
        for path, language in SOURCE_LINK.findall(page.read_text()):
            pages[f"source/{path}.md"] = f"# {path}\n\n```{language}\n{(ROOT / path).read_text()}```\n"
    for path, text in pages.items():
        files.append(File.generated(config, path, content=text))
    return files


def on_page_markdown(markdown, **_):
    return SOURCE_LINK.sub(r"](source/\1.md)", markdown)
