"""The numbered versions of one model, of which the highest that works is served."""

import gc
import logging
from pathlib import Path

import tensorflow as tf
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusResponse, ModelVersionStatus
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from tfagents_lite.serving import tensor_protos
from tfagents_lite.serving.protocol import NotFound
from tfagents_lite.serving.servable import WARMUP_FILE, Servable, versions_in

log = logging.getLogger("tfagents_lite.serving")

_Stamp = set[tuple[Path, int, int]]


class Repository:
    """One thread calls `refresh`. Requests need no lock: each takes the current version once, and keeps it."""

    def __init__(self, base: Path, name: str) -> None:
        self.base, self.name = base, name
        self._current: tuple[int, Servable] | None = None
        self._stamps: dict[int, _Stamp] = {}
        self._ended: dict[int, str] = {}
        """Versions that are not served, with the error of those that failed to load."""
        self.refresh()
        if self._current is None:
            reasons = "".join(f" Version {number} is broken: {error}" for number, error in self._ended.items())
            raise ValueError(f"{base} has no version that can be served.{reasons or ' Write one with agent.export.'}")

    def find(self, name: str, version: int | None) -> tuple[int, Servable]:
        current = self._current
        if current is None or name != self.name:
            raise NotFound(f"Servable not found for request: no model is named {name[:80]!r}, only {self.name!r}.")
        if version not in (None, current[0]):
            raise NotFound(f"Servable not found for request: {name!r} is at version {current[0]}, not {version}.")
        return current

    def status(self, name: str, version: int | None) -> GetModelStatusResponse:
        response, (served, _) = GetModelStatusResponse(), self.find(name, None)
        errors = self._ended | {served: ""}
        if version is not None and version not in errors:
            raise NotFound(f"Could not find version {version} of model {name!r}.")
        for number in sorted(errors, reverse=True) if version is None else [version]:
            response.model_version_status.add(
                version=number,
                state=ModelVersionStatus.AVAILABLE if number == served else ModelVersionStatus.END,
                status={"error_code": "UNKNOWN" if errors[number] else "OK", "error_message": errors[number]},
            )
        return response

    def refresh(self) -> None:
        """Moves to the highest version that loads. A version is tried again only when its files change."""
        folders = {number: path for number, path in versions_in(self.base).items() if number < 2**63}
        served = self._current[0] if self._current else None
        for number in sorted(folders, reverse=True):
            stamp = _stamp(folders[number])
            if stamp != self._stamps.get(number):
                self._stamps[number] = stamp
                if self._switch_to(number, folders[number]):
                    break
            if number == served:
                break
        self._ended = {number: error for number, error in self._ended.items() if number in folders}
        self._stamps = {number: stamp for number, stamp in self._stamps.items() if number in folders}

    def _switch_to(self, number: int, path: Path) -> bool:
        try:
            servable = Servable(path)
            _warm_up(servable, path)
        except Exception as error:  # Whatever is wrong with the new files, the old version goes on.
            self._ended = self._ended | {number: f"{type(error).__name__}: {str(error)[:500]}"}
            log.warning("Version %d of %s is broken, and is not served. %s", number, self.name, self._ended[number])
            return False
        old = self._current[0] if self._current else None
        self._current = number, servable
        log.info("Serving version %d of %s.", number, self.name)
        if old not in (None, number):
            self._ended = self._ended | {old: ""}
            self._stamps.pop(old, None)  # It may be wanted again, after a rollback.
        if old is not None:
            gc.collect()  # A graph is full of cycles, and Python would let several pile up.
        return True


def _stamp(folder: Path) -> _Stamp:
    return {(path, path.stat().st_size, path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def _warm_up(servable: Servable, path: Path) -> None:
    if not servable.methods:
        raise ValueError("The SavedModel has no signatures.")
    if (path / WARMUP_FILE).exists():
        for record in tf.data.TFRecordDataset(str(path / WARMUP_FILE)).as_numpy_iterator():
            request = PredictionLog.FromString(record).predict_log.request
            method = servable.method(request.model_spec.signature_name)
            method(tensor_protos.read(request.inputs, method.inputs))
