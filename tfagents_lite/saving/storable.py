"""How Keras saves, loads and copies an agent."""

import dataclasses
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.core.columns import Columns
from tfagents_lite.core.context import Context
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.journal.marks import Marks
from tfagents_lite.learning.trainer import Trainer
from tfagents_lite.runners.episodes import EpisodeWindow
from tfagents_lite.saving import archive, format_1, overrides
from tfagents_lite.saving.tensor_names import Names
from tfagents_lite.schedules import LEAST_BUDGET
from tfagents_lite.sources.source import Spec
from tfagents_lite.system import private

_WEIGHTS, _REPLAY, _EVER_LEGAL = "weights.", "replay.", "ever_legal"


@dataclasses.dataclass
class _LeftToKeras:
    """While a file is written or read: the user's layers that Keras is yet to go through, by their folder."""

    layers: dict[str, keras.Layer]
    is_listed: bool = False


class Storable(keras.Model):
    """What is saved of an agent, and the methods that Keras calls, so that its own loaders and callbacks work.

    Keras takes the contents of any dict, list or set among the attributes for the agent's layers. So there are none.
    """

    def __init__(self, name: str, settings: Any, arguments: dict[str, Any], seed: int) -> None:
        super().__init__(name=name)
        self.settings = settings
        """All arguments. Those that depend on the task are filled in at the first `fit`."""
        self.arguments: Mapping[str, Any] = MappingProxyType(arguments)
        """As the user gave them."""
        self.columns: Columns | None = None
        """Those of the table that it learnt from, if any."""
        self.saves_rows = False
        """True while it writes a file or a copy that is to hold the user's data."""
        self._context, self._episodes = Context(seed), EpisodeWindow()
        self._trainer: Trainer
        self._log_fingerprints: frozenset[str] = frozenset()
        self._marks = Marks()
        """How far it has learnt in each journal. They are saved with the weights, which they describe."""
        self._last_fit_was_on_log = self._wants_its_log = False
        self._guide_fingerprint: str | None = None
        """Of the log that it was told to start from."""
        self._updating = threading.RLock()
        """Held through an update in the background, so that a save does not catch half of one."""
        self._config_version = archive.FORMAT_VERSION
        self._left_to_keras = _LeftToKeras({}, is_listed=True)
        self.built = False

    def _build(self, spec: Spec) -> None:
        raise NotImplementedError

    def _follow(self, kind: str | None, fingerprint: str | None = None) -> None:
        raise NotImplementedError

    def get_config(self) -> dict[str, Any]:
        # A built agent stores its defaults too, so that it loads the same after they change.
        arguments = self.settings.as_dict() if self.built else dict(self.arguments)
        return {"format_version": archive.FORMAT_VERSION, **keras.saving.serialize_keras_object(arguments)}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        config = dict(config)
        archive.check_version(version := config.pop("format_version", archive.FORMAT_VERSION))
        saved = {name: keras.saving.deserialize_keras_object(value, custom_objects) for name, value in config.items()}
        agent = cls(**cls.arguments_at_load(saved))
        agent._config_version = version
        return agent

    @classmethod
    def arguments_at_load(cls, saved: dict[str, Any]) -> dict[str, Any]:
        return overrides.changed(saved)

    def get_build_config(self) -> dict[str, Any] | None:
        if not self.built:
            return None
        learner = self._trainer.learner
        config = learner.env_spaces.to_json() | {"dtype_policy": learner.dtype_policy.name}
        if learner.guide:
            config["guide"] = [learner.guide.kind, self._guide_fingerprint]
        if self._log_fingerprints:
            config["columns"] = self.columns and self.columns.to_json()
            config["logs"], config["lacks_log"] = sorted(self._log_fingerprints), self._wants_its_log
            config["fresh_from_log"] = self._last_fit_was_on_log
        return config

    def build_from_config(self, config: dict[str, Any]) -> None:
        if self._config_version == 1:
            self.arguments = MappingProxyType(format_1.settings(type(self.settings), config) | dict(self.arguments))
        # A file from before there was a choice has the Nature CNN.
        self.arguments = MappingProxyType({"cnn": "nature"} | dict(self.arguments))
        self._log_fingerprints = frozenset(config.get("logs", ()))
        self._wants_its_log = config.get("lacks_log", False)
        self._last_fit_was_on_log = config.get("fresh_from_log", self._wants_its_log)
        columns = Columns.from_json(config["columns"]) if config.get("columns") else None
        usual = keras.config.dtype_policy()
        keras.config.set_dtype_policy(config.get("dtype_policy", usual))
        try:
            self._build(Spec(EnvSpaces.from_json(config), columns=columns))
            if "guide" in config:
                self._follow(*config["guide"])
        finally:
            keras.config.set_dtype_policy(usual)

    def save_own_variables(self, store: Any) -> None:
        store["format_version"] = archive.FORMAT_VERSION
        for name, variable in self._counters().items():
            store[name] = variable.numpy()
        self._marks.store(store)
        layers = self._pretrained()
        if self.built:
            names = Names(self._trainer.learner)
            for name, variable in names.variables.items():
                store[_WEIGHTS + name] = variable.numpy()
            if (ever_legal := self._trainer.learner.ever_legal).size:
                store[_EVER_LEGAL] = ever_legal.seen.numpy()
            layers = names.user_parts
        self._left_to_keras = _LeftToKeras(layers)

    def load_own_variables(self, store: Any) -> None:
        self._left_to_keras, keys = _LeftToKeras({}), list(store.keys())
        if not self._counters().keys() - {"budget"} <= set(keys):
            raise ValueError("These weights are not a tfagents_lite agent's.")
        archive.check_version(version := int(store["format_version"][()]) if "format_version" in keys else 1)

        def arrays(prefix: str) -> dict[str, Any]:
            return {key.removeprefix(prefix): store[key][()] for key in keys if key.startswith(prefix)}

        if not self.built:
            self._left_to_keras.layers = self._pretrained() if version > 1 else {}
        elif version == 1:
            self._left_to_keras.layers = format_1.readers(self._trainer.learner)
        else:
            names = Names(self._trainer.learner)
            names.assign((names.added_in_format_3() if version == 2 else {}) | arrays(_WEIGHTS))
            self._left_to_keras.layers = names.user_parts
        for name, variable in self._counters().items():
            variable.assign(store[name][()] if version > 1 or name != "budget" else LEAST_BUDGET)
        self._marks.restore(store)
        if self.built:
            # Added to the agent's own, so that a callback which loads earlier weights does not undo any.
            ever_legal = self._trainer.learner.ever_legal
            ever_legal.add(store[_EVER_LEGAL][()] if _EVER_LEGAL in keys else np.ones(ever_legal.size, bool))
            # Format 1 kept a replay among the weights.
            self._trainer.restore_replay({format_1.replay_name(name): x for name, x in arrays(_REPLAY).items()})

    def load_assets(self, dir_path: str) -> None:
        if self.built:
            self._trainer.restore_replay(archive.read_replay(Path(dir_path)))

    def __dir__(self) -> Iterable[str]:
        """After an agent's own variables, Keras saves or loads each attribute that `dir` lists, under its name.

        It has no other hook for that, and would write every weight again, placed by class and position.
        """
        if self._left_to_keras.is_listed:
            return super().__dir__()
        self._left_to_keras.is_listed = True
        return list(self._left_to_keras.layers)

    def __getattr__(self, name: str) -> Any:
        if (left := vars(self).get("_left_to_keras")) and name in left.layers:
            return left.layers.pop(name)
        return object.__getattribute__(self, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced(with_rows=True)

    def _reduced(self, with_rows: bool) -> tuple[Any, ...]:
        """A function and its arguments, which make a copy in this process or another."""
        with self._saving(with_rows) as replay:
            unpickle, arguments = super().__reduce__()[:2]
            replay = {name: np.asarray(array) for name, array in replay.items()}
        given = [x for value in self.settings.as_dict().values() for x in tf.nest.flatten(value)]
        return archive.rebuild, (unpickle, arguments, own_classes([self, *given]), replay)

    @contextmanager
    def _saving(self, with_rows: bool) -> Iterator[dict[str, Any]]:
        """Yields the replay's arrays, if they are wanted."""
        with self._updating:
            self.saves_rows = with_rows
            try:
                yield self._trainer.replay_arrays() if with_rows and self.built else {}
            finally:
                self.saves_rows = False

    def _counters(self) -> dict[str, Any]:
        # Not weights, so that restoring the best weights does not turn back the clock.
        context, episodes = self._context, self._episodes
        clock = {"env_steps": context.env_steps, "draws": context.draws, "key": context.key, "budget": context.budget}
        return {**clock, "episode_count": episodes.count, "episodes": episodes.episodes}

    def _pretrained(self) -> dict[str, keras.Layer]:
        """Before the first `fit`, only an encoder or a cell that was built elsewhere has weights."""
        given = {"encoder": self.settings.encoder, "memory": self.settings.memory}
        return {name: x for name, x in given.items() if isinstance(x, keras.Layer) and x.built}


def own_classes(objects: Iterable[Any]) -> dict[str, Any]:
    """The classes and functions in `objects` that are not Keras's, as `custom_objects` for rebuilding them."""
    found = [*objects]
    found += [part for x in found if isinstance(x, keras.Layer) for part in private.layers_in(x)]
    found += [value for x in found if hasattr(x, "get_config") for value in vars(x).values()]
    kinds = [type(x) for x in found if hasattr(x, "get_config")]
    kinds += [x.activation for x in found if hasattr(getattr(x, "activation", None), "__name__")]
    return {keras.saving.get_registered_name(x): x for x in kinds if not x.__module__.startswith("keras.")}
