"""How TensorFlow is imported. It reads these settings once, so a user's own earlier import keeps its own."""

import gc
import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# oneDNN is the fastest CPU path for convolutions, and is off by default on some processors.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")


def import_tensorflow() -> None:
    if "tensorflow" in sys.modules:
        return
    with garbage_collection_paused(), _missing_backend_named():
        # Imported after TensorFlow, it loads all of its own parts at once, which takes a second.
        importlib.import_module("tensorflow_probability")
        # TensorFlow's C++ writes to stderr before it reads its log level. `TF_CPP_MIN_LOG_LEVEL=0` shows all.
        with stderr_hidden() if os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "3" else nullcontext():
            importlib.import_module("tensorflow")
        importlib.import_module("keras")
        importlib.import_module("tensorflow_probability.python.distributions")
        if not gc.get_freeze_count():  # This moves all objects to the oldest generation, without searching them.
            gc.freeze()
            gc.unfreeze()


def wrong_backend(backend: str) -> ImportError:
    return ImportError(
        f"tfagents_lite needs Keras's TensorFlow backend, but Keras is set to {backend!r}: "
        "set KERAS_BACKEND=tensorflow before Keras is imported."
    )


@contextmanager
def garbage_collection_paused() -> Iterator[None]:
    """Importing and tracing make a million objects that stay, and searching them again and again takes seconds."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def stderr_hidden() -> Iterator[None]:
    """Hides what C++ writes too, which `contextlib.redirect_stderr` would not."""
    sys.stderr.flush()
    stderr = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


@contextmanager
def _missing_backend_named() -> Iterator[None]:
    """Keras's own error would have the user install a backend that agents cannot use."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "jax", "openvino"):
            raise
        raise wrong_backend(os.environ.get("KERAS_BACKEND") or error.name) from None
