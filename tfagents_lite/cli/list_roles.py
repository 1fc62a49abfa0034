"""`--candidates` and `--sets`, which say what an observation's lists are for."""

import argparse
from contextlib import suppress
from typing import Any

from tfagents_lite.agents import argument_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    picked = "the list that the action picks from: a key of the observation, outer/inner, or true for all of it"
    parser.add_argument("--candidates", metavar="KEY", type=_name, help=picked)
    parser.add_argument("--sets", metavar="KEY", type=_name, nargs="+", help="other lists whose order means nothing")


def given(options: argparse.Namespace) -> dict[str, Any]:
    """As an agent's arguments."""
    return {name: value for name in ("candidates", "sets") if (value := getattr(options, name)) is not None}


def _name(word: str) -> Any:
    """A number is a place in a Tuple."""
    if word.lower() == "true":
        return True
    keys = [int(key) if key.isdecimal() else key for key in word.split("/")]
    # The text in a config.json is parsed again, so a key that is no plain word stays in a list.
    with suppress(ValueError):
        if [argument_text.plain("key", word)] == keys:
            return keys[0]
    return keys
