"""The one round of training: a learner, and the experience that feeds it."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.compiling import graph
from tfagents_lite.core.batch import Batch
from tfagents_lite.core.trajectory import Nest, Rollout, fold_batch, shape_of, take
from tfagents_lite.learning.exploration import PinkNoise
from tfagents_lite.learning.guidance import cloning, leash
from tfagents_lite.learning.guidance.teacher import Teacher
from tfagents_lite.learning.learner import Learner
from tfagents_lite.learning.list_memory import ListMemory
from tfagents_lite.models.policy import Policy
from tfagents_lite.replay.experience import Experience
from tfagents_lite.system import private

_STATISTICS_BATCH = 256
_INFO_KEYS = "info.keys"


class Trainer:
    """Takes in a source's rollout, and makes the updates that are due."""

    def __init__(self, learner: Learner, experience: Experience) -> None:
        self.learner, self.experience, self.context = learner, experience, learner.context
        self.next_review = _review_after(0)
        """The env step at which `between_calls` is to review the normalisers."""
        spaces = learner.env_spaces
        self._list_memory = ListMemory(spaces, learner.settings.given) if spaces.lists else None
        self.last_step = 0
        """The env step up to which rollouts are expected, for the replays' memory."""
        self.teacher: Teacher | None = None
        """The rule that the learner's guide is a clone of, while this process has it."""

    def start(self, num_envs: int, steps: int) -> Policy:
        """Makes room for `[steps, num_envs]` rollouts, before `learn` is traced. Returns the policy that collects."""
        learner = self.learner
        columns = 1 if learner.whole_episodes else num_envs
        learner.streams.start(columns)
        learner.tasks.start(columns, None if self.experience.buffer else steps)
        collector = learner.guided(self.experience.start(learner.collector(num_envs), num_envs, steps))
        return PinkNoise(collector, num_envs) if learner.settings.correlated_noise else collector

    def resume(self, follows_on: bool = False) -> None:
        """Called eagerly before training goes on. With `follows_on`, the stored steps lead straight to the next."""
        self.next_review = _review_after(int(self.context.env_steps))
        self._next_leash_review = leash.review_after(int(self.context.env_steps))
        self.learner.resume()
        if self._list_memory:
            self._list_memory.measure()
        if not follows_on:
            self.learner.tasks.resume()
            self.experience.resume()
        self.learner.between_rollouts()

    def learn(self, rollout: Rollout | None) -> None:
        """One round. On a log there is no rollout."""
        learner = self.learner
        if rollout is None:
            self._update_as_due(None)
        else:
            if self._list_memory:
                rollout = self._list_memory.checked_rollout(rollout)
            fresh = learner.receive(learner.torso.joiner.within(rollout) if learner.torso.joiner else rollout)
            observations, steps_before = fold_batch(fresh.inputs.observation), tf.identity(learner.optimizer.iterations)
            if learner.guide:
                learner.leash.notice(rollout.trajectory)
            if not learner.on_policy:
                learner.update_statistics(observations)
            self.experience.add(fresh)
            self._update_as_due(fresh)
            if learner.on_policy:
                # Update the statistics last: PPO's ratio needs those that the rollout used.
                learner.update_statistics(observations)
                self._update_batch_statistics(observations, learner.optimizer.iterations - steps_before)
        learner.between_rollouts()

    def next_pause(self) -> int:
        """The env step by which `between_calls` is needed."""
        pause = min(self.experience.next_pause(), self.next_review)
        return min(pause, self._next_leash_review) if self.learner.guide else pause

    def between_calls(self) -> None:
        """Called eagerly, for what a graph cannot do."""
        self.experience.between_calls()
        steps = int(self.context.env_steps.numpy())
        for store in self._stores().values() if self.learner.env_spaces.lists else ():
            store.check_lists(max(0, self.last_step - steps))
        if steps >= self.next_review:
            self.next_review = _review_after(steps)
            self.learner.review()
        if self.learner.guide and steps >= self._next_leash_review:
            self._next_leash_review = leash.review_after(steps)
            self._review_leash()

    def finish(self) -> None:
        if self.teacher:  # With no freedom, the clone has not acted yet, and is about to.
            self.teacher.teach(at_once=not self.learner.leash.freedom)
        for minimizer in self.learner.minimizers.values():
            minimizer.finalize()

    def suits_xla(self) -> bool:
        """Whether all of `learn` should be one XLA program."""
        return graph.suits_xla(self.learner) and not self.learner.whole_episodes and self.experience.suits_xla()

    def replay_arrays(self) -> dict[str, Any]:
        """What `save(replay=True)` stores. Each is an array, or a `Head` if it can be large."""
        arrays = {prefix + key: x for prefix, store in self._stores().items() for key, x in store.arrays().items()}
        if self.experience.buffer and arrays and self.learner.streams.info_keys:
            arrays[_INFO_KEYS] = np.array(self.learner.streams.info_keys)
        return arrays

    def restore_replay(self, arrays: dict[str, np.ndarray]) -> None:
        saved, wanted = list(map(str, arrays.pop(_INFO_KEYS, ()))), list(self.learner.streams.info_keys)
        if self.experience.buffer and arrays and saved != wanted:
            raise ValueError(
                f"The saved replay holds the info keys {saved}, so intrinsic cannot read {wanted}. To do without that "
                "replay, load the agent as it is, and save it without replay=True."
            )
        for prefix, store in self._stores().items():
            if own := {key.removeprefix(prefix): arrays.pop(key) for key in list(arrays) if key.startswith(prefix)}:
                store.restore(own)

    def _review_leash(self) -> None:
        learner, was_alone = self.learner, not self.learner.leash.freedom
        if was_alone and learner.guide and learner.guide.kind == "log":
            cloning.check_order(learner.guide.clone, learner.policy)
        learner.leash.review(learner.streams)
        if memory := learner.leash.memory():
            of_statistics, of_replay = memory
            learner.forget(of_statistics)
            if self.experience.buffer:
                self.experience.buffer.keep_latest(of_replay)
        if self.teacher:
            self.teacher.teach(at_once=was_alone and bool(learner.leash.freedom))

    def _stores(self) -> dict[str, Any]:
        stores = {"recent.": self.learner.tasks.replay, "": self.experience.buffer}
        return {prefix: store for prefix, store in stores.items() if store}

    def _update_as_due(self, fresh: Batch | None) -> None:
        """`fresh` is the round's rollout, or None on a log."""
        due = self.experience.due(fresh)
        if warmup_steps := self.learner.streams.warmup_steps:
            due = tf.where(self.context.env_steps > warmup_steps, tf.cast(due, tf.int32), 0)
        if isinstance(due, int) and due <= 1:
            if due:
                self._update(fresh)
        else:
            graph.repeat(due, lambda _: self._update(fresh))

    def _update(self, fresh: Batch | None) -> None:
        learner, batch = self.learner, self.experience.sample(fresh)
        if self._list_memory:
            batch = self._list_memory.checked_batch(batch)
        with learner.taking_notes() as notes:
            if fresh is None:
                learner.learn_from_log(batch)
            else:
                learner.update(learner.prepare(batch))
        self.experience.write_back(batch, notes.get("td_error"))

    def _update_batch_statistics(self, observations: Nest, gradient_steps: tf.Tensor) -> None:
        """An on-policy loss runs with `training=False`, so BatchNormalization gets its batches here: one a step."""
        encoder, count = self.learner.settings.encoder, shape_of(tf.nest.flatten(observations)[0])[0]
        if encoder is None or len(private.learnable_weights(encoder)) == len(encoder.weights):
            return

        def observe(_: tf.Tensor) -> None:
            rows = tf.random.stateless_uniform([_STATISTICS_BATCH], self.context.seed(), 0, count, tf.int32)
            self.learner.torso.trunk.encode(take(observations, rows), training=True)

        graph.repeat(gradient_steps, observe)


def _review_after(env_steps: int) -> int:
    """Reviews come at fixed steps, so that a seed gives the same run however it is cut into calls."""
    step = 512
    while step <= env_steps:
        step = 2 * step if step < 4096 else int(1.1 * step)
    return step
