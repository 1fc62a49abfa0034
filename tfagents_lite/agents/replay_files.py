"""A replay as NumPy files among the assets of a `.keras` file.

It can take gigabytes. Among the weights, Keras would hold a copy in memory, and HDF5 crashes if the disk fills up.
"""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from tfagents_lite.replay.ring import Head

_FOLDER = "replay"


def append(path: Path, arrays: dict[str, Any]) -> None:
    with zipfile.ZipFile(path, "a") as archive:
        for name, array in arrays.items():
            with archive.open(f"assets/{_FOLDER}/{name}.npy", "w", force_zip64=True) as file:
                header = {"descr": np.dtype(array.dtype).str, "fortran_order": False, "shape": array.shape}
                np.lib.format.write_array_header_1_0(file, header)
                for piece in array.pieces() if isinstance(array, Head) else [array]:
                    file.write(piece.tobytes())


def are_in(archive: zipfile.ZipFile) -> bool:
    return any(name.startswith(f"assets/{_FOLDER}/") for name in archive.namelist())


def read(assets: Path) -> dict[str, np.ndarray]:
    """From the folder to which Keras has unpacked the assets. The arrays stay on the disk."""
    return {file.stem: np.load(file, mmap_mode="r") for file in (assets / _FOLDER).glob("*.npy")}
