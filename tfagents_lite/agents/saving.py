"""The `.keras` file of an agent: Keras's own zip of JSON and HDF5, with a format version."""

import json
import os
import re
import weakref
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
from packaging.version import Version

import tfagents_lite
from tfagents_lite.agents import replay_files
from tfagents_lite.atomic import replacing

FORMAT_VERSION = 2

agent_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
"""Users' subclasses of `Agent`, by name, so that they load without being registered with Keras."""


def save(agent: keras.Model, path: str | os.PathLike[str], replay: dict[str, Any]) -> None:
    """Writes beside `path` and renames, so that a crash or a full disk leaves the old file whole."""
    path = Path(path)
    if path.suffix != ".keras":
        raise ValueError(f"An agent is saved as a .keras file, not as {path.name!r}. For serving, use export().")
    with replacing(path) as draft:
        keras.saving.save_model(agent, draft)
        replay_files.append(draft, replay)


def load(path: str | os.PathLike[str], custom_objects: dict[str, Any] | None = None) -> Any:
    """Loads a saved agent, ready to act or to go on training.

    Args:
        path: a `.keras` file that `agent.save` wrote.
        custom_objects: your own layers, streams, tasks and schedules by name, unless they are registered
            with `keras.saving.register_keras_serializable`.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            text = archive.read("config.json").decode()
            description = json.loads(text)
            damaged = archive.testzip()
    except (zipfile.BadZipFile, KeyError, ValueError) as error:
        raise ValueError(f"{path} is cut off, damaged or not a saved agent ({error}).") from None
    if damaged:
        raise ValueError(f"{path} is damaged: its {damaged} fails its checksum.")
    version = description.get("config", {}).get("format_version")
    if not isinstance(version, int):
        raise ValueError(f"{path} is a Keras model, but not a tfagents_lite agent.")
    check_version(version)
    for name in set(re.findall(r'"tfagents_lite>(\w+)"', text)):  # Importing a class registers it with Keras.
        getattr(tfagents_lite, name, None)
    try:
        return keras.saving.load_model(path, custom_objects={**agent_classes, **(custom_objects or {})}, compile=False)
    except TypeError as error:
        # Keras says which class it lacks in the middle of a dump of the whole config.
        if missing := re.search(r"Could not locate (?:class|function) '(\w+)'", str(error)):
            raise ValueError(
                f"{path} needs {missing[1]}: import the module that registers it with Keras, "
                f"or pass custom_objects={{{missing[1]!r}: {missing[1]}}} to rl.load."
            ) from None
        with zipfile.ZipFile(path) as archive:
            saved_by = json.loads(archive.read("metadata.json"))["keras_version"]
        if Version(saved_by) > Version(keras.__version__):
            raise ValueError(
                f"{path} holds layers from Keras {saved_by}, which {keras.__version__} cannot read: upgrade Keras."
            ) from None
        raise
    except ValueError as error:
        if "enable_unsafe_deserialization" in str(error):
            raise ValueError(
                f"{path} holds Python code, such as a Lambda layer, which loading would run. If you trust the "
                "file, call keras.config.enable_unsafe_deserialization() first. A layer class of your own avoids this."
            ) from None
        raise


def rebuild(unpickle: Callable[..., Any], arguments: tuple[Any, ...], custom_objects: dict[str, Any]) -> Any:
    """Makes an agent from what Keras's `__reduce__` gave, which names the user's classes but does not hold them."""
    with keras.saving.custom_object_scope(custom_objects):
        return unpickle(*arguments)


def check_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This agent was saved in format version {version}, which is newer than the {FORMAT_VERSION} that "
            f"tfagents_lite {tfagents_lite.__version__} reads: upgrade tfagents-lite."
        )
