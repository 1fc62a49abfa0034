"""Equal XLA programs share one compiled copy.

TensorFlow keeps every compiled program, under its function's name, until the process ends. So each function is
named after its contents here. Otherwise every new agent would compile for seconds, and leave 40 MB behind.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow as tf

from tfagents_lite.system import private

_PREFIX = "shared_"
_MAPPING_LIMIT, _SPARE_MAPPINGS = Path("/proc/sys/vm/max_map_count"), 3000


def call_compiled(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `function` on nests of tensors as one XLA program, inside a graph. No gradient passes through it."""
    traced = tf.function(function, jit_compile=True, autograph=False).get_concrete_function(*arguments)
    inputs = [*tf.nest.flatten(arguments), *traced.captured_inputs]
    definitions, wrapper = register(traced), tf.compat.v1.GraphDef()
    wrapper.library.function.extend(definitions)

    types = [x.dtype.as_datatype_enum for x in inputs]
    feeds = {f"input{index}": tf.compat.v1.get_default_graph().capture(x) for index, x in enumerate(inputs)}
    for feed, dtype in zip(feeds, types, strict=True):
        wrapper.node.add(name=feed, op="Placeholder", attr={"dtype": {"type": dtype}})
    attributes = {
        "f": {"func": {"name": definitions[-1].signature.name}},
        "Tin": {"list": {"type": types}},
        "Tout": {"list": {"type": [x.dtype.as_datatype_enum for x in traced.outputs]}},
        private.MUST_COMPILE: {"b": True},
    }
    wrapper.node.add(name="call", op="StatefulPartitionedCall", input=feeds, attr=attributes)
    (call,) = tf.import_graph_def(wrapper, feeds, ["call"])
    for output, like in zip(call.outputs, traced.outputs, strict=True):
        output.set_shape(like.shape)
    return tf.nest.pack_sequence_as(traced.structured_outputs, call.outputs) if call.outputs else None


def register(traced: Any) -> list[Any]:
    """Gives TensorFlow a concrete function under its shared name. Returns the FunctionDefs it needs, its own last."""
    renamed: dict[str, Any] = {}
    _rename(traced.function_def, {x.signature.name: x for x in traced.graph.as_graph_def().library.function}, renamed)
    if new := [definition for name, definition in renamed.items() if not private.has_function(name)]:
        _check_room()
    for definition in new:
        private.add_function(definition)
    return list(renamed.values())


def _check_room() -> None:
    """Each program takes hundreds of memory mappings, and at Linux's limit the compiler aborts the process."""
    if _MAPPING_LIMIT.exists():
        limit = int(_MAPPING_LIMIT.read_text())
        if Path("/proc/self/maps").read_bytes().count(b"\n") > limit - _SPARE_MAPPINGS:
            raise MemoryError(
                "This process has no room for another compiled program, and TensorFlow cannot free the earlier ones: "
                f"train further agents in a new process, or raise vm.max_map_count from {limit:,}."
            )


def _rename(definition: Any, library: dict[str, Any], renamed: dict[str, Any]) -> str:
    """Adds a FunctionDef to `renamed`, after those that it calls, with its names made from positions alone.

    Returns its own new name, which is a hash of the rest.
    """
    plain = type(definition).FromString(definition.SerializeToString())
    signature = plain.signature
    names = {x.name: f"input{index}" for index, x in enumerate(signature.input_arg)}
    names |= {node.name: f"{node.op}_{index}" for index, node in enumerate(plain.node_def)}

    def moved(edge: str) -> str:
        source, colon, output = edge.removeprefix("^").partition(":")
        return f"{'^' * edge.startswith('^')}{names[source]}{colon}{output}"

    for item in [*signature.input_arg, *plain.node_def]:
        item.name = names[item.name]
    for node in plain.node_def:
        edges = list(map(moved, node.input))
        node.input[:] = [x for x in edges if x[0] != "^"] + sorted(x for x in edges if x[0] == "^")
        node.ClearField("experimental_debug_info")
        for value in node.attr.values():
            for called in [value.func] if value.HasField("func") else value.list.func:
                if not called.name.startswith(_PREFIX):
                    called.name = _rename(library[called.name], library, renamed)
    for holder in [*plain.node_def, *plain.arg_attr.values()]:
        for label in private.TRACE_LABELS:
            holder.attr.pop(label, None)
    plain.ret.clear()
    for index, output in enumerate(signature.output_arg):
        plain.ret[f"output{index}"], output.name = moved(definition.ret[output.name]), f"output{index}"
    signature.control_output[:] = effects = sorted(map(moved, definition.control_ret.values()))
    plain.control_ret.clear()
    plain.control_ret.update({effect: effect for effect in effects})
    signature.ClearField("name")
    signature.name = f"{_PREFIX}{hashlib.sha256(plain.SerializeToString(deterministic=True)).hexdigest()}"
    renamed[signature.name] = plain
    return signature.name
