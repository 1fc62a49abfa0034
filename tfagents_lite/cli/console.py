"""What reaches the terminal: our own sentences, and tracebacks only for faults in code."""

import sys
import traceback
from typing import Any

_REFUSALS = (ValueError, TypeError, ImportError, FloatingPointError, MemoryError, RuntimeError)
_LIBRARIES = {"tfagents_lite", "tensorflow", "keras", "h5py", "filelock", "matplotlib", "PIL", "imageio"}


def is_refusal(error: Exception) -> bool:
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


def sentence(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else f"{error.strerror}."
    return str(error)


def show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)
