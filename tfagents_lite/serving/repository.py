"""The numbered versions of one model, of which the highest that work are served."""

import gc
import logging
from pathlib import Path

import tensorflow as tf
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusResponse, ModelVersionStatus
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from tfagents_lite.serving.protocol import NotFound
from tfagents_lite.serving.servable import Servable
from tfagents_lite.serving.versions import versions_in

log = logging.getLogger("tfagents_lite.serving")

_Stamp = set[tuple[Path, int, int]]
"""The size and time of each file of a version."""


class Repository:
    """One thread calls `refresh`. Requests need no lock, since `served` and `ended` are replaced, never changed."""

    def __init__(self, base: Path, name: str, kept: int | None) -> None:
        self.base, self.name, self._kept = base, name, kept
        self.served: dict[int, Servable] = {}
        self.ended: dict[int, str] = {}
        """Versions that are not served, with the error of those that failed to load."""
        self._stamps: dict[int, _Stamp] = {}
        self.refresh()
        if not self.served:
            reasons = "".join(f" Version {number} is broken: {error}" for number, error in self.ended.items())
            raise ValueError(f"{base} has no version that can be served.{reasons or ' Write one with agent.export.'}")

    def find(self, name: str, version: int | None) -> tuple[int, Servable]:
        self._check_name(name)
        served = self.served
        if version is None:
            version = max(served)
        elif version not in served:
            numbers = " and ".join(map(str, sorted(served)))
            raise NotFound(f"Servable not found for request: {name!r} is at version {numbers}, not {version}.")
        return version, served[version]

    def status(self, name: str, version: int | None) -> GetModelStatusResponse:
        self._check_name(name)
        response, served = GetModelStatusResponse(), self.served
        errors = self.ended | dict.fromkeys(served, "")
        if version is not None and version not in errors:
            raise NotFound(f"Could not find version {version} of model {name!r}.")
        for number in sorted(errors, reverse=True) if version is None else [version]:
            response.model_version_status.add(
                version=number,
                state=ModelVersionStatus.AVAILABLE if number in served else ModelVersionStatus.END,
                status={"error_code": "UNKNOWN" if errors[number] else "OK", "error_message": errors[number]},
            )
        return response

    def refresh(self) -> None:
        """Moves to the highest versions that load. A version is tried again only when its files change."""
        folders = {number: path for number, path in versions_in(self.base).items() if number < 2**63}
        wanted: list[int] = []
        changed = False
        for number in sorted(folders, reverse=True):
            if wanted and len(wanted) == self._number_kept(self.served[wanted[0]]):
                break
            if (stamp := _stamp(folders[number])) != self._stamps.get(number):
                self._stamps[number] = stamp
                changed |= self._load(number, folders[number])
            if number in self.served:
                wanted.append(number)
        if wanted and (retired := self.served.keys() - set(wanted)):  # With nothing to move to, the old ones go on.
            self.ended = self.ended | dict.fromkeys(retired, "")
            self.served, changed = {number: self.served[number] for number in wanted}, True
            for number in retired:
                self._stamps.pop(number, None)  # It is loaded again if a newer one is removed.
        self.ended = {number: error for number, error in self.ended.items() if number in folders}
        self._stamps = {number: stamp for number, stamp in self._stamps.items() if number in folders}
        if changed:
            gc.collect()  # A graph is full of cycles, and Python would let several pile up.

    def _number_kept(self, newest: Servable) -> int:
        """An episode with memory can only end on the version that began it."""
        has_memory = any("next_state" in method.outputs for method in newest.methods.values())
        return self._kept or (2 if has_memory else 1)

    def _check_name(self, name: str) -> None:
        if name != self.name:
            raise NotFound(f"Servable not found for request: no model is named {name[:80]!r}, only {self.name!r}.")

    def _load(self, number: int, path: Path) -> bool:
        try:
            servable = Servable(path)
            for record in servable.warmup_records:
                request = PredictionLog.FromString(record).predict_log.request
                inputs = {name: tf.make_ndarray(proto) for name, proto in request.inputs.items()}
                servable.method(request.model_spec.signature_name)(inputs)
        except Exception as error:  # Whatever is wrong with the new files, the old version goes on.
            self.ended = self.ended | {number: f"{type(error).__name__}: {str(error)[:500]}"}
            log.warning("Version %d of %s is broken, and is not served. %s", number, self.name, self.ended[number])
            return False
        self.served = self.served | {number: servable}
        log.info("Serving version %d of %s.", number, self.name)
        return True


def _stamp(folder: Path) -> _Stamp:
    return {(path, path.stat().st_size, path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}
