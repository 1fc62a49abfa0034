"""A rule in Python, which acts first and then labels the states that the agent visits (DAgger, Ross et al. 2011)."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.core.trajectory import Nest, concatenate
from tfagents_lite.learning.guidance.cloning import Cloning, Examples
from tfagents_lite.learning.guidance.leash import Leash
from tfagents_lite.logs.arrays import count_rows, pick_rows

Rule = Callable[[Nest, Nest], Nest]
"""From batches of observations and masks to checked actions."""
_MOST_ROWS, _MOST_BYTES = 50_000, 2**28
_GROWTH = 1.5
"""The clone is trained again whenever the rule has answered so many times as often."""
_UPDATES = 1500
_ANSWERS_TO_RECOGNISE, _ANSWERS_TO_REPLACE = 64, 1000
_USUAL_SLIP = 0.1
"""The clone's agreement with the same rule moves by about this much as the states change."""


class Teacher:
    """The rule is asked once for each step, in order, and only about states that really came."""

    def __init__(self, leash: Leash, cloning: Cloning) -> None:
        self._leash, self._cloning = leash, cloning
        self._lock, self._random = threading.Lock(), np.random.default_rng(0)
        self._new: list[Examples] = []
        self._kept: Examples | None = None
        self._given: Any = None
        self._may_be_another = False
        self._untaught = self._new_bytes = 0

    def ask(self, rule: Rule, given: Any) -> None:
        """From now on. Only its answers can show whether a new object that the user has `given` is the same rule."""
        if given is not self._given and self._leash.taught.numpy():
            self._keep_new()
            self._may_be_another = True
        self._rule, self._given = rule, given

    def answer(self, observation: Nest, action_mask: Nest) -> Nest:
        # Copies, since the rule may change what it is given, and TensorFlow reuses its buffers.
        seen = tf.nest.map_structure(np.array, (observation, action_mask))
        with self._lock:
            action = self._rule(*tf.nest.map_structure(np.array, seen))
            self._new.append(examples := Examples(seen[0], seen[1], action))
            self._untaught += count_rows(action)
            self._new_bytes += sum(x.nbytes for x in tf.nest.flatten(examples))
        return action

    def teach(self, at_once: bool = False) -> None:
        """Trains the clone if that is due, or `at_once` if there is anything new."""
        leash, untaught = self._leash, self._untaught
        is_full = len(self._new) > _MOST_ROWS / 10 or self._new_bytes > _MOST_BYTES / 10
        has_grown = untaught >= (_GROWTH - 1) * leash.taught.numpy()
        if self._may_be_another:
            answers = sum(count_rows(x.action) for x in self._new[:])
            if answers < _ANSWERS_TO_RECOGNISE or not self._is_recognised(answers):
                return
            if answers >= _ANSWERS_TO_REPLACE or is_full or has_grown:
                # A correction may be too small to show, and the earlier answers would go on teaching the fault.
                self._kept, self._may_be_another, at_once = None, False, True
        is_due = untaught and (at_once or has_grown)
        if is_due or is_full:
            if self._new and leash.taught.numpy():
                leash.agreement.assign(self._cloning.agreement(concatenate(self._new[:])))
            self._keep_new()
        if is_due and self._kept:
            self._untaught -= untaught
            leash.taught.assign_add(untaught)
            self._cloning.fit(self._kept, _UPDATES)

    def _is_recognised(self, answers: int) -> bool:
        """Starts again if the clone foresees clearly fewer of the answers than it did."""
        leash, before = self._leash, float(self._leash.agreement.numpy())
        noise = np.sqrt(before * (1 - before) / answers)
        if self._cloning.agreement(concatenate(self._new[:])) >= max(before - _USUAL_SLIP - 3 * noise, before / 2):
            return True
        self._kept, self._may_be_another = None, False
        leash.taught.assign(0)
        leash.restart()
        return False

    def _keep_new(self) -> None:
        """Beyond the limits, rows are dropped at random, so the latest states count most."""
        with self._lock:
            parts, self._new, self._new_bytes = self._new, [], 0
        if not parts:
            return
        new = concatenate(parts)
        self._cloning.notice(new)
        kept = concatenate([self._kept, new]) if self._kept else new
        count, size = count_rows(kept.action), sum(x.nbytes for x in tf.nest.flatten(kept))
        most = min(_MOST_ROWS, count * _MOST_BYTES // size)
        self._kept = kept if count <= most else pick_rows(kept, self._random.choice(count, most, replace=False))
