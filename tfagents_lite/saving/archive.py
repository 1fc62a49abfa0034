"""The `.keras` file of an agent: Keras's own zip of JSON and HDF5, with a format version."""

import json
import os
import re
import tempfile
import weakref
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
from packaging.version import Version

import tfagents_lite
from tfagents_lite.replay.tables import Head
from tfagents_lite.saving import overrides
from tfagents_lite.system.atomic import replacing

FORMAT_VERSION = 3
_REPLAY_FOLDER = "replay"
"""Among the assets. Among the weights, Keras would hold a copy in memory, and HDF5 crashes if the disk fills up."""

agent_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
"""Users' subclasses of `Agent`, by name, so that they load without being registered with Keras."""


def save(agent: keras.Model, path: str | os.PathLike[str], replay: dict[str, Any]) -> None:
    """Writes beside `path` and renames, so that a crash or a full disk leaves the old file whole."""
    path = Path(path)
    if path.suffix != ".keras":
        raise ValueError(f"An agent is saved as a .keras file, not as {path.name!r}. For serving, use export().")
    with replacing(path) as draft:
        keras.saving.save_model(agent, draft)
        _append_replay(draft, replay)


def _append_replay(path: Path, arrays: dict[str, Any]) -> None:
    with zipfile.ZipFile(path, "a") as archive:
        for name, array in arrays.items():
            with archive.open(f"assets/{_REPLAY_FOLDER}/{name}.npy", "w", force_zip64=True) as file:
                header = {"descr": np.dtype(array.dtype).str, "fortran_order": False, "shape": array.shape}
                np.lib.format.write_array_header_1_0(file, header)
                for piece in array.pieces() if isinstance(array, Head) else [array]:
                    file.write(piece.tobytes())


def read_replay(assets: Path) -> dict[str, np.ndarray]:
    """From the folder to which Keras has unpacked the assets. The arrays stay on the disk."""
    return {file.stem: np.load(file, mmap_mode="r") for file in (assets / _REPLAY_FOLDER).glob("*.npy")}


def load(
    path: str | os.PathLike[str], custom_objects: dict[str, Any] | None = None, *, log: Any = None, **arguments: Any
) -> Any:
    """Loads a saved agent, ready to act or to go on training.

    Args:
        path: a `.keras` file that `agent.save` wrote.
        custom_objects: your own layers, streams, tasks and schedules by name, unless they are registered
            with `keras.saving.register_keras_serializable`.
        log: for an agent that is to go on in an env from its last `fit` on a log: that log, which starts its replay
            and is not in the file. False goes on without it.
        arguments: the agent's, to change. Any may be that leaves the shapes of its networks alone.
    """
    config, has_replay = _description(path)
    if has_replay:
        overrides.check_replay(config, arguments)
    if arguments and config["format_version"] == 1:  # Only named tensors can be told from those that are to change.
        with tempfile.TemporaryDirectory() as folder:
            _load(path, custom_objects, {}).save(named := Path(folder) / "agent.keras", replay=True)
            return load(named, custom_objects, log=log, **arguments)
    try:
        agent = _load(path, custom_objects, arguments)
    except ValueError as error:
        if not (arguments and overrides.MISFIT in str(error)):
            raise
        culprits = [name for name, value in arguments.items() if not _fits(path, custom_objects, {name: value})]
        raise overrides.refusal(culprits or list(arguments)) from None
    agent._finish_loading(config, arguments, log)
    return agent


def _description(path: str | os.PathLike[str]) -> tuple[dict[str, Any], bool]:
    """The agent's config, and whether the file holds a replay."""
    try:
        with zipfile.ZipFile(path) as archive:
            text = archive.read("config.json").decode()
            description = json.loads(text)
            damaged = archive.testzip()
            has_replay = any(name.startswith(f"assets/{_REPLAY_FOLDER}/") for name in archive.namelist())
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
    return description["config"], has_replay


def _fits(path: str | os.PathLike[str], custom_objects: Any, arguments: dict[str, Any]) -> bool:
    try:
        _load(path, custom_objects, arguments)
    except ValueError as error:
        return overrides.MISFIT not in str(error)
    return True


def _load(path: str | os.PathLike[str], custom_objects: Any, arguments: dict[str, Any]) -> Any:
    try:
        with overrides.applied(arguments):
            return keras.saving.load_model(path, {**agent_classes, **(custom_objects or {})}, compile=False)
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
        if arguments and isinstance(error.__context__, TypeError):
            raise error.__context__ from None  # Keras wraps what the agent's constructor raises.
        raise
    except ValueError as error:
        if "enable_unsafe_deserialization" in str(error):
            raise ValueError(
                f"{path} holds Python code, such as a Lambda layer, which loading would run. If you trust the "
                "file, call keras.config.enable_unsafe_deserialization() first. A layer class of your own avoids this."
            ) from None
        raise


def rebuild(
    unpickle: Callable[..., Any], arguments: Any, custom_objects: dict[str, Any], replay: dict[str, Any]
) -> Any:
    """Makes an agent from what Keras's `__reduce__` gave, which names the user's classes but does not hold them."""
    with keras.saving.custom_object_scope(custom_objects):
        agent = unpickle(*arguments)
    if replay:
        agent._trainer.restore_replay(dict(replay))
    return agent


def check_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This agent was saved in format version {version}, which is newer than the {FORMAT_VERSION} that "
            f"tfagents_lite {tfagents_lite.__version__} reads: upgrade tfagents-lite."
        )
