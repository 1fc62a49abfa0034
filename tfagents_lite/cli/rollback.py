"""Publish an earlier exported version again, under the next number."""

import argparse

from tfagents_lite.cli.options import add_compatible, whole
from tfagents_lite.serving.versions import rollback


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", help="a folder of exported versions, or a run folder")
    parser.add_argument("--to", metavar="N", type=whole(0), help="default: the version before the one that is live")
    add_compatible(parser)


def run(options: argparse.Namespace) -> None:
    print(rollback(options.directory, options.to, compatible=options.compatible))
