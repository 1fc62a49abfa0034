"""Loops and state that work the same eagerly, in a graph and under XLA."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfagents_lite.compiling.devices import allows_xla, has_accelerator, state_variable
from tfagents_lite.compiling.shared_programs import call_compiled
from tfagents_lite.core.trajectory import Nest, shape_of, take
from tfagents_lite.system import private

_CONVOLUTIONS = ("Conv", "DepthwiseConv", "SeparableConv")
_IN_GPU_LISTS = {tf.uint8: tf.float16, tf.int8: tf.float16, tf.uint16: tf.float32, tf.int16: tf.float32}
"""A GPU has no TensorList kernels for these, so each screen would cross to the host and back. The floats are exact."""


def suits_xla(layer: keras.layers.Layer) -> bool:
    """False for layers that XLA cannot compile, for lists, and for convolutions on a CPU, where oneDNN is faster."""
    takes_lists = any(hasattr(part, "takes_lists") for part in private.layers_in(layer))
    return is_light(layer) and not takes_lists


def is_light(layer: keras.layers.Layer) -> bool:
    """Whether it would suit XLA if it had no lists, for whose every number of items XLA would compile anew."""
    layers = private.layers_in(layer)
    kinds = {kind for part in layers if not hasattr(part, "is_matrix_product") for kind in type(part).__mro__}
    convolves = any(kind.__name__.startswith(_CONVOLUTIONS) for kind in kinds)
    return allows_xla() and all(part.supports_jit for part in layers) and (has_accelerator() or not convolves)


def fuse(function: Callable[..., Any], xla: bool = True) -> Callable[..., Any]:
    """Makes `function` one XLA program when it is called inside a graph. Eager calls stay eager."""
    if not xla or not allows_xla():
        return function
    return lambda *args: function(*args) if tf.executing_eagerly() else call_compiled(function, *args)


def repeat(count: Any, body: Callable[[tf.Tensor], Any]) -> None:
    """Calls `body(index)` `count` times, for its effect on variables. `count` may be a tensor, and 0."""

    def iteration(index: tf.Tensor) -> tuple[tf.Tensor]:
        body(index)
        return (index + 1,)

    count = tf.cast(count, tf.int32)
    tf.while_loop(lambda index: index < count, iteration, (tf.constant(0),), parallel_iterations=1)


def when(condition: tf.Tensor, body: Callable[[], Any]) -> None:
    """Calls `body` if `condition` holds. Unlike `tf.cond`, it lets XLA update variables in place."""
    repeat(tf.cast(condition, tf.int32), lambda _: body())


def scan(
    step: Callable[[Nest, Nest], tuple[Nest, Nest]], carry: Nest, rows: Nest, like: Nest, reverse: bool = False
) -> tuple[Nest, Nest]:
    """Runs `carry, output = step(carry, row)` along axis 0 of `rows`; returns the carry and all outputs.

    `like` has the structure, shapes and dtypes of one output.
    """
    length = shape_of(tf.nest.flatten(rows)[0])[0]
    if isinstance(length, int) and length == 1:
        carry, output = step(carry, tf.nest.map_structure(lambda row: row[0], rows))
        return carry, tf.nest.map_structure(lambda tensor: tensor[None], output)

    def iteration(count: tf.Tensor, carry: Nest, arrays: list[tf.TensorArray]) -> tuple[Any, ...]:
        index = length - 1 - count if reverse else count
        carry, output = step(carry, take(rows, index))
        return count + 1, carry, write_row(arrays, index, output)

    _, carry, arrays = tf.while_loop(
        lambda count, *_: count < length,
        iteration,
        (tf.constant(0), carry, row_arrays(like, length)),
        parallel_iterations=1,
        maximum_iterations=length,
    )
    return carry, stack_rows(arrays, like, length if isinstance(length, int) else None)


def row_arrays(like: Nest, length: Any = None) -> list[tf.TensorArray]:
    """Room for `length` rows shaped as `like`, or for any number."""
    size = 0 if length is None else length
    widened = _IN_GPU_LISTS if has_accelerator() else {}
    return [
        tf.TensorArray(widened.get(leaf.dtype, leaf.dtype), size, dynamic_size=length is None, element_shape=leaf.shape)
        for leaf in tf.nest.flatten(like)
    ]


def write_row(arrays: list[tf.TensorArray], index: tf.Tensor, row: Nest) -> list[tf.TensorArray]:
    return [
        array.write(index, tf.cast(leaf, array.dtype)) for array, leaf in zip(arrays, tf.nest.flatten(row), strict=True)
    ]


def stack_rows(arrays: list[tf.TensorArray], like: Nest, length: int | None = None) -> Nest:
    stacked = [tf.cast(array.stack(), leaf.dtype) for array, leaf in zip(arrays, tf.nest.flatten(like), strict=True)]
    for tensor, leaf in zip(stacked, tf.nest.flatten(like), strict=True):
        tensor.set_shape([length, *leaf.shape])
    return tf.nest.pack_sequence_as(like, stacked)


class Carried:
    """A nest of tensors that lasts from one compiled call to the next. It is not saved with an agent."""

    def __init__(self, initial: Nest) -> None:
        self._specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, initial)
        self._variables = [state_variable(self._widen(x)) for x in tf.nest.flatten(initial)]

    def read(self, rows: tf.Tensor | None = None) -> Nest:
        """All of it, or some rows of each tensor."""
        pairs = zip(self._variables, tf.nest.flatten(self._specs), strict=True)
        values = [tf.cast(x.read_value() if rows is None else x.sparse_read(rows), spec.dtype) for x, spec in pairs]
        return tf.nest.pack_sequence_as(self._specs, values)

    def write(self, values: Nest) -> None:
        for variable, value in zip(self._variables, tf.nest.flatten(values), strict=True):
            variable.assign(self._widen(value), read_value=False)

    @staticmethod
    def _widen(tensor: tf.Tensor) -> tf.Tensor:
        # TensorFlow keeps int32 variables on the host, where XLA on a GPU cannot reach them.
        return tf.cast(tensor, tf.int64) if tensor.dtype == tf.int32 else tensor
