"""The signature of a policy that learnt from a table with a catalogue."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.core.catalogue import id_array
from tfagents_lite.core.column import decode
from tfagents_lite.core.columns import Columns
from tfagents_lite.core.lists import MOST_ITEMS
from tfagents_lite.models.policy import Policy
from tfagents_lite.serving.catalogue_requests import DIGEST, digest_of
from tfagents_lite.serving.list_signature import ListSignature
from tfagents_lite.serving.protocol import Arrays, named_paths
from tfagents_lite.serving.signature import Conditions, Tensors, shape_conditions
from tfagents_lite.serving.table_signature import Labels, TableSignature, describe_labels, dtype_of


class CatalogueSignature(TableSignature):
    """Each row brings its own items: their ids, an array for each feature, and how many are not padding."""

    _plain: ListSignature

    def __init__(self, policy: Policy, columns: Columns) -> None:
        super().__init__(policy, columns, ListSignature(policy), (DIGEST,))
        assert columns.catalogue
        catalogue, taken = columns.catalogue, [*self.specs, *self.actions]
        names = named_paths("catalogue", [(catalogue.name,), *((x.name,) for x in catalogue.features)], taken)
        self._id_column, self._ids = catalogue.name, names[(catalogue.name,)]
        self._length = named_paths("length", [("catalogue",)], taken)[("catalogue",)]
        self._features = {names[(x.name,)]: x for x in catalogue.features}
        self._feature_labels = {name: Labels(x) for name, x in self._features.items() if x.labels}
        self.tables += [labels.table for labels in self._feature_labels.values()]
        self._id_dtype = id_array(catalogue.items.ids).dtype
        dtypes = {self._ids: tf.as_dtype(self._id_dtype)} | {name: dtype_of(x) for name, x in self._features.items()}
        self.specs |= {name: tf.TensorSpec([None, None], dtype, name) for name, dtype in dtypes.items()}
        self.specs[self._length] = tf.TensorSpec([None], tf.int32, self._length)
        plain_names, self._plain_length = self._plain.layout.names, self._plain.layout.tables[0].length
        self._plain_features = {name: plain_names[catalogue.name, x.name] for name, x in self._features.items()}
        self._digest = digest_of(columns)

    def examples(self, count: int, spread: int = 2) -> Arrays:
        plain = self._plain.examples(count, spread)
        items = {self._length: plain.pop(self._plain_length)}
        for name, column in self._features.items():
            values = plain.pop(self._plain_features[name])
            items[name] = decode([column], {column.name: values})[column.name]
        ids = np.tile(np.arange(values.shape[1]), (count, 1))
        items[self._ids] = (ids.astype(str) if self._id_dtype.hasobject else ids).astype(self._id_dtype)
        return self._in_columns(plain) | items

    def trials(self) -> list[Arrays]:
        return [self.examples(8, spread) for spread in (4, 19, 0)]

    def settle_ties(self, inputs: Arrays, outputs: Arrays) -> Arrays:
        """Only rounding decides between equal items, so a pick is given as the first that is like it."""
        (action,) = self.actions
        places = outputs[action].astype(np.int64)  # In the examples, an id is its item's place.
        for row, place in enumerate(places):
            places[row] = np.all([inputs[x][row] == inputs[x][row, place] for x in self._features], axis=0).argmax()
        return outputs | {action: places}

    def describe(self, name: str) -> dict[str, Any]:
        if name == self._length:
            return {"most": MOST_ITEMS}
        if name == self._ids:
            return {"ids": self._id_column, "length": self._length}
        if name in self._features:
            column = self._features[name]
            return {"feature": column.name, "length": self._length} | describe_labels(column)
        is_per_item = name not in (*self.specs, *self.actions) and "length" in self._plain.describe(name)
        return {"length": self._length} if is_per_item else super().describe(name)

    def describe_spaces(self) -> dict[str, Any]:
        return self._plain.describe_spaces()

    def describe_for_client(self) -> dict[str, Any]:
        """A client reads rows and catalogues as `predict` does, so it is told the columns, with the learnt items."""
        names = {
            "state": {member: self._names[member] for x in self._columns.state for member in x.members},
            "features": {column.name: name for name, column in self._features.items()},
            "ids": self._ids,
            "id_dtype": self._id_dtype.name,
            "length": self._length,
            "action": self._names[self._id_column],
        }
        return super().describe_for_client() | {"catalogue": {"digest": self._digest, "names": names}}

    def _step(self, inputs: Tensors, noise: tf.Tensor | None) -> Tensors:
        outputs, (action,) = super()._step(inputs, noise), self.actions
        chosen = tf.gather(inputs[self._ids], outputs[action], batch_dims=1)
        return outputs | {action: chosen, DIGEST: tf.fill([self._batch_size(inputs)], self._digest)}

    def _encoded(self, inputs: Tensors) -> Tensors:
        encoded = super()._encoded(inputs) | {self._plain_length: inputs[self._length]}
        for name, plain in self._plain_features.items():
            labels = self._feature_labels.get(name)
            encoded[plain] = labels.indices(inputs[name]) if labels else inputs[name]
        return encoded

    def _stages(self) -> list[Conditions]:
        return [self._shape_conditions, self._length_conditions, self._label_conditions, self._item_conditions]

    def _shape_conditions(self, inputs: Tensors) -> Iterator[tuple[tf.Tensor, str]]:
        as_wide_as = dict.fromkeys([self._ids, *self._features], self._ids)
        return shape_conditions(inputs, self.specs, self._batch_size(inputs), as_wide_as)

    def _length_conditions(self, inputs: Tensors) -> Iterator[tuple[tf.Tensor, str]]:
        lengths, most = inputs[self._length], tf.minimum(tf.shape(inputs[self._ids])[1], MOST_ITEMS)
        problem = f"{self._length} must be from 1 to the width of {self._ids}, and at most {MOST_ITEMS:,}."
        yield (lengths >= 1) & (lengths <= most), problem

    def _item_conditions(self, inputs: Tensors) -> Iterator[tuple[tf.Tensor, str]]:
        places = tf.where(tf.sequence_mask(inputs[self._length]))
        real = inputs | {name: tf.gather_nd(inputs[name], places) for name in (self._ids, *self._features)}
        yield from self._finite_conditions(real)
        for name, labels in self._feature_labels.items():
            yield labels.indices(real[name]) >= 0, labels.refusal(name)
        codes = tf.unique(real[self._ids], tf.int64).idx
        pairs = tf.unique(places[:, 0] * tf.size(codes, tf.int64) + codes).y
        yield tf.equal(tf.size(pairs), tf.size(codes)), f"{self._ids} holds an id twice in one row."
