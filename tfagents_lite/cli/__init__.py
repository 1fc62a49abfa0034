"""The `tfagents-lite` command.

Each subcommand is a module with `add_arguments(parser)` and `run(options)`. None imports TensorFlow before
`run`, so that `--help` and mistakes in the command answer at once.
"""

import argparse
import signal
import sys
import warnings
from collections.abc import Sequence

import tfagents_lite
from tfagents_lite.cli import console, evaluate, export, play, plot, serve, train
from tfagents_lite.startup import import_tensorflow

__all__ = ["main"]

_COMMANDS = {"train": train, "evaluate": evaluate, "play": play, "plot": plot, "export": export, "serve": serve}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit code."""
    options = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = console.show_warning
            if options.command == "serve":
                import_tensorflow()
            return _COMMANDS[options.command].run(options) or 0
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    except Exception as error:
        if not console.is_refusal(error):
            raise
        print(f"error: {console.sentence(error)}", file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tfagents-lite",
        description="Reinforcement learning for TensorFlow and Keras.",
        epilog="Start with: tfagents-lite train ppo CartPole-v1",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {tfagents_lite.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    return parser
