"""The signature of a policy with lists. It drops their padding before anything else sees it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.core import spaces
from tfagents_lite.core.distributions import ILLEGAL
from tfagents_lite.core.items import Items
from tfagents_lite.core.masks import NO_ACTION
from tfagents_lite.core.nests import LINK
from tfagents_lite.core.picks import fills_slate
from tfagents_lite.core.trajectory import Nest
from tfagents_lite.models.policy import Policy
from tfagents_lite.serving.padding import Layout, Padded
from tfagents_lite.serving.protocol import Arrays
from tfagents_lite.serving.signature import Conditions, Signature, Tensors, shape_conditions

_PAST_THE_END = {"probabilities": 0.0, "q_values": ILLEGAL, "quantiles": 0.0, "uncertainty": 0.0}
"""The outputs with an entry for each candidate, and what they hold where there is none."""


class ListSignature(Signature):
    """Its inputs are those of a `Layout`. A mask of candidates is always `action_mask`, and is padded as they are."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self.layout = layout = Layout(policy.env_spaces)
        self._picks, self._candidates = policy.env_spaces.picks, layout.candidates
        self._padded = {name: padded for padded in layout.tables for name in padded.arrays}
        """For each input that has a width, the list that it belongs to."""
        rows = {name: (leaf.space.shape, leaf.space.dtype) for name, leaf in layout.leaves.items()}
        rows |= {padded.length: ((), tf.int32) for padded in layout.tables}
        rows |= {name: (x.shape[1:], x.dtype) for name, x in self.specs.items() if name not in self.observations}
        if self._candidates and policy.mask_size:
            self._padded["action_mask"] = self._candidates
            rows["action_mask"] = ((self._picks,) if self._picks > 1 else (), tf.bool)
        self.observations = layout.leaves
        self.specs = {
            name: tf.TensorSpec([None, *[None] * (name in self._padded), *shape], dtype, name)
            for name, (shape, dtype) in rows.items()
        }

    def describe(self, name: str) -> dict[str, Any]:
        padded = self._candidates if name in _PAST_THE_END else self._padded.get(name)
        most = next(({"most": x.most} for x in self.layout.tables if x.length == name), {})
        return super().describe(name) | ({"length": padded.length} if padded else most)

    def describe_spaces(self) -> dict[str, Any]:
        return self.layout.to_json()

    def examples(self, count: int, spread: int = 2) -> Arrays:
        """The first row's lists have `spread` more items than they must, and the others' have from none to so many."""
        generator, width = np.random.default_rng(spread), self._picks + spread + 1
        drawn = super().examples(count * width)
        examples = {name: array[:count] for name, array in drawn.items()}
        for tables in self.layout.lists.values():
            for padded in tables:
                least = self._picks if padded is self._candidates else 0
                lengths = least + np.r_[spread, generator.integers(spread + 1, size=count - 1)]
                examples[padded.length] = np.minimum(lengths, padded.most).astype(np.int32)
                for name in padded.arrays:
                    rows = drawn[name].reshape(count, width, *drawn[name].shape[1:])
                    examples[name] = rows[:, : max(examples[padded.length][0], 1) + (count > 1)].copy()
            for edges in tables[1:]:
                nodes = examples[tables[0].length]
                examples[_links(edges)] %= np.maximum(nodes, 1)[:, None, None]
                examples[edges.length] *= nodes > 0
        if padded_like := self._padded.get("action_mask"):
            shape = (*examples[padded_like.arrays[0]].shape[:2], *self.specs["action_mask"].shape[2:])
            examples["action_mask"] = generator.random(shape) < 0.7
            examples["action_mask"][:, : self._picks] = True
        return examples

    def trials(self) -> list[Arrays]:
        """The last has lists as short as they can be, and graphs with no edges."""
        return [self.examples(8, spread) for spread in (4, 19, 0)]

    def settle_ties(self, inputs: Arrays, outputs: Arrays) -> Arrays:
        """Only rounding decides between equal candidates, so a pick is given as the first that is like it."""
        if not (padded := self._candidates):
            return outputs
        actions, start = outputs["action"].copy(), spaces.categories(self.policy.env_spaces.action)[1]
        for row, picks in enumerate(actions.reshape(len(actions), -1)):
            places = range(inputs[padded.length][row])
            items = [padded.table.pack([inputs[name][row, [place]] for name in padded.arrays]) for place in places]
            picks[:] = start + [items.index(items[x]) if x in places else x for x in (picks - start).tolist()]
        return outputs | {"action": actions}

    def _step(self, inputs: Tensors, noise: tf.Tensor | None) -> Tensors:
        outputs = super()._step(inputs, noise)
        if not self._candidates:
            return outputs
        is_real = _is_real(self._candidates, inputs)
        for name in outputs.keys() & _PAST_THE_END.keys():
            # The policy's are as wide as the longest list.
            values, others = outputs[name], len(outputs[name].shape) - 2
            wide = tf.pad(values, [[0, 0], [0, tf.shape(is_real)[1] - tf.shape(values)[1]], *[[0, 0]] * others])
            outputs[name] = tf.where(is_real[:, :, None] if others else is_real, wide, _PAST_THE_END[name])
            outputs[name].set_shape([None, None, *values.shape[2:]])
        return outputs

    def _observation(self, inputs: Tensors) -> Nest:
        real = self._without_padding(inputs)

        def items(padded: Padded, *edges: Padded) -> Items:
            values = spaces.pack(padded.table.space, [real[name] for name in padded.arrays])
            return Items(values, real[padded.length], *map(items, edges))

        lists, names = self.layout.lists, self.layout.names
        return spaces.map_leaves(
            lambda leaf: items(*lists[leaf.path]) if leaf.is_list else real[names[leaf.path]], self.layout.observation
        )

    def _without_padding(self, inputs: Tensors) -> Tensors:
        """With the items of each list end to end, `[M, ...]`."""
        real = dict(inputs)
        for padded in self.layout.tables:
            places = tf.where(_is_real(padded, inputs))
            real |= {name: tf.gather_nd(inputs[name], places) for name in padded.arrays}
        return real

    def _mask(self, inputs: Tensors) -> Nest:
        if "action_mask" not in self._padded or self._picks == 1:
            return super()._mask(inputs)
        return tf.concat(tf.unstack(inputs["action_mask"], self._picks, axis=2), axis=1)

    def _stages(self) -> list[Conditions]:
        return [self._shape_conditions, self._length_conditions, self._item_conditions, self._mask_conditions]

    def _shape_conditions(self, inputs: Tensors) -> Iterator[tuple[tf.Tensor, str]]:
        as_wide_as = {name: padded.arrays[0] for name, padded in self._padded.items()}
        return shape_conditions(inputs, self.specs, self._batch_size(inputs), as_wide_as)

    def _length_conditions(self, inputs: Tensors) -> Iterator[tuple[tf.Tensor, str]]:
        for _, (first, *_), name, _ in self.layout.tables:
            fits = (inputs[name] >= 0) & (inputs[name] <= tf.shape(inputs[first])[1])
            yield fits, f"{name} must be from 0 to the width of {first}."

    def _item_conditions(self, inputs: Tensors) -> Iterator[tuple[tf.Tensor, str]]:
        for padded in self.layout.tables:
            name, kind = padded.length, "candidates" if padded is self._candidates else "entries"
            yield inputs[name] <= padded.most, f"{name} is too large: this policy takes at most {padded.most:,} {kind}."
        if self._candidates:
            name, picks = self._candidates.length, self._picks
            problem = f"is too few for a slate of {picks}" if picks > 1 else "is 0, so there is no candidate to pick"
            yield inputs[name] >= picks, f"{name} {problem}."
        for nodes, edges in (tables for tables in self.layout.lists.values() if len(tables) > 1):
            links = inputs[_links(edges)]
            are_nodes = tf.reduce_all((links >= 0) & (links < inputs[nodes.length][:, None, None]), axis=2)
            yield are_nodes | ~_is_real(edges, inputs), f"{_links(edges)} holds an edge to no node."
        real = self._without_padding(inputs)
        yield from self._finite_conditions(real)
        yield from self._range_conditions(real)

    def _mask_conditions(self, inputs: Tensors) -> Iterator[tuple[tf.Tensor, str]]:
        if not (padded := self._padded.get("action_mask")):
            yield from super()._mask_conditions(inputs)
            return
        by_pick = tf.reshape(self._mask(inputs), [self._batch_size(inputs), self._picks, _width(padded, inputs)])
        slate = f": it leaves too few items for a slate of {self._picks}" if self._picks > 1 else ""
        yield fills_slate(by_pick & _is_real(padded, inputs)[:, None]), f"action_mask {NO_ACTION}{slate}."


def _width(padded: Padded, inputs: Tensors) -> tf.Tensor:
    return tf.shape(inputs[padded.arrays[0]])[1]


def _is_real(padded: Padded, inputs: Tensors) -> tf.Tensor:
    """bool `[batch, width]`: False for the padding."""
    return tf.range(_width(padded, inputs)) < inputs[padded.length][:, None]


def _links(edges: Padded) -> str:
    return edges.arrays[[leaf.path for leaf in edges.table.leaves].index((LINK,))]
