"""The user's own modules, for a process on another host, which may have none of their files or older ones."""

import importlib.util
import socket
import sys
from collections.abc import Sequence
from importlib.abc import MetaPathFinder, SourceLoader
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

import tfagents_lite
from tfagents_lite.copies.variables import is_users


class UserModules(MetaPathFinder):
    """The source of each module that this process has imported, and that is neither Python's nor an installed one.

    No other file goes with them, so nothing leaves the host that the script has not run.
    """

    def __init__(self) -> None:
        self._version = tfagents_lite.__version__
        self._sources: dict[str, _Source] = {}
        self._folders: dict[str, list[str]] = {}
        for name, module in list(sys.modules.items()):
            if name.startswith("__") or not is_users(name):
                continue
            file, folders = (getattr(module, "__dict__", {}).get(key) for key in ("__file__", "__path__"))
            if str(file).endswith(".py") and Path(str(file)).is_file():
                self._sources[name] = _Source(str(file))
            elif folders is not None and not file:  # A package with no `__init__.py`.
                self._folders[name] = list(folders)

    def install(self) -> None:
        """Call it in the other process, before anything of the user's is imported there."""
        if self._version != tfagents_lite.__version__:
            raise RuntimeError(
                f"The host {socket.gethostname()} has tfagents_lite {tfagents_lite.__version__}, and the script "
                f"{self._version}: install the same release on every host."
            )
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        """The host's own file is used if it is the same, since the data that it reads may lie beside it."""
        if name not in self._sources and name not in self._folders:
            return None
        own = PathFinder.find_spec(name, path)
        if name in self._folders:
            if own and not own.origin:
                return own
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = self._folders[name]
            return spec
        source = self._sources[name]
        if own and own.has_location and Path(str(own.origin)).read_bytes() == source.text:
            return own
        return importlib.util.spec_from_file_location(name, source.file, loader=source)


class _Source(SourceLoader):
    """Its module has the `__file__` that it had at home, so tracebacks name the user's own file."""

    def __init__(self, file: str) -> None:
        self.file, self.text = file, Path(file).read_bytes()

    def get_filename(self, name: str) -> str:
        return self.file

    def get_data(self, path: str) -> bytes:
        return self.text if path == self.file else Path(path).read_bytes()
