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
from tfagents_lite.cli import check, compare, console, evaluate, export, play, plot, rollback, serve, train
from tfagents_lite.startup import import_tensorflow

__all__ = ["main"]

_COMMANDS = (check, train, evaluate, compare, play, plot, export, serve, rollback)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit code."""
    options = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = console.show_warning
            if options.command == "serve":
                import_tensorflow()
            return options.run_command(options) or 0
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
    for module in _COMMANDS:
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(module.__name__.rpartition(".")[2], help=summary, description=summary)
        command.set_defaults(run_command=module.run)
        module.add_arguments(command)
    return parser
