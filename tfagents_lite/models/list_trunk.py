"""The trunk of an observation that has lists."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tfagents_lite.core import spaces
from tfagents_lite.core.distributions import join
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.items import Segments, items_of
from tfagents_lite.core.trajectory import Nest
from tfagents_lite.models.encoders import DefaultEncoder, Trunk
from tfagents_lite.models.list_encoder import ListEncoder
from tfagents_lite.models.plain_list import PlainList
from tfagents_lite.models.preprocessing import Preprocessor


class ListTrunk(keras.Layer):
    """Gives what is in no list, and a summary of each list. The candidates come last, and are told all the others.

    Args:
        encoder: the user's. It embeds the candidates, or if there are none the items of the only list.
    """

    takes_lists = True

    def __init__(
        self,
        env_spaces: EnvSpaces,
        units: Sequence[int],
        normalize: bool,
        encoder: keras.Layer | None = None,
        raw_inputs: Any = False,
        name: str = "trunk",
    ) -> None:
        super().__init__(name=name)
        self._env_spaces, leaves, rest = env_spaces, env_spaces.lists, env_spaces.rest
        if encoder and len(leaves) > 1 and not env_spaces.picks:
            names = " or ".join(leaf.name("observation") for leaf in leaves)
            raise ValueError(f"An encoder embeds the items of one list, and here that could be {names}: leave it out.")
        self.rest = Trunk(rest, DefaultEncoder(rest), normalize, name="rest") if spaces.leaves(rest) else None
        # Its `pools_goals` and `convert` serve those parts that look at what is in no list.
        self.preprocessor = self.rest.preprocessor if self.rest else Preprocessor(rest, normalize)
        self.size = rest_size = self.rest.size if self.rest else 0
        self.lists: list[Any] = []
        for index, leaf in enumerate(leaves):
            space = leaf.space.tables[0].space
            if encoder and leaf is leaves[-1]:
                names_list = not isinstance(raw_inputs, bool) and tuple(raw_inputs) == leaf.path[:1] != ()
                trunk = Trunk(space, encoder, normalize, names_list or raw_inputs, given="items")
            else:
                trunk = Trunk(space, DefaultEncoder(space), normalize)
            context_size, marks = (self.size, env_spaces.picks) if leaf.is_candidates else (rest_size, 0)
            if units:
                self.lists.append(ListEncoder(leaf, trunk, units, context_size, min(marks, 1), f"list_{index}"))
            else:
                self.lists.append(PlainList(leaf, trunk, f"list_{index}"))
            self.size += self.lists[-1].size
        self.item_size = self.lists[-1].item_size
        self.built = True

    def update_statistics(self, observation: Nest) -> None:
        if self.rest:
            self.rest.update_statistics(observation)
        for leaf, encoder in zip(self._env_spaces.lists, self.lists, strict=True):
            encoder.update_statistics(items_of(leaf, observation))

    def encode(self, observation: Nest, training: bool = False) -> tf.Tensor:
        """`[N, size]`, as if every candidate were legal."""
        return self.encode_with_items(observation, None, training)[0]

    def encode_with_items(
        self, observation: Nest, legal: tf.Tensor | None, training: bool = False
    ) -> tuple[tf.Tensor, tf.Tensor, Segments]:
        """With the last list's items `[M, item_size]`. `legal` is as `legal_places` gives it."""
        rest = [self.rest.encode(observation, training)] if self.rest else []
        features = list(rest)
        others: list[tf.Tensor] = []
        for leaf, encoder in zip(self._env_spaces.lists, self.lists, strict=True):
            items = items_of(leaf, observation)
            segments = Segments.of(items.lengths)
            context, marks = (rest + others, [_is_legal(legal, segments)]) if leaf.is_candidates else (rest, [])
            rows, summary, for_others = encoder.encode(items, segments, context, marks, training)
            features.append(summary)
            others.append(for_others)
        return join(features), rows, segments


def _is_legal(legal: tf.Tensor | None, segments: Segments) -> tf.Tensor:
    """`[M, 1]`. An item that is masked stays in view, since it may matter to the others, and is marked."""
    if legal is None:
        return tf.ones_like(segments.owners, tf.float32)[:, None]
    shares = tf.reduce_mean(tf.cast(legal, tf.float32), axis=1)
    return tf.gather_nd(shares, tf.stack([segments.owners, segments.places], axis=1))[:, None]
