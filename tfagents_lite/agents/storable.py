"""How Keras saves, loads and copies an agent."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self
from unittest import mock

import keras
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.agents import format_1, on_logs, overrides, replay_files, saving
from tfagents_lite.agents.parts import own_classes
from tfagents_lite.agents.state import AgentState
from tfagents_lite.learning.learner import Learner
from tfagents_lite.logs.columns import Columns
from tfagents_lite.logs.log import Log
from tfagents_lite.runners.program import LogProgram
from tfagents_lite.spaces import EnvSpaces


class Storable(keras.Model):
    """The methods that Keras calls, so that its own loaders and callbacks work on an agent."""

    settings: Any
    _state: AgentState
    _learner: Learner

    def _build_for(self, env_spaces: EnvSpaces) -> None:
        raise NotImplementedError

    def get_config(self) -> dict[str, Any]:
        # A built agent stores its defaults too, so that it loads the same after they change.
        arguments = self.settings.as_dict() if self.built else self._state.arguments
        return {"format_version": saving.FORMAT_VERSION, **keras.saving.serialize_keras_object(arguments)}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        config = dict(config)
        saving.check_version(version := config.pop("format_version", saving.FORMAT_VERSION))
        saved = {name: keras.saving.deserialize_keras_object(value, custom_objects) for name, value in config.items()}
        agent = cls(**cls._arguments_at_load(saved))
        agent._state.config_version = version
        return agent

    @classmethod
    def _arguments_at_load(cls, saved: dict[str, Any]) -> dict[str, Any]:
        return overrides.changed(saved)

    def _finish_loading(self, config: dict[str, Any], changed: dict[str, Any], log: Any) -> None:
        """What `rl.load`'s arguments ask for beyond the settings."""
        if changed.get("seed") is not None:
            self._state.context.key.assign(self.settings.seed)
        if "gamma" in changed and self.built:
            self._learner.follow_gamma(config["gamma"])
        if log is not None:
            self._state.lacks_log = False
        if log is not None and log is not False:
            on_logs.program_for(self, checks.instance(Log, "an rl.Log, or False")("log", log), None)

    def get_build_config(self) -> dict[str, Any] | None:
        if not self.built:
            return None
        state, config = self._state, self._learner.env_spaces.to_json()
        logs: dict[str, Any] = {"columns": state.columns and state.columns.to_json(), "logs": state.log_prints}
        logs["lacks_log"] = state.lacks_log or isinstance(state.program, LogProgram)
        return config | {"dtype_policy": self._learner.dtype_policy.name} | (logs if state.log_prints else {})

    def build_from_config(self, config: dict[str, Any]) -> None:
        if self._state.config_version == 1:
            self._state.arguments = format_1.settings(type(self.settings), config) | self._state.arguments
        self._state.columns = Columns.from_json(config["columns"]) if config.get("columns") else None
        self._state.log_prints = list(config.get("logs", ()))
        self._state.lacks_log = config.get("lacks_log", False)
        usual = keras.config.dtype_policy()
        keras.config.set_dtype_policy(config.get("dtype_policy", usual))
        try:
            self._build_for(EnvSpaces.from_json(config))
        finally:
            keras.config.set_dtype_policy(usual)

    def save_own_variables(self, store: Any) -> None:
        self._state.write(store)
        self._show_keras_only_its_parts()

    def load_own_variables(self, store: Any) -> None:
        try:
            self._state.read(store)
        finally:
            self._show_keras_only_its_parts()

    def load_assets(self, dir_path: str) -> None:
        if self._state.training:
            self._state.training.restore_replay(replay_files.read(Path(dir_path)))

    def _show_keras_only_its_parts(self) -> None:
        """After an agent's own variables, Keras saves or loads each attribute that `dir` lists, under its name."""
        self._state.listing = list(self._state.left_to_keras)

    def __dir__(self) -> Iterable[str]:
        listing, self._state.listing = self._state.listing, None
        return super().__dir__() if listing is None else listing

    def __getattr__(self, name: str) -> Any:
        if name in getattr(vars(self).get("_state"), "left_to_keras", ()):
            return self._state.left_to_keras.pop(name)
        return object.__getattribute__(self, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced(replay=True)

    def _reduced(self, replay: bool) -> tuple[Any, ...]:
        """A function and its arguments, which make a copy in this process or another."""
        with self._state.updating, mock.patch.object(self._state, "saves_replay", replay):
            unpickle, arguments = super().__reduce__()[:2]
        given = [x for value in self.settings.as_dict().values() for x in tf.nest.flatten(value)]
        return saving.rebuild, (unpickle, arguments, own_classes([self, *given]))
