"""The `tfagents-lite` command.

Nothing here imports TensorFlow before a command needs it, so that `--help` and mistakes answer at once.
"""

import signal
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Any

from tfagents_lite.cli.parser import build_parser

__all__ = ["main"]

_REFUSALS = (ValueError, TypeError, ImportError, FloatingPointError, MemoryError, RuntimeError)
_LIBRARIES = {"tfagents_lite", "tensorflow", "keras", "h5py", "filelock", "matplotlib", "PIL", "imageio"}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit code. A refusal is one sentence; only a fault in code has a traceback."""
    options = build_parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return options.command(options) or 0
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    except Exception as error:
        if not _is_refusal(error):
            raise
        print(f"error: {_sentence(error)}", file=sys.stderr)
        return 1


def _is_refusal(error: Exception) -> bool:
    """Whether the error is about the user's input or machine. One that passed through their env is not."""
    if type(error).__module__ == "gymnasium.error" and type(error).__name__ == "DependencyNotInstalled":
        return True
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames]
    if set(packages) - _LIBRARIES - sys.stdlib_module_names:
        return False
    on_purpose = (traceback.extract_tb(error.__traceback__)[-1].line or "").startswith("raise")
    return isinstance(error, OSError) or (
        isinstance(error, _REFUSALS) and packages[-1] == "tfagents_lite" and on_purpose
    )


def _sentence(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else f"{error.strerror}."
    return str(error)


def _show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)
