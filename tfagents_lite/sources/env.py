"""Envs that this process steps, or has its child processes step."""

import functools
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

import gymnasium as gym
import tensorflow as tf

from tfagents_lite.acting.self_play import League
from tfagents_lite.compiling import graph
from tfagents_lite.core.trajectory import Nest, Rollout
from tfagents_lite.envs import ids, opening
from tfagents_lite.envs.batch import EnvBatch
from tfagents_lite.envs.column_view import in_columns
from tfagents_lite.envs.graph_env import GraphBatch, GraphEnv, GymnasiumView
from tfagents_lite.envs.host.batch import HostBatch
from tfagents_lite.envs.host.info_metrics import LIVES
from tfagents_lite.envs.host.steppers import EnvList
from tfagents_lite.envs.ids import find_spec, game_or_same, twin_of
from tfagents_lite.learning.trainer import Trainer
from tfagents_lite.runners.episodes import EpisodeWindow
from tfagents_lite.runners.runner import Runner
from tfagents_lite.runners.variable_length import EpisodeRunner, LaggingRunner, PackingRunner
from tfagents_lite.sources import env_processes
from tfagents_lite.sources.held_envs import HeldEnvs
from tfagents_lite.sources.source import Needs, Request, Source, Spec

USUAL_STEPS = 100_000
LONG_FIT = 1000
"""A shorter `fit` does not group its updates, so that it meets its `steps` and `epochs` closely."""
CANNOT_SPREAD = (
    "processes above 1 is for a function that makes one Gymnasium env, or the id of one that runs on the host, "
    "without workers: leave it out."
)
_SLOW_STEP = 3e-4
"""The seconds for a step of one env from which a round trip to another process pays."""


class EnvSource(Source):
    """Its episodes go on from one short `fit` to the next, for as long as the env is the same."""

    envs: EnvBatch

    def __init__(self) -> None:
        self._runner: Runner | None = None
        self._runner_made_for: Any = None
        self._held: HeldEnvs | None = None
        self._league: League | None = None
        self._has_hinted = False

    def open(self, request: Request, needs: Needs, cleanup: ExitStack) -> None:
        self._env, options = request.env, (request.num_envs, request.processes, request.info_metrics)
        held = self._held
        if not (held and held.left_by):
            self.restart_reason = "the last one's envs are gone, or were used for scoring"
            self._open_new(request, needs, options, cleanup)
        elif held.left_by.envs.in_graph:  # Its episodes are all in the runner, so an equal env can take them up.
            left_key, now_held = held.left_by.envs.key, self._open_new(request, needs, options, cleanup)
            self.restart_reason = None if left_key == self.envs.key else "the env has changed"
            if left_key == self.envs.key:
                now_held.follow(held)
        elif obstacle := held.obstacle(request.env, options):
            self.restart_reason = obstacle
            held.close()
            self._open_new(request, needs, options, cleanup)
        else:
            self.restart_reason = None
            cleanup.push(held.end_fit)
            held.go_on()
        self.spec = Spec(
            self.envs.env_spaces, request.steps or USUAL_STEPS, self.envs.num_envs, method=self.envs.method
        )

    def connect(self, trainer: Trainer, episodes: EpisodeWindow) -> None:
        envs, runner = self.envs, self._runner
        self.trainer, self._episodes = trainer, episodes
        count = envs.num_envs // (envs.stepper.columns_per_env if envs.stepper else 1)
        self.description = opening.describe(self._env, envs, count)
        if envs.env_spaces.game == "turns":
            self._league = self._league or League(trainer.learner.policy)
            self._league.seat(envs.stepper)
        grouped = self.spec.steps >= LONG_FIT and not envs.in_graph
        steps = trainer.experience.rollout_steps(envs.num_envs, grouped)
        made_for = envs.key, steps, trainer.learner.guide, trainer.teacher
        if runner is None or made_for != self._runner_made_for:
            self._runner = None  # If the next line is refused, the trainer is no longer set up for the old one.
            self._runner = runner = make_runner(trainer, envs, episodes, steps)
            self._runner_made_for = made_for
            self.version += 1
        elif runner.envs is not envs:
            runner.envs.take_over(envs)
        self.envs, self.rollout_size = runner.envs, runner.steps * envs.num_envs
        self.suits_xla, self.fixed_shape = runner.suits_xla, runner.fixed_shape

    def close(self) -> None:
        if self._held:
            self._held.close()

    def start(self, last_step: int) -> None:
        assert self._held
        earlier = self._held.begin_fit(self.runner)
        if earlier is None:
            self._restart()
        elif earlier is self.runner:
            self.trainer.resume(follows_on=True)
        else:
            self.trainer.resume()
            self.runner.go_on_from(earlier)

    def begin_epoch(self) -> None:
        if self.envs.begin_epoch():  # A callback has changed an in-graph env.
            self.version += 1

    def end_epoch(self) -> None:
        if self.envs.stepper:
            self.envs.stepper.end_epoch()

    def wait(self) -> tuple[()]:
        if self.envs.disturbed:  # By validation or a callback, so the episodes under way count as cut.
            self._restart()
        return ()

    def call(self, program: Callable[..., tf.Tensor], *arguments: tf.Tensor) -> tf.Tensor:
        try:
            rounds = self.runner.call(program, *arguments)
        except IndexError as error:  # The env's own, perhaps for a place past the end of its list.
            if hint := self.trainer.learner.env_spaces.candidates_hint:
                error.add_note(hint.strip())
            raise
        if self.envs.stepper:
            self._episodes.record_infos(self.envs.stepper.tally.drain())
        return rounds

    def hint(self) -> str | None:
        envs, stepper = self.envs, self.envs.stepper
        if self._has_hinted or not isinstance(envs, HostBatch) or envs.seconds_per_step < _SLOW_STEP:
            return None
        if type(stepper) is not EnvList or len(stepper.owned) < 2 or isinstance(stepper.envs[0], GymnasiumView):
            return None
        from loky import cpu_count  # It knows a container's limit.

        self._has_hinted, count = True, min(envs.num_envs, max(2, cpu_count()))
        return f"Each step of this env takes {1000 * envs.seconds_per_step:.1f} ms: processes={count} may be faster."

    def play(self, arrival: Nest) -> Nest:
        return graph.fuse(self.runner.play, self.suits_xla and not self.trainer.suits_xla())()

    def collect(self, played: Nest) -> Rollout:
        return self.runner.finish(played)

    def is_sound(self) -> tf.Tensor | bool:
        return self.runner.faults.clean if self.envs.in_graph else True

    @property
    def runner(self) -> Runner:
        assert self._runner
        return self._runner

    def _open_new(self, request: Request, needs: Needs, options: Any, cleanup: ExitStack) -> HeldEnvs:
        with ExitStack() as on_failure:
            self.envs = on_failure.enter_context(closing(open_envs(request, needs)))
            if isinstance(self.envs, GraphBatch):
                # The twin of an id is our own, and reads only its attributes. Tracing it would take 0.1 s a fit.
                self.envs.identify(is_traced=not (needs.run_eagerly or isinstance(request.env, str)))
            self._held = held = HeldEnvs(request.env, options, self.envs, self._held)
            on_failure.pop_all()
        cleanup.push(held.end_fit)
        return held

    def _restart(self) -> None:
        self.trainer.resume()
        self.runner.start()


def make_runner(trainer: Trainer, envs: EnvBatch, episodes: EpisodeWindow, steps: int) -> Runner:
    learner, kind = trainer.learner, Runner
    if envs.env_spaces.game and learner.streams.info_keys:
        reader = "constraints" if learner.settings.constraints else "a reward stream"
        raise ValueError(f"In a game, {reader} cannot read the info, as one step may span several moves.")
    if envs.env_spaces.game == "parallel":
        if learner.whole_episodes:
            raise ValueError(
                "This agent learns from whole episodes, which players who come and go do not give: use PPO."
            )
        kind = PackingRunner
    elif learner.whole_episodes:
        kind = EpisodeRunner
    elif envs.lags:
        kind = LaggingRunner
    if learner.settings.episodic_life:
        if not envs.stepper or envs.env_spaces.game:
            raise ValueError('episodic_life=True reads info["lives"], so it needs a Gymnasium env: leave it out.')
        envs.stepper.tally.watch_lives()
    if isinstance(envs, HostBatch):
        envs.lay_out(learner.torso.joiner)
    runner = kind(trainer.start(envs.num_envs, steps), envs, steps, trainer.context, episodes, trainer.teacher)
    runner.greedy_policy = learner.acting_policy() if learner.settings.constraints else None
    return runner


def open_envs(request: Request, needs: Needs) -> EnvBatch:
    env, wanted = in_columns(request.env, needs.columns), request.info_metrics
    if request.processes == 1:
        return opening.open_batch(
            env,
            request.num_envs,
            needs.num_envs,
            needs.masks,
            needs.env_spaces,
            wanted,
            needs.info_keys,
            needs.candidates,
        )
    make = game_or_same(env)
    if isinstance(make, str):
        spec = find_spec(make)
        if ids.is_stock_game(spec) or (twin_of(spec) and not (wanted or needs.info_keys)):
            raise ValueError(CANNOT_SPREAD)
        make = functools.partial(gym.make, spec.id, disable_env_checker=True)
    if not opening.is_remade(make) or isinstance(make, GraphEnv):
        raise ValueError(CANNOT_SPREAD)
    sample = opening.open_stepper(make, None, lambda _: 1, needs.masks, needs.env_spaces, candidates=needs.candidates)
    with closing(sample):
        if not isinstance(sample, EnvList) or isinstance(sample.envs[0], GymnasiumView):
            raise ValueError(CANNOT_SPREAD)
    count = request.num_envs or max(needs.num_envs(sample.env_spaces), request.processes)
    keys = [*wanted, *needs.info_keys, LIVES]
    stepper = env_processes.spread(make, sample, count, request.processes, keys, needs.seed)
    stepper.read_as(needs.env_spaces)
    stepper.pick_from(needs.candidates)
    return HostBatch(stepper, wanted, needs.info_keys)
