"""The signature of a policy that learnt from a table."""

import unicodedata
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.core.columns import Column, Columns, decode
from tfagents_lite.models.policy import Policy
from tfagents_lite.serving.protocol import ESTIMATES, Arrays, named_columns
from tfagents_lite.serving.signature import Signature, Tensors


class TableSignature(Signature):
    """The step in a table's own terms, with a tensor for each column. It turns labels into indices and back."""

    def __init__(self, policy: Policy, columns: Columns) -> None:
        self.policy, self._columns = policy, columns
        self._plain = plain = Signature(policy)
        others = {name: spec for name, spec in plain.specs.items() if name not in plain.observations}
        states, actions = _by_member(columns.state), _by_member(columns.action)
        inputs = named_columns(states, taken=others)
        outputs = named_columns(actions, taken=[*inputs, *others, *ESTIMATES])
        self._members = states | actions
        self._names = {member: name for name, member in (inputs | outputs).items()}
        self.observations, self.actions = dict.fromkeys(inputs), dict.fromkeys(outputs)  # type: ignore[assignment]
        self.specs = others | {
            self._names[x]: tf.TensorSpec([None], _dtype(column), self._names[x]) for x, column in states.items()
        }
        self._lookups = {column.name: _lookup(column) for column in columns.state if _has_labels(column)}
        self.tables = list(self._lookups.values())

    def examples(self, count: int) -> Arrays:
        plain = self._plain.examples(count)
        by_name = {leaf.path[0]: plain.pop(name) for name, leaf in self._plain.observations.items()}
        cells = {self._names[member]: values for member, values in decode(self._columns.state, by_name).items()}
        return plain | {name: values.astype(self.specs[name].dtype.as_numpy_dtype) for name, values in cells.items()}

    def describe(self, name: str) -> dict[str, Any]:
        for member, column in self._members.items():
            if self._names[member] == name:
                return {"column": member, "labels": column.labels} if _has_labels(column) else {"column": member}
        return {}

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
                outputs[self._names[column.name]] = tf.gather(tf.constant(column.labels, _dtype(column)), values)
            else:
                outputs[self._names[column.name]] = values
        return outputs

    def _encoded(self, inputs: Tensors) -> Tensors:
        columns = {column.name: self._index(column, inputs) for column in self._columns.state}
        others = {name: x for name, x in inputs.items() if name not in self.observations}
        return others | {name: columns[leaf.path[0]] for name, leaf in self._plain.observations.items()}

    def _index(self, column: Column, inputs: Tensors) -> tf.Tensor:
        """A number as it is; or a label's index, which is -1 if it is none of them."""
        cells = [inputs[self._names[member]] for member in column.members]
        if column.one_hot:
            bits = tf.stack(cells, axis=1)
            is_one = tf.reduce_all(bits >= 0, axis=1) & tf.equal(tf.reduce_sum(bits, axis=1), 1)
            return tf.where(is_one, tf.argmax(bits, axis=1), -1)
        return self._lookups[column.name].lookup(_keys(cells[0])) if column.labels else cells[0]

    def _conditions(self, inputs: Tensors) -> Iterator[tuple[tf.Tensor, str]]:
        for column in self._columns.state:
            names = " and ".join(self._names[member] for member in column.members)
            if column.labels:
                problem = "must hold one 1" if column.one_hot else "holds a label that is not in the log"
                yield self._index(column, inputs) >= 0, f"{names} {problem}."
        yield from self._shape_conditions(inputs)
        yield from self._finite_conditions(inputs)
        yield from self._mask_conditions(inputs)


def _by_member(columns: list[Column]) -> dict[str, Column]:
    """Under their names in the file, where a one-hot column has several."""
    return {member: column for column in columns for member in column.members}


def _has_labels(column: Column) -> bool:
    return bool(column.labels) and not column.one_hot


def _dtype(column: Column) -> tf.DType:
    return tf.as_dtype(column.label_array.dtype if _has_labels(column) else column.dtype)


def _keys(labels: tf.Tensor) -> tf.Tensor:
    """A lookup table's keys are strings or integers. A fraction goes by its bits in float32, as `Column` has it."""
    if labels.dtype.is_floating:
        labels = tf.bitcast(tf.cast(labels, tf.float32), tf.int32)
    return labels if labels.dtype == tf.string else tf.cast(labels, tf.int64)


def _lookup(column: Column) -> Any:
    """The graph cannot normalise Unicode, so it knows each label in both spellings."""
    places = {label: index for index, label in enumerate(column.labels or ())}
    places |= {unicodedata.normalize("NFD", x): index for x, index in places.items() if isinstance(x, str)}
    keys, indices = _keys(tf.constant(list(places), _dtype(column))), np.array(list(places.values()), np.int64)
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, indices), -1)
