"""Write a saved agent's policy for deployment."""

import argparse

from tfagents_lite.cli.options import add_run, agent_file, load_agent
from tfagents_lite.cli.run_folder import RunFolder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument(
        "--out", metavar="PATH", help="the folder of versions, or the file for litert and onnx. Default: in the run"
    )
    parser.add_argument(
        "--format", choices=["saved_model", "litert", "onnx"], default="saved_model", help="default: %(default)s"
    )


def run(options: argparse.Namespace) -> None:
    folder = RunFolder(agent_file(options.run).parent)
    out = options.out or (folder.export if options.format == "saved_model" else folder.path)
    print(load_agent(options.run).export(out, format=options.format))
