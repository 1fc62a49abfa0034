"""Tells whether what an env depends on has changed.

A `Fingerprint` is a checksum of all that one object holds. `Variables` has one for each variable outside an env that
its code names: globals, class attributes, closures and default arguments.
"""

import dis
import functools
import gc
import itertools
import mmap
import pickle
import random
import sys
import sysconfig
import types
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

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
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class Fingerprint:
    """The checksum of one value. Functions, classes and modules count by name, and sockets and the like by their type.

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
        if issubclass(kind, gym.Space):  # Whether it has been sampled from or printed says nothing about an env.
            self.generators.append(value.np_random)
            return kind, {name: x for name, x in vars(value).items() if not name.endswith(("_np_random", "_repr"))}
        if issubclass(kind, gym.utils.EzPickle):  # Its pickle has only the constructor's arguments.
            return kind, vars(value)
        if any(str(base.__module__).startswith(("tensorflow.", "keras.")) for base in kind.__mro__):
            return kind, _numbers_in(value)
        if _is_plain_iterator(value):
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


def _is_plain_iterator(value: Any) -> bool:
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


class Variable(NamedTuple):
    value: Any
    checksum: int
    assign: Callable[[Any], None] | None


class Variables:
    """A snapshot, found by following the names in the user's own code, and in the packages that `code` comes from.

    Attributes:
        named: each by a name that is the same in every process. Closures of one function share theirs.
        users: the names of those that are not in an installed package.
        records: the names of the user's lists that the code appends to and never reads.
        iterators: the names of the user's variables and cached functions that hold an iterator.
        caches: the functions with a `functools.cache`.
        imported: the modules that the code imports only when it runs.
    """

    def __init__(self, env: Any, code: Sequence[Any]) -> None:
        """`env` is an id or a function, and `code` has the classes and the specs of what it makes."""
        self.named: dict[str, list[Variable]] = defaultdict(list)
        self.users: set[str] = set()
        self.iterators: list[str] = []
        self.caches: list[Any] = []
        self.imported: set[str] = set()
        self._generators: dict[int, Any] = {}
        self._packages = {_package(x.__module__) for item in code for x in getattr(item, "__mro__", ())}
        self._names = _Names(set(), set(), set(), set(), set())
        self._seen: set[Any] = set()
        self._modules: list[types.ModuleType] = []
        self._waiting: list[Any] = []
        self._add("what the env's function holds", "__main__", "env", env, None)
        self._add("the env's class or spec", "__main__", "code", code, None)
        while self._waiting:
            while self._waiting:
                self._visit(self._waiting.pop())
            for module in self._modules:
                self._add_globals(vars(module), self._names.attributes)
        only_appended = self._names.appended - self._names.read
        lists = {name for name in self.users if all(type(x.value) is list for x in self.named[name])}
        self.records = {name for name in lists if name.rpartition(".")[2] in only_appended}

    def checksums(self) -> dict[str, list[int]]:
        """Of all but the `records`, which make no difference to the env."""
        return {name: [x.checksum for x in found] for name, found in self.named.items() if name not in self.records}

    def changed_since(self, checksums: dict[str, list[int]]) -> list[str]:
        """The names that `checksums` has too, with another value."""
        return [name for name, now in self.checksums().items() if checksums.get(name, now) != now]

    def seed(self, seed: int, apart: bool = True) -> None:
        """Seeds the global generators of `random` and NumPy, and those among the variables."""
        for index, generator in enumerate([random, np.random, *self._generators.values()]):
            own = int(np.random.SeedSequence([seed, index if apart else 0]).generate_state(1)[0])
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(own).state
            else:
                generator.seed(own)

    @contextmanager
    def seeded_alike(self) -> Iterator[None]:
        """Gives those generators a state that is the same in every process, and puts their own back afterwards."""
        generators = [random, np.random, *self._generators.values()]
        restorers = list(map(_restorer, generators))
        self.seed(0, apart=False)
        try:
            yield
        finally:
            for restore in restorers:
                restore()

    def _add(self, name: str, module: str, place: Any, value: Any, assign: Any) -> None:
        if place in self._seen:
            return
        self._seen.add(place)
        fingerprint = Fingerprint(value)
        self.named[name].append(Variable(value, fingerprint.checksum, assign))
        self._waiting += fingerprint.code
        self._generators |= {id(x): x for x in fingerprint.generators}
        if is_users(module):
            self.users.add(name)
            self.iterators += [name] if fingerprint.has_iterator else []

    def _visit(self, code: Any) -> None:
        module = code.__name__ if isinstance(code, types.ModuleType) else getattr(code, "__module__", None)
        if id(code) in self._seen:
            return
        self._seen.add(id(code))
        if isinstance(code, types.FunctionType):
            self._visit_function(code)
        elif not self._follows(module):
            return
        elif isinstance(code, types.ModuleType):
            self._modules.append(code)
        elif isinstance(code, CACHED_FUNCTION):
            self._visit_cache(code)
        else:
            self._waiting += code.__bases__
            for name, value in vars(code).items():
                if isinstance(value, types.FunctionType) or not name.startswith(("__", "_abc_")):
                    assign = functools.partial(setattr, code, name)
                    self._add(f"{module}.{code.__qualname__}.{name}", str(module), (id(code), name), value, assign)

    def _visit_function(self, function: types.FunctionType) -> None:
        module = str(function.__globals__.get("__name__"))
        title = f"{module}.{function.__code__.co_qualname}"
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if cell != types.CellType():  # It is not empty. A library's closure may hold the user's arguments.
                assign = functools.partial(setattr, cell, "cell_contents") if self._follows(module) else None
                self._add(f"{title}.{name}", module, id(cell), cell.cell_contents, assign)
        if not self._follows(module):
            return
        names = _names_in(function.__code__)
        for known, more in zip(self._names, names, strict=True):
            known.update(more)
        self._add_globals(function.__globals__, names.globals)
        for name in ("__defaults__", "__kwdefaults__"):
            if defaults := getattr(function, name):
                assign = functools.partial(setattr, function, name)
                self._add(f"{title}.{name}", module, (id(function), name), defaults, assign)
        for name, loaded in list(sys.modules.items()) if names.imports else ():
            if name.rpartition(".")[2] in names.imports and name != "__main__" and self._follows(name):
                self.imported.add(name)
                self._waiting.append(loaded)

    def _visit_cache(self, function: Any) -> None:
        self.caches.append(function)
        self._waiting += Fingerprint(function.__wrapped__).code
        held = gc.get_referents(function)  # A cache has no public way to show its results.
        results = itertools.chain(held, *(x.values() for x in held if type(x) is dict))
        if is_users(function.__module__) and any(map(_is_plain_iterator, results)):
            self.iterators.append(f"{function.__module__}.{function.__qualname__}()")

    def _add_globals(self, namespace: dict[str, Any], names: set[str]) -> None:
        module = str(namespace.get("__name__"))
        for name in sorted(names & namespace.keys()):
            if not name.startswith("__"):
                assign = functools.partial(namespace.__setitem__, name)
                self._add(f"{module}.{name}", module, (id(namespace), name), namespace[name], assign)

    def _follows(self, module: Any) -> bool:
        package = _package(module)
        if package == "gymnasium":  # Its envs have settings as globals, and the rest is machinery.
            return module.startswith("gymnasium.envs.") and module != "gymnasium.envs.registration"
        is_library = package == "tfagents_lite" or package in sys.stdlib_module_names
        return is_users(module) or (package in self._packages and not is_library)


def is_users(module: Any) -> bool:
    """Whether a module is neither Python's, ours nor an installed one."""
    if _package(module) == "tfagents_lite":
        return False
    if module == "__main__" or module not in sys.modules:  # Code that has come from another process has no module.
        return True
    attributes = getattr(sys.modules[module], "__dict__", {})
    path = str(attributes.get("__file__") or next(iter(attributes.get("__path__", ())), ""))
    return bool(path) and not (path.startswith(_STANDARD_LIBRARY) or "site-packages" in path or "dist-packages" in path)


def _package(module: Any) -> str:
    return str(module).partition(".")[0]


def _restorer(generator: Any) -> Callable[[], None]:
    if isinstance(generator, np.random.Generator):
        return functools.partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if hasattr(generator, "getstate"):
        return functools.partial(generator.setstate, generator.getstate())
    return functools.partial(generator.set_state, generator.get_state(legacy=False))


class _Names(NamedTuple):
    """The names that some code uses: `appended` where `.append` or `.extend` follows, and otherwise `read`."""

    globals: set[str]
    attributes: set[str]
    imports: set[str]
    appended: set[str]
    read: set[str]


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> _Names:
    names = _Names(set(), set(code.co_names), set(), set(), set())
    for instruction, following in itertools.pairwise(dis.get_instructions(code)):
        operation, name = instruction.opname, instruction.argval
        if operation.endswith(("_GLOBAL", "_NAME")) and not operation.startswith("IMPORT"):
            names.globals.add(name)
        if operation in ("IMPORT_NAME", "IMPORT_FROM"):
            names.imports.update(name.split("."))
        if operation in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_ATTR", "IMPORT_FROM"):
            (names.appended if following.argval in ("append", "extend") else names.read).add(name)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            for known, more in zip(names, _names_in(inner), strict=True):
                known.update(more)
    return names
