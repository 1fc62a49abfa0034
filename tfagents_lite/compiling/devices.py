"""Where tensors go, and how much memory is left there."""

import platform
from contextlib import nullcontext
from pathlib import Path

import tensorflow as tf

from tfagents_lite.system import limits, private

HOST = "/device:CPU:0"
_PROCESSOR = Path("/proc/cpuinfo")


def current() -> str:
    """The device that TensorFlow now chooses: the first visible GPU, unless a `tf.device` scope says otherwise."""
    with tf.init_scope():
        return tf.add(1.0, [1.0]).device


def has_accelerator() -> bool:
    return not current().endswith(HOST)


def state_variable(initial: tf.Tensor) -> tf.Variable:
    """For state that is no weight. Only the host can hold strings, which is what lists are."""
    with tf.device(HOST) if initial.dtype == tf.string else nullcontext():
        return tf.Variable(initial, trainable=False)


def allows_xla() -> bool:
    """Apple's GPU has no XLA, and on other GPUs it is not deterministic."""
    return not has_accelerator() or not (platform.system() == "Darwin" or private.is_op_determinism_enabled())


def emulates_bfloat16() -> bool:
    """Whether training is on a processor that Linux says has no instructions for it."""
    return not has_accelerator() and _PROCESSOR.exists() and "bf16" not in _PROCESSOR.read_text()


def free_bytes(device: str = HOST) -> int:
    if not device.endswith(HOST):
        return private.memory_limit(device) - tf.config.experimental.get_memory_info(device)["current"]
    return limits.free_memory()
