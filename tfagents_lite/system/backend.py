"""What Keras and TensorFlow will compute on."""

import ctypes
import functools
import os
import shutil
import sys
import warnings

import keras
import tensorflow as tf

from tfagents_lite.system.startup import wrong_backend


def check() -> None:
    if (backend := keras.config.backend()) != "tensorflow":
        raise wrong_backend(backend)


def device() -> str:
    """The device that trains, for the start-up line: the first visible GPU, unless a `tf.device` says otherwise."""
    return _described(tf.add(1.0, [1.0]).device)


def warn_of_unused_gpu() -> None:
    """TensorFlow says so too when CUDA fails to load, but among the logs that `startup` hides."""
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip()
    if not chosen or chosen.startswith("-") or tf.config.list_physical_devices("GPU") or not _has_nvidia_driver():
        return
    remedy = "use WSL2" if sys.platform == "win32" else 'pip install "tensorflow[and-cuda]"'
    warnings.warn(
        "This machine has an NVIDIA driver, but TensorFlow could not load CUDA and sees no GPU, so training runs on "
        f"the CPU: {remedy}. TF_CPP_MIN_LOG_LEVEL=0 shows its reasons, and CUDA_VISIBLE_DEVICES=-1 chooses the CPU.",
        stacklevel=3,
    )


def _described(device_name: str) -> str:
    spec = tf.DeviceSpec.from_string(device_name)
    if spec.device_type == "CPU":
        return "the CPU"
    cards = tf.config.get_visible_devices(spec.device_type)
    if len(cards) != len(tf.config.list_logical_devices(spec.device_type)):  # The user has split a card.
        return f"{spec.device_type}:{spec.device_index}"
    card = cards[spec.device_index]
    model = tf.config.experimental.get_device_details(card).get("device_name")
    return card.name.removeprefix("/physical_device:") + (f" ({model})" if model else "")


@functools.cache
def _has_nvidia_driver() -> bool:
    if os.path.exists("/dev/nvidiactl") or shutil.which("nvidia-smi"):
        return True
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True
