"""Rollouts on Ray actors: weights go out, trajectories come back, and all learning stays here."""

import dataclasses
import functools
import math
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.acting.self_play import League
from tfagents_lite.compiling.executor import compile_loop
from tfagents_lite.copies.child_process import PATIENCE
from tfagents_lite.copies.env_transfer import Copy, Original, Parcel, Records
from tfagents_lite.copies.user_modules import UserModules
from tfagents_lite.copies.variables import Variables
from tfagents_lite.core.trajectory import Nest, Rollout, concatenate, fold_batch, shape_of, unfold_batch
from tfagents_lite.envs import opening
from tfagents_lite.envs.column_view import in_columns
from tfagents_lite.learning.trainer import Trainer
from tfagents_lite.models.layers import full_precision
from tfagents_lite.models.policy import Policy
from tfagents_lite.runners.episodes import EpisodeWindow
from tfagents_lite.sources import ray_cluster
from tfagents_lite.sources.env import LONG_FIT, USUAL_STEPS, make_runner, open_envs
from tfagents_lite.sources.env_processes import Replay, check_replays, replay
from tfagents_lite.sources.source import Arrival, Needs, Request, Source, Spec
from tfagents_lite.sources.worker_pool import WorkerPool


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


class WorkerSource(Source):
    """Each round waits for all workers, and joins their rollouts side by side as if one runner had made them.

    If the learner tolerates it, the workers collect the next rollout during the update, so their policy is a round old.
    """

    restart_reason = "workers end with each fit"

    def open(self, request: Request, needs: Needs, cleanup: ExitStack) -> None:
        workers = request.workers
        if not opening.is_remade(request.env):
            raise ValueError("Workers make their own envs, so pass an id or a function that makes one env.")
        if request.num_envs is not None and request.num_envs % workers:
            raise ValueError(
                f"The workers share the envs equally, but {workers} does not divide num_envs={request.num_envs}."
            )
        ray_cluster.check_room(workers)
        checks.require("ray", "ray")
        self._request, self._needs, self._cleanup = request, needs, cleanup
        self._env = in_columns(request.env, needs.columns)
        self._sample_is_open = cleanup.enter_context(ExitStack())
        sample = self._sample_is_open.enter_context(closing(open_envs(dataclasses.replace(request, num_envs=1), needs)))
        seats = sample.num_envs
        self._count = request.num_envs or math.ceil(needs.num_envs(sample.env_spaces) / seats / workers) * workers
        self.spec = Spec(sample.env_spaces, request.steps or USUAL_STEPS, self._count * seats, method=sample.method)
        self.description = f"{opening.describe(self._env, sample, self._count)} on {workers} Ray workers"

    def connect(self, trainer: Trainer, episodes: EpisodeWindow) -> None:
        self.trainer, self._episodes = trainer, episodes
        if not trainer.learner.settings.hindsight:  # That asks an env for rewards, here where the replay is.
            self._sample_is_open.close()
        steps = trainer.experience.rollout_steps(self.spec.num_envs, grouped=self.spec.steps >= LONG_FIT)
        self.rollout_size = steps * self.spec.num_envs
        self._start_pool(Assignment(self._count // self._request.workers, steps, self._request.info_metrics))
        self._collector = trainer.start(self.spec.num_envs, steps)

    def start(self, last_step: int) -> None:
        self._last_step = last_step
        super().start(last_step)

    def begin_epoch(self) -> None:
        self._pool.original.check_unchanged()

    def end_epoch(self) -> None:
        self._pool.take_changes()

    def wait(self) -> Arrival:
        env_steps = int(self.trainer.context.env_steps.numpy())
        if not self._pool.pending:
            self._order(env_steps)
        answers, was_replaced = self._pool.collect()
        if was_replaced:
            self.trainer.resume()
        reports = [report for report, _ in answers]
        new_steps = sum(int(report.env_steps) for report in reports)
        if self.trainer.learner.tolerates_lag() and env_steps + new_steps < self._last_step:
            self._order(env_steps + new_steps)
        self._episodes.record_infos([figures for _, infos in answers for figures in infos])
        self._episodes.extend(np.concatenate([report.episodes for report in reports]))
        return Arrival(self._join([report.rollout for report in reports]), np.int64(new_steps))

    def specs_of(self, arrival: Nest) -> Nest:
        specs = super().specs_of(arrival)
        if not self.trainer.learner.whole_episodes:
            return specs
        steps = tf.nest.map_structure(lambda x: tf.TensorSpec([None, *x.shape[1:]], x.dtype), specs.rollout.trajectory)
        return specs._replace(rollout=specs.rollout._replace(trajectory=steps))

    def _start_pool(self, assignment: Assignment) -> None:
        """Starts the workers, and checks that an env is the same there as here."""
        env, workers, masked = self._env, self._request.workers, self.trainer.learner.settings.action_mask
        copy_trainer = self._needs.copy_trainer()
        seeds = np.random.default_rng(self.trainer.context.seed().numpy().view(np.uint32))
        with closing(opening.open_one(env, masked)) as sample:
            code = sample.code()
        candidates = self._needs.candidates
        first = replay(env, Variables(env, code), masked, None, candidates)
        original = Original(env, code, copy_trainer)
        ray = self._cleanup.enter_context(ray_cluster.connected(workers))
        shared = UserModules(), original.parcel, assignment
        self._pool = WorkerPool(ray, Worker, lambda: (*shared, int(seeds.integers(2**32))), workers, original)
        self._cleanup.callback(self._pool.close, PATIENCE * assignment.num_envs)
        how = masked, first.steps, candidates
        there = [functools.partial(self._pool.replay, index, *how) for index in range(min(workers, 2))]
        check_replays(first, lambda: replay(env, Variables(env, code), *how), there)

    def _order(self, env_steps: int) -> None:
        self._pool.order([x.numpy() for x in self._collector.weights], env_steps)

    def _join(self, rollouts: list[Rollout]) -> Rollout:
        trajectories, following, log_propensities = zip(*rollouts, strict=True)
        if self.trainer.learner.whole_episodes:  # They lie end to end, in one column.
            return Rollout(concatenate(trajectories, 0), following[0])
        return Rollout(concatenate(trajectories, 1), concatenate(following, 0), concatenate(log_propensities, 1))


class _EpisodeList(EpisodeWindow):
    """Keeps all the episodes of one rollout, for the window in the learner's process."""

    def record(self, ended: tf.Tensor, returns: tf.Tensor, lengths: tf.Tensor) -> None:
        self.latest = tf.boolean_mask(tf.stack([returns, tf.cast(lengths, returns.dtype)], axis=-1), ended)


class Worker:
    """The ordinary runner, on a copy of the policy."""

    def __init__(self, modules: UserModules, parcel: Parcel, assignment: Assignment, seed: int) -> None:
        """The parcel has the env, and a function that makes a copy of the agent's `Trainer`."""
        self._modules, self._parcel, self._assignment, self._seed = modules, parcel, assignment, seed
        self._collect: Callable[..., Report] | None = None

    def collect(self, weights: list[np.ndarray], env_steps: int) -> tuple[Report, list[dict[str, float]]]:
        """The report, and the figures from the infos of the episodes that ended."""
        # Not in the constructor, where an env's exception would look like a worker's death.
        self._collect = self._collect or self._set_up()
        arguments = [*map(tf.constant, weights), tf.constant(env_steps, tf.int64)]
        report = self._runner.call(self._collect, *arguments)
        infos = self._envs.stepper.tally.drain() if self._envs.stepper else []
        return tf.nest.map_structure(lambda tensor: tensor.numpy(), report), infos

    def replay(self, masked: bool, steps: int, candidates: Any) -> tuple[Replay, Records]:
        return replay(self._copy.env, self._copy.variables(), masked, steps, candidates), self.changes()

    def changes(self) -> Records:
        return self._copy.changes()

    def close(self) -> Records:
        if not hasattr(self, "_envs"):
            return {}
        self._envs.close()
        return self.changes()

    @functools.cached_property
    def _copy(self) -> Copy:
        self._modules.install()
        return Copy(self._parcel)

    def _set_up(self) -> Callable[..., Report]:
        job, episodes = self._assignment, _EpisodeList()
        trainer = self._copy.more()
        self._copy.variables().seed(self._seed)
        learner, context = trainer.learner, trainer.context
        context.key.assign(self._seed)
        masked, built_for, count = learner.settings.action_mask, learner.env_spaces, job.num_envs
        infos = job.info_metrics, learner.streams.info_keys
        self._envs = opening.open_batch(self._copy.env, count, lambda _: count, masked, built_for, *infos)
        if self._envs.env_spaces.game == "turns":
            League(learner.policy).seat(self._envs.stepper)
        self._runner = runner = make_runner(trainer, self._envs, episodes, job.rollout_steps)
        runner.start()
        variables = runner.policy.weights

        def collect(*arguments: tf.Tensor) -> Report:
            for variable, value in zip([*variables, context.env_steps], arguments, strict=True):
                variable.assign(value)
            rollout = runner.collect()
            if learner.on_policy and learner.tolerates_lag():
                rollout = _with_propensities(rollout, learner.acting_policy())
            return Report(rollout, context.env_steps - arguments[-1], episodes.latest)

        signature = [tf.TensorSpec(x.shape, x.dtype) for x in [*variables, context.env_steps]]
        return compile_loop(collect, signature, learner, self._envs)


def _with_propensities(rollout: Rollout, policy: Policy) -> Rollout:
    steps = fold_batch(rollout.trajectory)
    with full_precision(policy):  # As it acted.
        chances = policy.log_sample_prob(policy.features(steps.inputs), steps.inputs, None, steps.action)
    return rollout._replace(log_propensity=unfold_batch(chances, *shape_of(rollout.trajectory.reward)))
