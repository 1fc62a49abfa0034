"""What the estimators and the checks of `estimate_value` share."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfagents_lite.analysis.candidates import Candidate
from tfagents_lite.distributions import ILLEGAL
from tfagents_lite.learning.log_model import LogModel
from tfagents_lite.logs.logged_arrays import pick_rows
from tfagents_lite.trajectory import Nest


class Decisions(NamedTuple):
    """What the policy does in each logged state."""

    actions: Nest
    known: np.ndarray
    """Whether the action is in the log's space, and legal."""
    matches: np.ndarray
    """Whether it is the logged action."""
    log_probs: np.ndarray
    """Of the action, under the learnt logging policy."""

    @classmethod
    def of(cls, candidate: Candidate, model: LogModel) -> "Decisions":
        actions, known = candidate.act(model.steps.observations, model.steps.masks)

        def log_prob(rows: np.ndarray) -> tf.Tensor:
            situation, action = pick_rows((model.situations, actions), rows)
            return model.behaviour(situation).log_prob(model.codec.from_env(action))

        pairs = zip(tf.nest.flatten(actions), tf.nest.flatten(model.steps.actions), strict=True)
        same = np.all([(ours == logged).reshape(len(known), -1).all(axis=1) for ours, logged in pairs], axis=0)
        return cls(
            actions, known, same & known, np.where(known, model.held_out(log_prob, np.arange(len(known))), ILLEGAL)
        )
