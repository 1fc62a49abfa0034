"""Puts a checked export in place, atomically."""

import os
from pathlib import Path

from tfagents_lite import atomic, checks
from tfagents_lite.logs.columns import Columns
from tfagents_lite.runners.inference import Inference
from tfagents_lite.serving import compatibility, edge, saved_model, versions
from tfagents_lite.serving.signature import Signature, recurrent_layers_with
from tfagents_lite.serving.table_signature import TableSignature

_WRITERS = {"litert": edge.write_litert, "onnx": edge.write_onnx}


def export(
    inference: Inference,
    directory: str | os.PathLike[str],
    format: str = "saved_model",
    *,
    compatible: bool = True,
    columns: Columns | None = None,
) -> str:
    """Writes the policy, and returns the path of what it wrote.

    A SavedModel becomes the next numbered version under `directory`. One that would break the last version's clients
    is refused, unless `compatible` is False. "litert" and "onnx" have no versions: `directory` is the file to write,
    or an existing folder to write it in.
    """
    checks.one_of("saved_model", *_WRITERS)("format", format)
    checks.flag("compatible", compatible)
    atomic.check_local(directory)
    # LiteRT and ONNX take a label as its index.
    in_columns = columns and format == "saved_model"
    signature = TableSignature(inference.policy, columns) if columns and in_columns else Signature(inference.policy)
    path = Path(directory)
    # Where there is a GPU, Keras would trace an op that no CPU can run.
    with recurrent_layers_with(inference.policy, use_cudnn=False):
        if format == "saved_model":
            return str(_export_version(signature, path, compatible))
        return str(_export_file(signature, versions.single_file(path, format), format))


def _export_version(signature: Signature, base: Path, compatible: bool) -> Path:
    versions.check_writable(base)
    with atomic.drafts(base) as folder:
        draft = Path(folder, "version")
        saved_model.write(signature, draft)
        compatibility.check(draft, base, refuse=compatible)
        return versions.publish(draft, base)


def _export_file(signature: Signature, path: Path, format: str) -> Path:
    with atomic.replacing(path) as draft:
        _WRITERS[format](signature, draft)
    return path
