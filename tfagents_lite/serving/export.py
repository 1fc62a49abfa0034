"""Puts a checked export in place, atomically."""

import errno
import os
from pathlib import Path

from tfagents_lite import atomic, checks
from tfagents_lite.runners.inference import Inference
from tfagents_lite.serving import edge, saved_model
from tfagents_lite.serving.servable import versions_in
from tfagents_lite.serving.signature import Signature

_SINGLE_FILES = {"litert": (edge.write_litert, "policy.tflite"), "onnx": (edge.write_onnx, "policy.onnx")}


def export(inference: Inference, directory: str | os.PathLike[str], format: str = "saved_model") -> str:
    """Writes the policy, and returns the path of what it wrote.

    A SavedModel becomes the next numbered version under `directory`. For "litert" and "onnx", `directory` is
    the file to write, or an existing folder to write it in.
    """
    checks.one_of("saved_model", *_SINGLE_FILES)("format", format)
    signature, path = Signature(inference.policy), Path(directory)
    if "://" in os.fspath(directory):
        raise ValueError(f"export writes to a local path, not to {directory}: export, then copy the result there.")
    if format == "saved_model":
        return str(_export_version(signature, path))
    write, default_name = _SINGLE_FILES[format]
    path = path / default_name if path.is_dir() else path
    with atomic.replacing(path) as draft:
        write(signature, draft)
    return str(path)


def _export_version(signature: Signature, base: Path) -> Path:
    if base.is_file():
        raise NotADirectoryError(f"{base} is a file, but export needs a folder to hold the numbered versions.")
    if (base / "saved_model.pb").exists():
        raise ValueError(f"{base} is itself a SavedModel. Pass the folder that holds the numbered versions.")
    with atomic.drafts(base) as folder:
        draft = Path(folder, "version")
        saved_model.write(signature, draft)
        for file in filter(Path.is_file, draft.rglob("*")):
            atomic.flush(file)
        number = 0
        while True:
            number = max([number, *versions_in(base)]) + 1
            try:
                return draft.rename(base / str(number))
            except OSError as error:  # Another export may have taken that number just now.
                if error.errno not in (errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR):
                    raise
