"""Rollouts on Ray actors: weights go out, trajectories come back, and all learning stays here."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfagents_lite import stopping
from tfagents_lite.compiling import graph
from tfagents_lite.copies.child import GRACE, PATIENCE
from tfagents_lite.copies.parcel import Copy, Original, Parcel, Records
from tfagents_lite.copies.variables import Variables
from tfagents_lite.envs.opening import open_batch, open_one
from tfagents_lite.learning.training import Training
from tfagents_lite.models.layers import full_precision
from tfagents_lite.models.policy import Policy
from tfagents_lite.runners import cluster
from tfagents_lite.runners.executor import call_with_envs, compile_loop
from tfagents_lite.runners.monitor import EpisodeWindow
from tfagents_lite.runners.program import Program, make_runner
from tfagents_lite.runners.replaying import Replay, check_replays, replay
from tfagents_lite.runners.self_play import seat_opponents
from tfagents_lite.trajectory import Nest, PolicyInput, Rollout, fold_batch, shape_of, unfold_batch

DEATHS_IN_A_ROW = 3
"""A worker that dies this often without finishing a rollout ends the run."""


class Report(NamedTuple):
    """What a worker sends back for one round."""

    rollout: Rollout
    env_steps: Any
    episodes: Any
    """`[N, 2]`: the raw return and the length of each episode that ended."""


@dataclasses.dataclass(frozen=True)
class Assignment:
    """Each worker's."""

    num_envs: int
    rollout_steps: int
    info_metrics: dict[str, str] = dataclasses.field(default_factory=dict)


class _EpisodeList:
    """Stands in for the `EpisodeWindow`, which is on the learner."""

    def record(self, ended: tf.Tensor, returns: tf.Tensor, lengths: tf.Tensor) -> None:
        self.latest = tf.boolean_mask(tf.stack([returns, tf.cast(lengths, returns.dtype)], axis=-1), ended)


class Worker:
    """The ordinary runner, on a copy of the policy."""

    def __init__(self, parcel: Parcel, assignment: Assignment, seed: int) -> None:
        """The parcel has the env, and a function that makes a copy of the agent's `Training`."""
        self._parcel, self._assignment, self._seed = parcel, assignment, seed
        self._collect: Callable[..., Report] | None = None

    def collect(self, weights: list[np.ndarray], env_steps: int) -> tuple[Report, list[dict[str, float]]]:
        """The report, and the figures from the infos of the episodes that ended."""
        # Not in the constructor, where an env's exception would look like a worker's death.
        self._collect = self._collect or self._set_up()
        arguments = [*map(tf.constant, weights), tf.constant(env_steps, tf.int64)]
        report = call_with_envs(self._collect, self._runner, *arguments)
        infos = self._envs.stepper.tally.drain() if self._envs.stepper else []
        return tf.nest.map_structure(lambda tensor: tensor.numpy(), report), infos

    def replay(self, masked: bool, steps: int) -> tuple[Replay, Records]:
        return replay(self._copy.env, self._copy.variables(), masked, steps), self.changes()

    def changes(self) -> Records:
        return self._copy.changes()

    def close(self) -> Records:
        if not hasattr(self, "_envs"):
            return {}
        self._envs.close()
        return self.changes()

    @functools.cached_property
    def _copy(self) -> Copy:
        return Copy(self._parcel)

    def _set_up(self) -> Callable[..., Report]:
        job, episodes = self._assignment, _EpisodeList()
        training = self._copy.more()
        self._copy.variables().seed(self._seed)
        learner, context = training.learner, training.context
        context.key.assign(self._seed)
        masked, built_for, count = learner.settings.action_mask, learner.env_spaces, job.num_envs
        self._envs = open_batch(self._copy.env, count, lambda _: count, masked, built_for, job.info_metrics)
        seat_opponents(training, self._envs)
        self._runner = runner = make_runner(training, self._envs, episodes, job.rollout_steps)
        runner.start()
        variables = runner.policy.weights

        def collect(*arguments: tf.Tensor) -> Report:
            for variable, value in zip([*variables, context.env_steps], arguments, strict=True):
                variable.assign(value)
            rollout = runner.collect()
            if learner.on_policy and learner.tolerates_lag():
                rollout = _with_propensities(rollout, learner.policy)
            return Report(rollout, context.env_steps - arguments[-1], episodes.latest)

        signature = [tf.TensorSpec(x.shape, x.dtype) for x in [*variables, context.env_steps]]
        return compile_loop(collect, signature, learner, self._envs)


def _with_propensities(rollout: Rollout, policy: Policy) -> Rollout:
    steps = fold_batch(rollout.trajectory)
    with full_precision(policy):  # As it acted.
        chances = policy.log_propensity(policy.features(steps.inputs), steps.inputs, None, steps.action)
    return rollout._replace(log_propensity=unfold_batch(chances, *shape_of(rollout.trajectory.reward)))


@contextmanager
def remote_program(
    training: Training,
    env: Any,
    make_training: Callable[[], Training],
    assignment: Assignment,
    workers: int,
    columns: int,
    episodes: Any,
) -> Iterator["RemoteProgram"]:
    """Starts the workers, whose rollouts have `columns` together, and stops them whatever happens."""
    seeds = np.random.default_rng(training.context.seed().numpy().view(np.uint32))
    masked = training.learner.settings.action_mask
    with closing(open_one(env, masked)) as sample:
        code = sample.code()
    first = replay(env, Variables(env, code), masked)
    original = Original(env, code, make_training)
    with cluster.connected(workers) as ray, closing(WorkerPool(ray, workers, original, assignment, seeds)) as pool:
        there = [functools.partial(pool.replay, index, masked, first.steps) for index in range(min(workers, 2))]
        check_replays(first, lambda: replay(env, Variables(env, code), masked, first.steps), there)
        yield RemoteProgram(training, pool, columns, assignment.rollout_steps, episodes)


class WorkerPool:
    """A fixed number of workers. One that dies is replaced."""

    def __init__(
        self, ray: ModuleType, count: int, original: Original, assignment: Assignment, seeds: np.random.Generator
    ) -> None:
        self._ray, self.original, self._assignment, self._seeds = ray, original, assignment, seeds
        self._deaths = (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError)
        self._actor_type = ray.remote(num_cpus=1)(Worker)
        self._actors = [self._spawn() for _ in range(count)]
        self.pending: list[Any] = []

    def order(self, weights: list[np.ndarray], env_steps: int) -> None:
        """Has each worker begin a rollout."""
        self._order = weights, env_steps
        self.pending = [actor.collect.remote(*self._order) for actor in self._actors]

    @stopping.stoppable
    def collect(self) -> tuple[list[Any], bool]:
        """One answer from each worker, and whether any was replaced, which starts its envs anew."""
        before = list(self._actors)
        reports = [self._get(index, promise, "collect", self._order) for index, promise in enumerate(self.pending)]
        self.pending = []
        return reports, any(old is not new for old, new in zip(before, self._actors, strict=True))

    def replay(self, index: int, *arguments: Any) -> Replay:
        played, records = self._get(index, self._actors[index].replay.remote(*arguments), "replay", arguments)
        self.original.take(records)
        return played

    @stopping.stoppable
    def take_changes(self) -> None:
        self._take([actor.changes.remote() for actor in self._actors])

    def close(self) -> None:
        """Waits for envs that are slow to close, but only briefly for a rollout that nobody needs."""
        try:
            busy = self.pending and self._ray.wait(self.pending, num_returns=len(self.pending), timeout=GRACE)[1]
            closings = [actor.close.remote() for actor in self._actors]
            seconds = GRACE if busy else PATIENCE * self._assignment.num_envs
            self._take(self._ray.wait(closings, num_returns=len(closings), timeout=seconds)[0])
        finally:
            for actor in self._actors:
                self._ray.kill(actor)

    def _take(self, promises: list[Any]) -> None:
        for promise in promises:
            with suppress(*self._deaths):  # The next `collect` replaces it.
                self.original.take(self._ray.get(promise))

    def _get(self, index: int, promise: Any, method: str, arguments: tuple[Any, ...]) -> Any:
        """The result of a worker's call. If the worker dies, the call is made again on a new one."""
        for deaths in range(1, DEATHS_IN_A_ROW + 1):
            try:
                return self._ray.get(promise)
            except self._deaths as error:
                if deaths == DEATHS_IN_A_ROW:
                    raise RuntimeError(f"Worker {index} died {deaths} times in a row: {error}") from None
                warnings.warn(f"Worker {index} died and is being replaced.", stacklevel=2)
                self._ray.kill(self._actors[index])
                self._actors[index] = self._spawn()
                promise = getattr(self._actors[index], method).remote(*arguments)

    def _spawn(self) -> Any:
        options = self._actor_type.options(runtime_env={"env_vars": cluster.WORKER_VARIABLES})
        return options.remote(self.original.parcel, self._assignment, int(self._seeds.integers(2**32)))


class RemoteProgram(Program):
    """Each round waits for all workers, and joins their rollouts side by side as if one runner had made them.

    If the learner tolerates it, the workers collect the next rollout during the update, so their policy is a round old.
    """

    def __init__(
        self, training: Training, pool: WorkerPool, num_envs: int, steps: int, episodes: EpisodeWindow
    ) -> None:
        self._pool, self._policy = pool, training.start(num_envs, steps)
        super().__init__(training, episodes, steps * num_envs)
        self._absorb: Callable[..., Any] | None = None

    def _advance(self, until_steps: int, max_rounds: int) -> None:
        context = self.training.context
        for _ in range(max_rounds):
            if (env_steps := int(context.env_steps.numpy())) >= until_steps or context.diverged.numpy():
                return
            if not self._pool.pending:
                self._order(env_steps)
            answers, replaced = self._pool.collect()
            if replaced:
                self.training.resume()
            report = self._join([report for report, _ in answers])
            if self.training.learner.tolerates_lag() and env_steps + report.env_steps < self.last_step:
                self._order(env_steps + int(report.env_steps))
            self.episodes.record_infos([figures for _, infos in answers for figures in infos])
            self._absorb = self._absorb or self._compile(report)
            self._absorb(*map(tf.constant, tf.nest.flatten(report)))

    def _begin_epoch(self) -> None:
        self._pool.original.check_unchanged()

    def _end_epoch(self) -> None:
        self._pool.take_changes()

    def _order(self, env_steps: int) -> None:
        self._pool.order([x.numpy() for x in self._policy.weights], env_steps)

    def _join(self, reports: list[Report]) -> Report:
        def concatenate(parts: list[Nest], axis: int) -> Nest:
            return tf.nest.map_structure(lambda *arrays: np.concatenate(arrays, axis), *parts)

        in_sequence = self.training.learner.whole_episodes
        trajectory = concatenate([x.rollout.trajectory for x in reports], 0 if in_sequence else 1)
        following: PolicyInput = concatenate([x.rollout.following for x in reports[: 1 if in_sequence else None]], 0)
        episodes = np.concatenate([x.episodes for x in reports])
        rollout = Rollout(trajectory, following, concatenate([x.rollout.log_propensity for x in reports], 1))
        return Report(rollout, np.int64(sum(x.env_steps for x in reports)), episodes)

    def _compile(self, example: Report) -> Callable[..., Any]:
        learner = self.training.learner
        learn = graph.fuse(self.training.learn, self.training.suits_xla())

        def absorb(*tensors: tf.Tensor) -> tf.Tensor:
            rollout, env_steps, episodes = tf.nest.pack_sequence_as(specs, tensors)
            self.episodes.record(tf.ones_like(episodes[:, 0], tf.bool), episodes[:, 0], episodes[:, 1])
            total = learner.context.env_steps.assign_add(env_steps)
            learn(rollout)
            return tf.convert_to_tensor(total)

        def any_length(nest: Nest) -> Nest:
            return tf.nest.map_structure(lambda spec: tf.TensorSpec([None, *spec.shape[1:]], spec.dtype), nest)

        specs = tf.nest.map_structure(lambda array: tf.TensorSpec(array.shape, array.dtype), example)
        specs = specs._replace(episodes=any_length(specs.episodes))
        if learner.whole_episodes:
            specs = specs._replace(rollout=specs.rollout._replace(trajectory=any_length(specs.rollout.trajectory)))
        return compile_loop(absorb, tf.nest.flatten(specs), learner)
