"""A checksum of all that an object holds, to tell whether it has changed."""

import functools
import mmap
import pickle
import random
import types
import zlib
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

CACHED_FUNCTION: Any = type(functools.cache(len))
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_FUNCTION_HOLDERS = {
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    functools.cached_property: ("func",),
    types.MethodType: ("__func__", "__self__"),
    types.CodeType: ("co_code", "co_consts", "co_names"),
}


class Fingerprint:
    """Of one value. Functions, classes and modules count by name, and sockets and the like by their type.

    Attributes:
        size: the bytes that were summed.
        code: the functions, classes and modules that it holds.
        generators: the random generators that it holds. Their states count only `with_randomness`.
        has_iterator: whether it holds one, such as a generator expression.
    """

    def __init__(self, value: Any, with_randomness: bool = False) -> None:
        self.checksum, self.has_iterator, self._with_randomness = 0, False, with_randomness
        self.size = 0
        self.code: list[Any] = []
        self.generators: list[Any] = []
        try:
            _Walk(self).dump(value)
        except Exception:  # It is too deep, a dead proxy, or being changed by another thread.
            self.checksum = -1

    def write(self, data: Any) -> None:
        data = data.raw() if isinstance(data, pickle.PickleBuffer) else data
        self.checksum, self.size = zlib.crc32(data, self.checksum), self.size + len(data)

    def parts_of(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, type | types.FunctionType | types.ModuleType | CACHED_FUNCTION):
            self.code.append(value)
            name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None)
            return name, value.__code__ if kind is types.FunctionType else None
        if kind in _FUNCTION_HOLDERS:
            return [getattr(value, name) for name in _FUNCTION_HOLDERS[kind]]
        if kind in _GENERATORS:
            self.generators.append(value)
            return _pickled_parts(value) if self._with_randomness else kind
        if issubclass(kind, gym.Space):  # Whether it has been sampled from says nothing about an env.
            self.generators.append(value.np_random)
            return kind, {name: x for name, x in vars(value).items() if name != "_np_random"}
        if issubclass(kind, gym.utils.EzPickle):  # Its pickle has only the constructor's arguments.
            return kind, vars(value)
        if any(str(base.__module__).startswith(("tensorflow.", "keras.")) for base in kind.__mro__):
            return kind, _numbers_in(value)
        if is_plain_iterator(value):
            self.has_iterator = True
            return kind
        return mapped_from_file(value) or _pickled_parts(value)


class _Walk(pickle.Pickler):
    """Pickle knows how to find all that an object holds. What it writes here is never loaded."""

    def __init__(self, fingerprint: Fingerprint) -> None:
        super().__init__(fingerprint, protocol=5)
        self._fingerprint = fingerprint

    def reducer_override(self, value: Any) -> Any:
        if value is object:
            return NotImplemented
        return object, (), [self._fingerprint.parts_of(value)]  # As state, so that the parts may refer back to it.


def _pickled_parts(value: Any) -> Any:
    try:
        parts = value.__reduce_ex__(5)
        return parts if isinstance(parts, str) else [list(x) if isinstance(x, Iterator) else x for x in parts]
    except Exception:
        return type(value), getattr(value, "__dict__", None)


def _numbers_in(value: Any) -> Any:
    """Of a model, a variable or a tensor; or the Python behind a `tf.function`."""
    try:
        return value.get_weights() if hasattr(value, "get_weights") else value.numpy()
    except Exception:
        return getattr(value, "python_function", None)


def is_plain_iterator(value: Any) -> bool:
    """Not a file or a database's cursor, which are iterators too."""
    return type(value).__module__ in ("builtins", "itertools", "_csv") and isinstance(value, Iterator)


def mapped_from_file(value: Any) -> Any:
    """For a NumPy memmap or a view of one, how to pickle it without its data. Otherwise None."""
    whole = value
    while isinstance(whole, np.ndarray) and not isinstance(whole.base, mmap.mmap):
        whole = whole.base
    if not isinstance(whole, np.memmap) or not whole.filename:
        return None
    file = whole.filename, np.uint8, whole.mode.replace("w", "r"), whole.offset, whole.nbytes
    return _map, (file, value.shape, value.dtype, value.ctypes.data - whole.ctypes.data, value.strides)


def _map(file: Any, shape: Any, dtype: Any, offset: int, strides: Any) -> np.ndarray:
    return np.ndarray(shape, dtype, np.memmap(*file), offset, strides)
