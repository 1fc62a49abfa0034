"""Export, the embedded server and its client. Names load on first use: a REST client needs no TensorFlow."""

import importlib
from typing import Any

_PUBLIC = {"Client": "client", "Server": "server", "rollback": "versions"}

__all__ = [*_PUBLIC]


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_PUBLIC[name]}"), name)
