"""What Keras and TensorFlow will compute on."""

import ctypes
import functools
import os
import shutil
import sys
import warnings

import keras
import tensorflow as tf

from tfagents_lite.startup import wrong_backend


def check_backend() -> None:
    if (backend := keras.config.backend()) != "tensorflow":
        raise wrong_backend(backend)


def describe() -> str:
    """The device that trains, for the start-up line. TensorFlow takes the first GPU that it may see."""
    for device in tf.config.get_visible_devices("GPU"):
        model = tf.config.experimental.get_device_details(device).get("device_name")
        return device.name.removeprefix("/physical_device:") + (f" ({model})" if model else "")
    return "the CPU"


def warn_of_unused_gpu() -> None:
    """TensorFlow says so too when CUDA fails to load, but among the logs that `startup` hides."""
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip()
    if not chosen or chosen.startswith("-") or tf.config.list_physical_devices("GPU") or not _has_nvidia_driver():
        return
    remedy = "use WSL2" if sys.platform == "win32" else 'pip install "tensorflow[and-cuda]"'
    warnings.warn(
        "This machine has an NVIDIA driver, but TensorFlow could not load CUDA and sees no GPU, so training runs on "
        f"the CPU: {remedy}. "
        "TF_CPP_MIN_LOG_LEVEL=0 shows TensorFlow's reasons, and CUDA_VISIBLE_DEVICES=-1 chooses the CPU.",
        stacklevel=3,
    )


@functools.cache
def _has_nvidia_driver() -> bool:
    if os.path.exists("/dev/nvidiactl") or shutil.which("nvidia-smi"):
        return True
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True
