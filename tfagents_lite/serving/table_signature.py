"""The signature of a policy that learnt from a table."""

import unicodedata
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.core.column import Column, decode
from tfagents_lite.core.columns import Columns
from tfagents_lite.models.policy import Policy
from tfagents_lite.serving.protocol import ESTIMATES, Arrays, named_columns
from tfagents_lite.serving.signature import Signature, Tensors


class TableSignature(Signature):
    """The step in a table's own terms, with a tensor for each column. It turns labels into indices and back."""

    def __init__(
        self, policy: Policy, columns: Columns, plain: Signature | None = None, other_outputs: tuple[str, ...] = ()
    ) -> None:
        self.policy, self._columns = policy, columns
        self._plain = plain = plain or Signature(policy)
        others = {name: plain.specs[name] for name in ("action_mask", "state", "reward") if name in plain.specs}
        self._plain_states = {x.path[0]: name for name, x in plain.observations.items() if len(x.path) == 1}
        states, actions = _by_member(columns.state), _by_member(columns.action)
        inputs = named_columns(states, taken=others)
        outputs = named_columns(actions, taken=[*inputs, *others, *ESTIMATES, *other_outputs])
        self._members = states | actions
        self._names = {member: name for name, member in (inputs | outputs).items()}
        self.observations, self.actions = dict.fromkeys(inputs), dict.fromkeys(outputs)  # type: ignore[assignment]
        self.specs = others | {
            self._names[x]: tf.TensorSpec([None], dtype_of(column), self._names[x]) for x, column in states.items()
        }
        self._labels = {column.name: Labels(column) for column in columns.state if _has_labels(column)}
        self.tables = [labels.table for labels in self._labels.values()]

    def examples(self, count: int) -> Arrays:
        return self._in_columns(self._plain.examples(count))

    def _in_columns(self, plain: Arrays) -> Arrays:
        by_name = {column: plain.pop(name) for column, name in self._plain_states.items()}
        cells = {self._names[member]: values for member, values in decode(self._columns.state, by_name).items()}
        return plain | {name: values.astype(self.specs[name].dtype.as_numpy_dtype) for name, values in cells.items()}

    def describe(self, name: str) -> dict[str, Any]:
        for member, column in self._members.items():
            if self._names[member] == name:
                return {"column": member} | describe_labels(column)
        return {}

    def describe_for_client(self) -> dict[str, Any]:
        return super().describe_for_client() | {"columns": self._columns.to_json()}

    def _step(self, inputs: Tensors, noise: tf.Tensor | None) -> Tensors:
        outputs, columns = self._plain._step(self._encoded(inputs), noise), self._columns
        leaves = {leaf.path: outputs.pop(name) for name, leaf in self._plain.actions.items()}
        for place, column in enumerate(columns.action):
            values = leaves[()] if () in leaves else leaves[(column.name,)]
            values = values[:, place] if len(values.shape) == 2 else values
            if column.one_hot:
                bits = tf.unstack(tf.one_hot(values, len(column.members), dtype=tf.int64), axis=1)
                outputs |= {self._names[member]: x for member, x in zip(column.members, bits, strict=True)}
            elif column.labels:
                outputs[self._names[column.name]] = tf.gather(tf.constant(column.labels, dtype_of(column)), values)
            else:
                outputs[self._names[column.name]] = values
        return outputs

    def _encoded(self, inputs: Tensors) -> Tensors:
        columns = {column.name: self._index(column, inputs) for column in self._columns.state}
        others = {name: x for name, x in inputs.items() if name not in self.observations}
        return others | {name: columns[column] for column, name in self._plain_states.items()}

    def _index(self, column: Column, inputs: Tensors) -> tf.Tensor:
        """A number as it is; or a label's index, which is -1 if it is none of them."""
        cells = [inputs[self._names[member]] for member in column.members]
        if column.one_hot:
            bits = tf.stack(cells, axis=1)
            is_one = tf.reduce_all(bits >= 0, axis=1) & tf.equal(tf.reduce_sum(bits, axis=1), 1)
            return tf.where(is_one, tf.argmax(bits, axis=1), -1)
        return self._labels[column.name].indices(cells[0]) if column.labels else cells[0]

    def _label_conditions(self, inputs: Tensors) -> Iterator[tuple[tf.Tensor, str]]:
        for column in (x for x in self._columns.state if x.labels):
            names = " and ".join(self._names[member] for member in column.members)
            problem = f"{names} must hold one 1." if column.one_hot else self._labels[column.name].refusal(names)
            yield self._index(column, inputs) >= 0, problem

    def _conditions(self, inputs: Tensors) -> Iterator[tuple[tf.Tensor, str]]:
        yield from self._label_conditions(inputs)
        yield from self._shape_conditions(inputs)
        yield from self._finite_conditions(inputs)
        yield from self._mask_conditions(inputs)


def _by_member(columns: list[Column]) -> dict[str, Column]:
    """Under their names in the file, where a one-hot column has several."""
    return {member: column for column in columns for member in column.members}


def _has_labels(column: Column) -> bool:
    return bool(column.labels) and not column.one_hot


def dtype_of(column: Column) -> tf.DType:
    return tf.as_dtype(column.label_array.dtype if _has_labels(column) else column.dtype)


def _keys(labels: tf.Tensor) -> tf.Tensor:
    """A lookup table's keys are strings or integers. A fraction goes by its bits in float32, as `Column` has it."""
    if labels.dtype.is_floating:
        labels = tf.bitcast(tf.cast(labels, tf.float32), tf.int32)
    return labels if labels.dtype == tf.string else tf.cast(labels, tf.int64)


class Labels:
    """A column's labels inside a graph."""

    def __init__(self, column: Column) -> None:
        self._column, places = column, {label: index for index, label in enumerate(column.labels or ())}
        self._fallback = None if column.fallback is None else places[column.fallback]
        # The graph cannot normalise Unicode, so it knows each label in both spellings.
        places |= {unicodedata.normalize("NFD", x): index for x, index in places.items() if isinstance(x, str)}
        keys, indices = _keys(tf.constant(list(places), dtype_of(column))), np.array(list(places.values()), np.int64)
        self.table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, indices), -1)

    def indices(self, cells: tf.Tensor) -> tf.Tensor:
        """-1 for a cell that is refused. As in `predict`, a fallback does not stand for an empty one."""
        if self._fallback is None:
            return self.table.lookup(_keys(cells))
        is_blank = False
        if cells.dtype == tf.string:  # Otherwise a known label with a space after it would get the fallback.
            cells = tf.strings.regex_replace(cells, r"^[\s\pZ]+|[\s\pZ]+$", "")
            is_blank = tf.equal(cells, "")
        found = self.table.lookup(_keys(cells))
        return tf.where((found >= 0) | is_blank, found, tf.constant(self._fallback, tf.int64))

    def refusal(self, name: str) -> str:
        if self._fallback is not None:
            return f"{name} holds an empty label."
        return f"{name} holds a label that is not in the log. To serve such labels, export after agent.set_fallbacks."


def describe_labels(column: Column) -> dict[str, Any]:
    labels = {"labels": column.labels} if _has_labels(column) else {}
    return labels if column.fallback is None else labels | {"fallback": column.fallback}
