"""From the features of candidates to the logits of picking them."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from tfagents_lite.core.picks import Picks, WithItems
from tfagents_lite.models.list_encoder import Modulation, linear
from tfagents_lite.models.torso import Torso


class Recall(keras.Layer):
    """Shows each candidate what the memory holds. The items were encoded before it, from their own step alone."""

    def __init__(self, torso: Torso) -> None:
        super().__init__(name="recall")
        self.modulation = Modulation(torso.size, torso.trunk.item_size, "modulation") if torso.memory else None
        self.built = True

    def added_to(self, features: WithItems) -> tf.Tensor:
        if not self.modulation:
            return features.items
        return self.modulation.apply(features.items, features.vector, features.segments)


class Scorer(keras.Layer):
    """The actor of a policy with candidates. In a slate, each turn's scores depend on the items picked so far."""

    def __init__(self, torso: Torso) -> None:
        super().__init__(name="actor")
        self._env_spaces, size = torso.env_spaces, torso.trunk.item_size
        self.recall, self.hidden = Recall(torso), linear(size, size, "hidden")
        self.logit = linear(size, 1, "logit", gain=0.01, use_bias=False)
        if (picks := torso.env_spaces.picks) > 1:
            self.after_picks = Modulation(2 * size + picks, size, "after_picks")
        self.built = True

    def distribution(self, features: WithItems) -> Picks:
        hidden, segments = self.hidden(self.recall.added_to(features)), features.segments

        def logits_after(earlier: Sequence[tf.Tensor]) -> tf.Tensor:
            rows = hidden
            if earlier:
                picked = features.at(tf.stack(earlier, axis=1))
                turn = tf.one_hot(tf.zeros_like(earlier[0]) + len(earlier), self._env_spaces.picks)
                so_far = tf.concat([tf.reduce_sum(picked, axis=1), picked[:, -1], turn], axis=1)
                rows = self.after_picks.apply(hidden, so_far, segments)
            return segments.pad(self.logit(tf.nn.relu(rows)), tf.shape(features.legal)[2])[..., 0]

        return Picks(self._env_spaces, logits_after, features.legal)
