"""Where batches come from, and when an update is due."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from tfagents_lite.core.batch import Batch
from tfagents_lite.core.trajectory import Nest, PolicyInput, Trajectory, fold_batch, select, take, unfold_batch
from tfagents_lite.losses.returns import n_step_sums
from tfagents_lite.models.policy import Choice, Collector, Policy
from tfagents_lite.replay.buffer import ReplayBuffer
from tfagents_lite.replay.ring import step_specs

if TYPE_CHECKING:
    from tfagents_lite.learning.learner import Learner
    from tfagents_lite.logs.transitions import Transitions

GROUP_UPDATES, GROUP_STEPS = 16, 64
"""Beside a host env, launching the update's program costs as much as ten small updates. So by default
so many of them run together, unless that takes more than so many env steps."""
SEQUENCE_STEPS = 16
_LIVE_STEPS_WITH_MEMORY = 256
"""A replayed sequence runs within one rollout of a live system, which many episodes may share."""


class Experience:
    """The latest rollout, learnt from once and dropped. The other kinds add a store to this."""

    buffer: ReplayBuffer | None = None
    warmup_steps = 0
    """The env steps before the first update."""
    is_prompt = False
    """Whether a live system hands it each answered step as soon as it can, in rollouts of any length."""
    starts_from_log = True
    """Whether its replay, if it has one, is to be filled from the log that the agent last learnt from."""

    def __init__(self, learner: "Learner") -> None:
        self.settings, self.streams, self.context = learner.settings, learner.streams, learner.context

    def rollout_steps(self, num_envs: int, grouped: bool) -> int:
        """How many steps each env takes in a round. With `grouped` a round is costly, so short ones are joined."""
        return self.settings.rollout_steps or max(self.settings.rollout_size // num_envs, 8)

    def live_shape(self, num_envs: int) -> tuple[int, int]:
        """`[steps, columns]` of the rollouts that a live system's steps are sorted into."""
        return self.rollout_steps(num_envs, grouped=True), num_envs

    def start(self, collector: Policy, num_envs: int, steps: int) -> Policy:
        """Gets ready for rollouts `[steps, num_envs]`. Returns the policy that is to collect them."""
        return collector

    def take_log(
        self, steps: "Transitions", moments: np.ndarray | None, find_new: Callable[[], np.ndarray]
    ) -> "Experience | None":
        """May take in a log's new rows, and return the experience to train on. By default that is a `DataSet`."""
        return None

    def go_live(self) -> None:
        """The steps to come are a live system's."""

    def recent_since(self) -> float:
        """When its latest log began, if it matters that rows from before that are not taken for the newest."""
        return -np.inf

    def end_epoch(self) -> None:
        """Called eagerly, on a log."""

    def use_goals(self, goals: Any) -> None:
        """Takes the `Goals` of the present env, for hindsight."""

    def resume(self) -> None:
        """Called eagerly when the envs have been reset."""

    def skip_warm_up(self, skips: bool) -> None:
        """Counts the agent's earlier steps toward the warm-up, even if it was saved without its replay."""

    def rate_share(self, new_steps: int) -> float:
        """A factor on the learning rate. It rises while a skipped warm-up is made up for."""
        return 1.0

    def next_pause(self) -> int:
        """The env step by which `between_calls` should run again."""
        return 2**62

    def between_calls(self) -> None:
        """Called eagerly, for what a graph cannot do."""
        if self.buffer:
            self.buffer.between_calls()

    def suits_xla(self) -> bool:
        return not (self.buffer and self.buffer.on_host)

    # Traced, in each round. `fresh` is the round's rollout, or None on a log.

    def add(self, fresh: Batch) -> None:
        pass

    def due(self, fresh: Any) -> Any:
        """How many updates to make."""
        return 1

    def sample(self, fresh: Any) -> Batch:
        return fresh

    def write_back(self, batch: Batch, errors: tf.Tensor | None) -> None:
        """Takes each step's TD error, if the learner noted them."""


class WarmUp(Collector):
    """Takes uniformly random legal actions instead of the policy's, while `active` is 1."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy, policy.env_spaces.picks or policy.codec.width)
        self.active = self.add_weight((), "ones", "float32", trainable=False, name="active")

    def choose(self, features: tf.Tensor, inputs: PolicyInput, noise: tf.Tensor | None) -> Choice:
        noise, uniform = tf.split(noise, [self.policy.noise_size, -1], axis=1)
        choice = Choice(*self.policy.choose(features, inputs, noise))
        random = self.random_actions(inputs, uniform)
        return choice._replace(sample=select(self.active.value > 0, random, choice.sample))

    def log_propensity(self, features: tf.Tensor, inputs: PolicyInput, noise: tf.Tensor, sample: Nest) -> Any:
        own = self.policy.log_propensity(features, inputs, noise[:, : self.policy.noise_size], sample)
        return self._in_force(self.uniform_distribution(inputs).log_propensity(sample), own)

    def log_drifting_propensity(self, features: tf.Tensor, inputs: PolicyInput, drift: tf.Tensor, sample: Nest) -> Any:
        drift, of_uniform = tf.split(drift, [self.policy.noise_size, -1], axis=1)
        own = self.policy.log_drifting_propensity(features, inputs, drift, sample)
        return self._in_force(self.uniform_distribution(inputs).log_propensity(sample, of_uniform), own)

    def around(self, policy: Policy) -> "WarmUp":
        """The same warm-up, before another policy."""
        other = WarmUp(policy)
        other.active = self.active
        return other

    def _in_force(self, random: tf.Tensor, own: Any) -> Any:
        return None if own is None else tf.where(self.active.value > 0, random, tf.cast(own, tf.float32))


class Stored(Experience):
    """Keeps raw steps in a replay, which a warm-up fills first. Their rewards are worked out when they are drawn."""

    buffer: ReplayBuffer
    pools_frames = True

    def __init__(self, learner: "Learner", settings: Any = None) -> None:
        super().__init__(learner)
        self.settings = settings = settings or learner.settings
        self.streams.check_replayable()
        exponent = settings.given.priority_exponent if settings.prioritized else None
        space, self._recurrent = learner.env_spaces.observation, bool(learner.torso.memory)
        extras = {key: tf.TensorSpec([]) for key in self.streams.info_keys}
        specs = step_specs(learner.policy)._replace(extras=extras or ())
        # The rows of a large Box can look like a screen.
        unpooled = [leaf.path for leaf in learner.env_spaces.lists] if self.pools_frames else [()]
        self.buffer = ReplayBuffer(specs, space, settings.replay_capacity, exponent, unpooled)
        self.warmup_steps, self._unsaved_steps = settings.warmup_steps, 0
        self._burn_in = settings.burn_in if self._recurrent else 0
        self._warm_up: WarmUp | None = None

    def start(self, collector: Policy, num_envs: int, steps: int) -> Policy:
        self.buffer.check_fits()
        self._rollout_shape = (num_envs, steps)
        if self._recurrent and (size := (self._burn_in + self._length()) * num_envs) > self.buffer.capacity:
            raise ValueError(
                f"With memory, the replay must hold burn_in + sequence_steps steps of each of {num_envs} envs: "
                f"raise replay_capacity to at least {size}."
            )
        self._warm_up = WarmUp(collector) if self.warmup_steps else None
        return self._warm_up or collector

    def resume(self) -> None:
        self.buffer.open(*self._rollout_shape)
        self._end_warm_up()

    def skip_warm_up(self, skips: bool) -> None:
        self._unsaved_steps = max(0, int(self.context.env_steps) - int(self.buffer.ring.written)) if skips else 0

    def rate_share(self, new_steps: int) -> float:
        if not (self._unsaved_steps and self.warmup_steps):
            return 1.0
        return min(1.0, (int(self.buffer.ring.written.numpy()) + new_steps) / self.warmup_steps)

    def add(self, fresh: Batch) -> None:
        self.buffer.add(fresh.trajectory)
        self._end_warm_up()

    def write_back(self, batch: Batch, errors: tf.Tensor | None) -> None:
        if not self.settings.prioritized:
            return
        if errors is None:
            raise ValueError("prioritized=True needs each step's TD error: the learner must call note(td_error=...).")
        valid = tf.cast(batch.valid, tf.float32)
        # A sequence with no valid row yet gives NaN, for which it keeps the highest priority.
        mean = tf.reduce_sum(valid * tf.abs(tf.reshape(errors, valid.shape)), axis=0) / tf.reduce_sum(valid, axis=0)
        self.buffer.prioritize(batch.keys[0], mean)

    def _length(self) -> int:
        """The rows in a drawn window, after its burn-in."""
        raise NotImplementedError

    def _end_warm_up(self) -> None:
        if self._warm_up:
            self._warm_up.active.assign(tf.cast(self.context.env_steps < self.warmup_steps, tf.float32))

    def _windows(self, count: int, whole: bool) -> Batch:
        """`count` scored windows, with their screens still as ids. With `whole`, none meets the write head."""
        first, end = self._burn_in, self._burn_in + self._length()
        looks_past_endings = not self.streams.episodic.all()
        drawn = self.buffer.draw(count, self.context.seed(), end if whole else 1, self.settings.priority_correction)
        everything, real = self.buffer.windows(drawn.number, end + looks_past_endings)
        everything = self._revised(everything, drawn.number)
        rows, valid = _rows((everything, real), first, end)
        # The env's own reward needs no screens, and loading them is most of the cost of a draw.
        rewards = self.streams.score(self._with_screens(rows) if self.streams.count > 1 else rows)
        weight, keys = (tf.broadcast_to(x, valid.shape) for x in (drawn.weight, drawn.number))
        burn_in = self.buffer.with_screens(_rows(everything.inputs, 0, first)) if first else ()
        batch = Batch(rows, valid, weight, {"rewards": rewards, "state": rows.successor.state}, keys, burn_in)
        if not looks_past_endings:
            return batch
        following, is_stored = _rows((everything.inputs, real), first + 1, end + 1)
        return batch.past_endings(select(is_stored, following, rows.successor))

    def _revised(self, steps: Trajectory, numbers: tf.Tensor) -> Trajectory:
        """Windows `[rows, N]` that start at these steps, as they are to be scored and learnt from."""
        return steps

    def _with_screens(self, rows: Trajectory) -> Trajectory:
        load = self.buffer.with_screens
        return rows._replace(inputs=load(rows.inputs), successor=load(rows.successor))


class ReplayedTransitions(Stored):
    """`gradient_steps` batches of n-step transitions for every `train_every` steps. With memory, in sequences."""

    def rollout_steps(self, num_envs: int, grouped: bool) -> int:
        every = self.settings.train_every
        steps = max(every, min(GROUP_UPDATES * every, GROUP_STEPS)) if grouped else every
        return self.settings.rollout_steps or max(1, steps // num_envs)

    def live_shape(self, num_envs: int) -> tuple[int, int]:
        steps = self.rollout_steps(1, grouped=True)
        return max(steps, _LIVE_STEPS_WITH_MEMORY) if self._recurrent else steps, 1

    def due(self, fresh: Batch) -> Any:
        settings, written = self.settings, self.buffer.ring.written.read_value()
        before = tf.maximum(written - fresh.weight.shape.num_elements(), self.warmup_steps - self._unsaved_steps - 1)
        periods = written // settings.train_every - tf.maximum(before, 0) // settings.train_every
        return periods * settings.gradient_steps

    @property
    def batch_columns(self) -> int:
        """The transitions in a batch, or with memory the sequences."""
        return max(1, self.settings.batch_size // (self._length() if self._recurrent else 1))

    def sample(self, fresh: Batch | None) -> Batch:
        return self.draw(self.batch_columns)

    def draw(self, columns: int) -> Batch:
        starts, gammas = self._length() if self._recurrent else 1, self.streams.gammas()
        windows = self._windows(columns, whole=self._recurrent)
        rows, rewards = windows.trajectory, windows.extras["rewards"]
        reward_sum, steps = n_step_sums(rewards, rows.ended, gammas, self.settings.n_step, starts)
        batch = _rows(windows._replace(burn_in=()), 0, starts)._replace(burn_in=windows.burn_in)
        batch.extras.update(reward_sum=reward_sum, steps=steps)
        last = batch.trajectory
        if self._length() > 1:
            last = unfold_batch(take(fold_batch(rows), batch.last_rows()), *steps.shape)
        stops = last.terminated[..., None] & self.streams.episodic
        batch.extras["discount"] = tf.where(stops, 0.0, tf.pow(gammas, tf.cast(steps, tf.float32)[..., None]))
        if starts == 1:  # A transition leads straight to its last successor, so the rows between need no network.
            rows = batch.trajectory._replace(
                terminated=last.terminated, truncated=last.truncated, successor=last.successor
            )
        return batch._replace(trajectory=self._with_screens(rows))

    def _length(self) -> int:
        return (self.settings.sequence_steps or SEQUENCE_STEPS) if self._recurrent else self.settings.n_step


class ReplayedRollouts(Stored):
    """For each rollout, one batch of as many stored sequences as there are envs."""

    def rollout_steps(self, num_envs: int, grouped: bool) -> int:
        return self.settings.rollout_steps

    def start(self, collector: Policy, num_envs: int, steps: int) -> Policy:
        if self.buffer.capacity < (size := num_envs * steps):
            raise ValueError(
                f"replay_capacity={self.buffer.capacity} cannot hold one rollout of {num_envs} envs: "
                f"make it at least {size}, or 0 to learn from the newest rollout."
            )
        return super().start(collector, num_envs, steps)

    def due(self, fresh: Batch) -> tf.Tensor:
        return tf.cast(self.buffer.ring.written + self._unsaved_steps >= self.warmup_steps, tf.int64)

    def sample(self, fresh: Batch) -> Batch:
        windows = self._windows(fresh.weight.shape[1], whole=True)
        return windows._replace(trajectory=self._with_screens(windows.trajectory))

    def _length(self) -> int:
        return self.settings.sequence_steps or self._rollout_shape[1]


def _rows(nest: Nest, start: int, stop: int) -> Nest:
    return tf.nest.map_structure(lambda x: x if x.shape[0] == stop - start else x[start:stop], nest)
