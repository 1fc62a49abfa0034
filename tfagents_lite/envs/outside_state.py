"""Notices an env that keeps state outside itself, which a copy in another process would not share."""

import dis
import random
import site
import sys
import sysconfig
import time
import types
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np

_THREADED = frozenset({"tensorflow", "keras", "torch", "jax", "jaxlib", "numba", "onnxruntime", "jpype", "ray"})
"""Their threads do not survive a fork."""
_SHARE_OF_TIME = 0.01
_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


class OutsideState:
    """The global random generators, and all that an env's factory and classes reach through their variables.

    Attributes:
        is_known: False if they or the env reach a library with threads, or what cannot be pickled, such as a socket.
    """

    def __init__(self, make: Callable[[], Any], env: gym.Env) -> None:
        layers = [env]
        while isinstance(layers[-1], gym.Wrapper):
            layers.append(layers[-1].env)
        self._roots = make, [type(layer) for layer in layers]
        self._packages = {_package(type(layer).__module__) for layer in layers} - {"gymnasium", "tfagents_lite"}
        self._first, self._next_look = self._fingerprint(self._roots), 0.0
        self.is_known = None not in (self._first, self._fingerprint(env))

    def has_changed(self) -> bool:
        started = time.perf_counter()
        changed = self._fingerprint(self._roots) != self._first
        self._next_look = started + (time.perf_counter() - started) / _SHARE_OF_TIME
        return changed

    def is_worth_a_look(self) -> bool:
        return time.perf_counter() >= self._next_look

    def _fingerprint(self, roots: Any) -> int | None:
        checksum = _Checksum()
        walk = _Walk(checksum, 5, checksum.write)
        walk.packages = self._packages
        try:
            walk.dump((roots, random.getstate(), np.random.get_state()))
        except Exception:
            return None
        return checksum.value


class _Checksum:
    value = 0

    def write(self, data: Any) -> None:
        self.value = zlib.crc32(data.raw() if hasattr(data, "raw") else data, self.value)


class _Walk(cloudpickle.Pickler):
    """Pickle knows how to find all that an object holds. What it writes here is never loaded."""

    packages: set[str]

    def reducer_override(self, value: Any) -> Any:
        is_code = isinstance(value, type | types.FunctionType)
        home = value.__name__ if isinstance(value, types.ModuleType) else (value if is_code else type(value)).__module__
        if _package(home) in _THREADED:
            raise TypeError(f"{home} has threads")
        if (is_code or isinstance(value, types.ModuleType)) and (_package(home) in self.packages or _is_users(home)):
            return object, (), list(_variables_of(value))  # As state, so that it may refer back to `value`.
        return super().reducer_override(value)


def _package(module: Any) -> str:
    return str(module).partition(".")[0]


def _is_users(module: str) -> bool:
    if module not in sys.modules or module == "__main__":
        return True
    file = getattr(sys.modules[module], "__file__", None)
    return bool(file) and not str(file).startswith(_INSTALLED) and _package(module) != "tfagents_lite"


def _variables_of(code: Any) -> Iterator[Any]:
    if isinstance(code, types.FunctionType):
        yield from (code.__globals__[name] for name in _names_in(code.__code__) if name in code.__globals__)
        yield from (cell.cell_contents for cell in code.__closure__ or ())
        yield code.__defaults__, code.__kwdefaults__
    yield getattr(code, "__bases__", ())
    for name, value in vars(code).items():
        if isinstance(value, types.FunctionType) or not name.startswith(("__", "_abc_")):
            yield value


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from (x.argval for x in dis.get_instructions(code) if x.opname.endswith("_GLOBAL"))
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names_in(inner)
