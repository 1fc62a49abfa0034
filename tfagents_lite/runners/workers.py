"""Rollouts on Ray actors: weights go out, trajectories come back, and all learning stays here."""

import dataclasses
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfagents_lite import stopping
from tfagents_lite.compiling import graph
from tfagents_lite.envs.opening import open_batch
from tfagents_lite.learning.training import Training
from tfagents_lite.models.layers import full_precision
from tfagents_lite.models.policy import Policy
from tfagents_lite.runners import cluster
from tfagents_lite.runners.executor import call_with_envs, compile_loop
from tfagents_lite.runners.monitor import EpisodeWindow
from tfagents_lite.runners.program import Program, make_runner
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
    make_training: Callable[[], Training]
    env: Any
    num_envs: int
    rollout_steps: int
    info_metrics: dict[str, str] = dataclasses.field(default_factory=dict)


class _EpisodeList:
    """Stands in for the `EpisodeWindow`, which is on the learner."""

    def record(self, ended: tf.Tensor, returns: tf.Tensor, lengths: tf.Tensor) -> None:
        self.latest = tf.boolean_mask(tf.stack([returns, tf.cast(lengths, returns.dtype)], axis=-1), ended)


class Worker:
    """The ordinary runner, on a copy of the policy."""

    def __init__(self, assignment: Assignment, seed: int) -> None:
        self._assignment, self._seed = assignment, seed
        self._collect: Callable[..., Report] | None = None

    def collect(self, weights: list[np.ndarray], env_steps: int) -> tuple[Report, list[dict[str, float]]]:
        """The report, and the figures from the infos of the episodes that ended."""
        # Not in the constructor, where an env's exception would look like a worker's death.
        self._collect = self._collect or self._set_up()
        arguments = [*map(tf.constant, weights), tf.constant(env_steps, tf.int64)]
        report = call_with_envs(self._collect, self._runner, *arguments)
        infos = self._envs.stepper.tally.drain() if self._envs.stepper else []
        return tf.nest.map_structure(lambda tensor: tensor.numpy(), report), infos

    def close(self) -> None:
        if hasattr(self, "_envs"):
            self._envs.close()

    def _set_up(self) -> Callable[..., Report]:
        job, episodes = self._assignment, _EpisodeList()
        training = job.make_training()
        learner, context = training.learner, training.context
        context.key.assign(self._seed)
        masked, built_for = learner.settings.action_mask, learner.env_spaces
        self._envs = open_batch(job.env, job.num_envs, lambda _: job.num_envs, masked, built_for, job.info_metrics)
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
    training: Training, assignment: Assignment, workers: int, columns: int, episodes: Any
) -> Iterator["RemoteProgram"]:
    """Starts the workers, whose rollouts have `columns` together, and stops them whatever happens."""
    seeds = np.random.default_rng(training.context.seed().numpy().view(np.uint32))
    with cluster.connected(workers) as ray, closing(WorkerPool(ray, workers, assignment, seeds)) as pool:
        yield RemoteProgram(training, pool, columns, assignment.rollout_steps, episodes)


class WorkerPool:
    """A fixed number of workers. One that dies is replaced."""

    def __init__(self, ray: ModuleType, count: int, assignment: Assignment, seeds: np.random.Generator) -> None:
        self._ray, self._assignment, self._seeds = ray, assignment, seeds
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
        pending, self.pending = self.pending, []
        reports, replaced = [], False
        for index, promise in enumerate(pending):
            for deaths in range(1, DEATHS_IN_A_ROW + 1):
                try:
                    reports.append(self._ray.get(promise))
                    break
                except (self._ray.exceptions.RayActorError, self._ray.exceptions.OutOfMemoryError) as error:
                    if deaths == DEATHS_IN_A_ROW:
                        raise RuntimeError(f"Worker {index} died {deaths} times in a row: {error}") from None
                    warnings.warn(f"Worker {index} died and is being replaced.", stacklevel=2)
                    self._ray.kill(self._actors[index])
                    self._actors[index], replaced = self._spawn(), True
                    promise = self._actors[index].collect.remote(*self._order)
        return reports, replaced

    def close(self) -> None:
        closings = [actor.close.remote() for actor in self._actors]
        self._ray.wait(closings, num_returns=len(closings), timeout=2)
        for actor in self._actors:
            self._ray.kill(actor)

    def _spawn(self) -> Any:
        options = self._actor_type.options(runtime_env={"env_vars": cluster.WORKER_VARIABLES})
        return options.remote(self._assignment, int(self._seeds.integers(2**32)))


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
