"""Write a saved agent's policy for deployment."""

import argparse
from pathlib import Path

from tfagents_lite.cli.options import add_run, agent_file, load_agent
from tfagents_lite.cli.run_folder import RunFolder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("--out", metavar="DIR", type=Path, help="default: export/ beside the agent")
    parser.add_argument(
        "--format", choices=["saved_model", "litert", "onnx"], default="saved_model", help="default: %(default)s"
    )


def run(options: argparse.Namespace) -> None:
    directory = options.out or RunFolder(agent_file(options.run).parent).export
    print(load_agent(options.run).export(directory, format=options.format))
