"""An env on its way to another process, with all that the script has set and a new interpreter would lack."""

import dataclasses
import functools
import importlib
import io
import pickle
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from tfagents_lite.copies.variables import CACHED_FUNCTION, Variables, is_users, mapped_from_file
from tfagents_lite.core import spaces
from tfagents_lite.reading.protocol import Protocol, Source
from tfagents_lite.reading.reader import find_mask

_MAKE_IT_THERE = "Make it in the env's __init__, or in a function with functools.cache."
Records = dict[str, list[Any]]
"""What was appended to each of the user's lists."""


class NotTheSameError(ValueError):
    """The env in another process is not, or no longer, the one that the script has."""

    def __str__(self) -> str:
        return (
            f"This env cannot run in other processes: {self.args[0]} "
            "Or leave processes and workers out, so that the envs stay in this one."
        )


@dataclasses.dataclass(frozen=True)
class Parcel:
    contents: bytes
    """One pickle, so that objects which are shared here are shared there."""
    unsent: dict[str, list[int]]
    """The checksums of the variables that cannot be pickled."""
    specs: list[bytes]
    imported: set[str]
    path: list[str]
    keras_settings: dict[str, Any]


class Original:
    """The script's side. `code` is as for `Variables`, and `more` is anything else that the other process needs."""

    def __init__(self, env: Any, code: Sequence[Any], more: Any = None) -> None:
        self._env, self._code = env, code
        variables = Variables(env, code)
        for name in variables.iterators:
            raise NotTheSameError(
                f"its copies draw from one iterator, in {name}, and each process would draw the same items. "
                "Choose an item with self.np_random instead."
            )
        self._checksums = variables.checksums()
        everything = variables if more is None else Variables((env, more), code)
        contents, unsent = _pack((env, more), code, everything)
        self.parcel = Parcel(
            contents,
            {name: checksums for name, checksums in self._checksums.items() if name in unsent},
            [packed for spec in gym.registry.values() if (packed := _pickled_or_none(_by_name(spec)))],
            everything.imported,
            list(sys.path),
            _keras_settings(),
        )

    def check_unchanged(self) -> None:
        variables = Variables(self._env, self._code)
        for name in variables.users.intersection(variables.changed_since(self._checksums)):
            raise NotTheSameError(
                f"{name} changes as the script runs, and they would not see that. Change it only between fits."
            )

    def take(self, records: Records) -> None:
        variables = Variables(self._env, self._code) if records else None
        for name, items in records.items():
            if not variables or len(variables.named[name]) != 1:
                raise _changed_there(name)
            variables.named[name][0].value.extend(items)


class Copy:
    """The other process's side.

    Attributes:
        env: as the script gave it, like `more`.
    """

    def __init__(self, parcel: Parcel) -> None:
        sys.path += [folder for folder in parcel.path if folder not in sys.path]
        specs = []
        for packed in parcel.specs:
            with suppress(Exception):  # If the env needs it, Gymnasium says that it is missing.
                specs.append(pickle.loads(packed))
        try:
            (self.env, self.more), self._code, values = pickle.loads(parcel.contents)
            for name in parcel.imported:
                importlib.import_module(name)
        except Exception as error:
            raise NotTheSameError(f"a new process cannot load it ({error!r}). Put its code in a module.") from error
        gym.registry.update({spec.id: spec for spec in specs})
        gym.registry.update({x.id: x for x in self._code if isinstance(x, EnvSpec)})
        for name, value in parcel.keras_settings.items() if "keras" in sys.modules else ():
            getattr(sys.modules["keras"].config, f"set_{name}")(value)
        self._assign(values)
        self._unsent = parcel.unsent
        self._checksums: dict[str, list[int]] | None = None
        variables = self.variables()
        self._lengths = {id(x.value): len(x.value) for name in variables.records for x in variables.named[name]}

    def variables(self) -> Variables:
        return Variables(self.env, self._code)

    def settle(self) -> None:
        """Takes the checksums that `changes` compares with. Call it after the env's first use, which may load data."""
        variables = self.variables()
        self._checksums = variables.checksums()
        for name in variables.users.intersection(variables.changed_since(self._unsent)):
            raise NotTheSameError(f"{name} cannot be pickled, and is not the same there. {_MAKE_IT_THERE}")

    def changes(self) -> Records:
        """What the env has recorded since the last call. Any other change since `settle` is an error."""
        if self._checksums is None:
            self.settle()
        variables, records = self.variables(), Records()
        for name in variables.users.intersection(variables.changed_since(self._checksums or {})):
            raise _changed_there(name)
        for name in variables.records:
            for items, *_ in variables.named[name]:
                if new := items[self._lengths.get(id(items), 0) :]:
                    records.setdefault(name, []).extend(new)
                self._lengths[id(items)] = len(items)
        return records

    def _assign(self, values: dict[str, tuple[Any, int]]) -> None:
        """Leaves alone what importing has made the same. A new value may lead to more variables."""
        waiting = dict(values)
        while due := waiting.keys() & (variables := Variables((self.env, self.more), self._code)).named.keys():
            for name in due:
                value, checksum = waiting.pop(name)
                for variable in variables.named[name]:
                    if variable.assign and variable.checksum != checksum:
                        variable.assign(value)
        for function in variables.caches:
            function.cache_clear()


class Share:
    """The envs that one of `fit`'s other processes steps.

    Each result is pickled at once, since an env may reuse its arrays. Of an info, only `keys` keep their values.
    """

    def __init__(self) -> None:
        self._envs: dict[int, Any] = {}
        self._source, self._trial = Source(), ExitStack()
        self._protocol = Protocol(self._source)

    def unpack(self, parcel: Parcel, keys: Collection[str], masked: bool) -> None:
        self._copy, self._keys, self._masked = Copy(parcel), keys, masked

    def seed(self, seed: int | None) -> None:
        """Of the generators outside the envs. With None they are as in the script's own replay."""
        self._source.step = 0
        if seed is None:
            self._trial.enter_context(self._copy.variables().seeded_alike())
        else:
            self._trial.close()
            self._copy.variables().seed(seed)

    def make(self, index: int) -> tuple[Any, Any]:
        env = self._envs[index] = self._copy.env()
        return env.observation_space, env.action_space

    def reset(self, seed: int | None) -> dict[int, list[bytes]]:
        return {index: [self._reset(index, None if seed is None else seed + index)] for index in self._envs}

    def step(self, actions: dict[int, Any], hold_after_end: bool) -> dict[int, list[bytes]]:
        """For each env the result of its step, and of the reset that follows an ending."""
        self._source.step += 1
        results = {}
        for index, action in actions.items():
            result = self._protocol.step(self._envs[index].step, action, index)
            results[index] = [self._packed(index, result)]
            if (result[2] or result[3]) and not hold_after_end:
                results[index].append(self._reset(index, None))
        return results

    def run_on_first(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self._envs[min(self._envs)], *arguments)

    def changes(self) -> Records:
        return self._copy.changes()

    def close_one(self, index: int) -> None:
        if index in self._envs:
            self._envs.pop(index).close()

    def close(self) -> None:
        with ExitStack() as closing:
            for index in self._envs:
                closing.callback(self.close_one, index)

    def _reset(self, index: int, seed: int | None) -> bytes:
        return self._packed(index, self._protocol.reset(self._envs[index].reset, index, seed=seed))

    def _packed(self, index: int, result: tuple[Any, ...]) -> bytes:
        *values, info = result
        kept = {key: value if key in self._keys else None for key, value in info.items()}
        if self._masked:
            kept[spaces.MASK_KEY] = find_mask(self._envs[index], info)
        return pickle.dumps((*values, kept))


def _keras_settings() -> dict[str, Any]:
    from keras import config

    plain = {name: getattr(config, name)() for name in ("floatx", "epsilon", "image_data_format")}
    return plain | {"dtype_policy": config.dtype_policy().name}


def _changed_there(name: str) -> NotTheSameError:
    return NotTheSameError(
        f"it changes {name}, which neither the script nor its other copies would see. Keep that in the env itself, "
        "or pass it out through info_metrics."
    )


def code_of(layers: Sequence[Any]) -> list[Any]:
    """The classes of an env and its wrappers, and the specs that it was registered with."""
    ids = {spec.id for layer in layers if isinstance(spec := vars(layer).get("spec"), EnvSpec)}
    return [*dict.fromkeys(map(type, layers)), *(_resolved(gym.registry[x]) for x in sorted(ids & gym.registry.keys()))]


def _resolved(spec: EnvSpec) -> EnvSpec:
    """With the user's own entry point in place of its name, which in a script no other process can import."""
    module = spec.entry_point.partition(":")[0] if isinstance(spec.entry_point, str) else None
    if module in sys.modules and is_users(module):
        creator: Any = load_env_creator(str(spec.entry_point))
        return dataclasses.replace(spec, entry_point=creator)
    return spec


def _by_name(spec: EnvSpec) -> EnvSpec:
    """With its entry point as a name, if it has one, so that a process imports only the envs that it makes."""
    module, name = (getattr(spec.entry_point, key, "") for key in ("__module__", "__qualname__"))
    if name and module != "__main__" and getattr(sys.modules.get(module), name, None) is spec.entry_point:
        return dataclasses.replace(spec, entry_point=f"{module}:{name}")
    return spec


def _pack(given: Any, code: Sequence[Any], variables: Variables) -> tuple[bytes, list[str]]:
    """The pickle, and the names of the variables that it lacks."""
    single = {name: found[0] for name, found in variables.named.items() if len(found) == 1}
    values = {name: (x.value, x.checksum) for name, x in single.items() if x.assign and name not in variables.records}
    if packed := _pickled_or_none((given, code, values)):
        return packed, []
    # A module makes its own lock or connection when the other process imports it.
    unfit = [name for name, value in values.items() if not _pickled_or_none(value)]
    try:
        rest = {name: value for name, value in values.items() if name not in unfit}
        return _pickled((given, [x for x in code if _pickled_or_none(x)], rest)), unfit
    except Exception as error:
        name = next((name for name in unfit if not callable(values[name][0])), "something that it holds")
        raise NotTheSameError(f"{name} cannot be pickled ({error}). {_MAKE_IT_THERE}") from None


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CACHED_FUNCTION) and (value.__module__ == "__main__" or "<" in value.__qualname__):
            return _with_empty_cache, (value.__wrapped__, value.cache_parameters())
        return mapped_from_file(value) or super().reducer_override(value)


def _with_empty_cache(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _pickled(value: Any) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _pickled_or_none(value: Any) -> bytes | None:
    try:
        return _pickled(value)
    except Exception:
        return None
