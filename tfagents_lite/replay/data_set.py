"""A log's rows as experience: alone, or mixed with a replay."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.compiling import devices
from tfagents_lite.core import nests, spaces
from tfagents_lite.core.batch import Batch
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.trajectory import PolicyInput, Trajectory, unfold_batch, zero_where
from tfagents_lite.logs.arrays import chunks, pick_rows, shared_lists
from tfagents_lite.logs.log import Log
from tfagents_lite.logs.transitions import Transitions
from tfagents_lite.replay.buffer import ReplayBuffer
from tfagents_lite.replay.experience import ReplayedTransitions

if TYPE_CHECKING:
    from tfagents_lite.learning.learner import Learner

CHUNK_BYTES = 2**24


class DataSet(ReplayedTransitions):
    """A replay that is filled once, from an `rl.Log`. Its batches are like those of the learner's own replay."""

    pools_frames = False  # Its rows come in pieces of any length, which a frame pool cannot take.

    def __init__(self, learner: "Learner", log: Log | Transitions) -> None:
        self._learner = learner
        self.steps = steps = log if isinstance(log, Transitions) else _checked(log, learner)
        # Cloning needs no successor. A value does, and a row that was merely the last is no ending.
        self.rows = np.flatnonzero(steps.has_successor | steps.terminated | learner.on_policy)
        self._is_filled = False
        super().__init__(learner, learner.replay_settings(replay_capacity=len(self.rows)))
        self._stored = self._with_shared_lists_apart(steps)

    def resume(self) -> None:
        if not self._is_filled:
            self.copy_to(self.buffer)
            self._learner.ever_legal.add(self.steps.masks)
            self._is_filled = True

    def due(self, fresh: Batch | None) -> int:
        return 1

    def copy_to(self, buffer: ReplayBuffer) -> None:
        """Adds the latest rows that fit."""
        buffer.open(1, 1)
        left = min(len(self.rows), buffer.capacity)
        for chunk in self._chunks(self._stored if buffer is self.buffer else self.steps, self.rows[-buffer.capacity :]):
            buffer.add(unfold_batch(chunk, len(chunk.reward), 1))
            left -= len(chunk.reward)
            buffer.check_lists(left)

    def start(self, collector: Any, num_envs: int, steps: int) -> Any:
        raise ValueError("A DataSet takes no steps from an env: put it in an rl.Mix, or call fit(log).")

    def _with_shared_lists_apart(self, steps: Transitions) -> Transitions:
        """Where rows share their candidates, as with a catalogue, the replay holds an index into a table of them."""
        env_spaces = self._learner.env_spaces
        if not env_spaces.picks or (leaf := env_spaces.lists[-1]).rows or leaf.space.is_graph:
            return steps
        both = np.concatenate([leaf.pick(steps.observations), leaf.pick(steps.next_observations)])
        firsts, indices = shared_lists(both)
        if len(firsts) > len(steps.rewards) / 2:
            return steps
        table = devices.state_variable(tf.constant(both[firsts, 0]))
        self.buffer.shared_lists = [(leaf, lambda texts: table.sparse_read(tf.strings.to_number(texts, tf.int32)))]
        now, then = np.split(indices.astype(bytes).astype(object)[:, None], 2)
        return steps._replace(
            observations=nests.replaced(steps.observations, leaf.path, now),
            next_observations=nests.replaced(steps.next_observations, leaf.path, then),
        )

    def _chunks(self, steps: Transitions, rows: np.ndarray) -> Iterator[Trajectory]:
        policy = self._learner.policy
        goes_on = steps.goes_on[rows] & np.append(np.diff(rows) == 1, False)
        for piece in chunks(steps.observations, rows, CHUNK_BYTES, policy.mask_size + 4 * policy.state_size + 64):
            at = rows[piece]
            has_before = (at > 0) & steps.goes_on[at - 1]
            inputs = self._inputs(steps.observations, steps.masks, at, at - 1, has_before, 0)
            successor = self._inputs(steps.next_observations, steps.next_masks, at, at, at >= 0, 1)
            action, terminated = policy.codec.from_env(pick_rows(steps.actions, at)), steps.terminated[at]
            truncated = ~goes_on[piece] & ~terminated
            chunk = Trajectory(inputs, action, successor.reward, terminated, truncated, successor)
            chunk = tf.nest.map_structure(tf.convert_to_tensor, chunk)
            yield policy.torso.joiner.within(chunk) if policy.torso.joiner else chunk

    def _inputs(self, observations: Any, masks: Any, at: Any, before: Any, has_before: Any, later: int) -> PolicyInput:
        """A memory's state is not logged, so each sequence starts it from zeros and burns it in."""
        steps, policy, state = self.steps, self._learner.policy, ()
        if memory := policy.torso.memory:
            state = tf.zeros([len(at), policy.state_size - policy.codec.width * policy.uses_reward])
            if policy.uses_reward:
                taken = policy.codec.features(policy.codec.from_env(pick_rows(steps.actions, before)))
                state = memory.next_state(state, zero_where(tf.constant(~has_before), taken))
        reward, elapsed = np.float32(steps.rewards[before] * has_before), np.int32(steps.elapsed[at] + later)
        return PolicyInput(pick_rows(observations, at), masks[at] if policy.mask_size else (), state, reward, elapsed)


class Mix:
    """A replay in whose batches a `share` of the steps come from a data set. In all else it is that replay."""

    def __init__(self, replay: ReplayedTransitions, data_set: DataSet, share: float = 0.5) -> None:
        self._replay = checks.instance(ReplayedTransitions, "a replay, as DQN's or SAC's learner has")("replay", replay)
        self._data_set = checks.instance(DataSet, "an rl.DataSet")("data_set", data_set)
        self._logged = round(checks.number(0, 1)("share", share) * replay.batch_columns)
        if not 0 < self._logged < replay.batch_columns:
            raise ValueError(f"share={share} leaves one of the two out of a batch: change it, or raise batch_size.")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._replay, name)

    def resume(self) -> None:
        self._replay.resume()
        self._data_set.resume()
        steps, rows = self._data_set.steps, self._data_set.rows
        self._replay.streams.all[0].expect(steps.rewards[rows], steps.terminated[rows])

    def suits_xla(self) -> bool:
        return self._replay.suits_xla() and self._data_set.suits_xla()

    def sample(self, fresh: Batch | None) -> Batch:
        batches = self._data_set.draw(self._logged), self._replay.draw(self._replay.batch_columns - self._logged)
        return tf.nest.map_structure(lambda *parts: tf.concat(parts, axis=1), *batches)

    def write_back(self, batch: Batch, errors: tf.Tensor | None) -> None:
        errors = None if errors is None else tf.reshape(errors, batch.weight.shape)
        for experience, columns in ((self._data_set, slice(self._logged)), (self._replay, slice(self._logged, None))):
            own = tf.nest.map_structure(
                lambda x, columns=columns: None if x is None else x[:, columns], (batch, errors)
            )
            experience.write_back(*own)


def check_masks(steps: Transitions, env_spaces: EnvSpaces, needs_masks: bool | None) -> None:
    if not isinstance(steps.masks, np.ndarray):
        if needs_masks:
            raise ValueError("action_mask=True, but the log has no masks: pass action_masks=... to from_arrays.")
        return
    if steps.masks.shape[1] != (size := spaces.mask_size(env_spaces.action)):
        raise ValueError(f"The log's masks have {steps.masks.shape[1]} entries, but {env_spaces.action} needs {size}.")
    if not (legal := spaces.are_legal(env_spaces.action, steps.actions, steps.masks)).all():
        raise ValueError(f"The log's actions[{legal.argmin()}] is not allowed by that step's mask.")


def _checked(log: Log, learner: "Learner") -> Transitions:
    if checks.instance(Log, "an rl.Log")("log", log).rewards is None:
        raise ValueError("A DataSet needs rewards, and this log has none: name them with reward=...")
    if learner.streams.info_keys:
        raise ValueError(f"A log has no info, so it cannot give a reward stream {list(learner.streams.info_keys)}.")
    if learner.policy.own_state_size:
        raise ValueError("A log does not say which state this policy was in, such as QUOTA's option: use DQN or QRDQN.")
    steps = Transitions.of(log, learner.env_spaces)
    check_masks(steps, learner.env_spaces, learner.settings.action_mask)
    for doubt in steps.doubts(log):
        raise ValueError(doubt)
    return steps
