"""From what `fit` or `online` was given to a loop that trains: open a source, build for it, and connect the two."""

import dataclasses
import functools
import random
import secrets
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

from tfagents_lite import checks
from tfagents_lite.acting.inference import Inference
from tfagents_lite.agents import defaults, sizes, starting
from tfagents_lite.agents.diagnostics import bandit_hint, short_fits_problem
from tfagents_lite.agents.keep_best import Keeper
from tfagents_lite.agents.parts import Parts
from tfagents_lite.agents.supports import Supports
from tfagents_lite.core import spaces
from tfagents_lite.core.column import is_frame
from tfagents_lite.core.columns import Columns
from tfagents_lite.core.context import Context
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.space_differences import difference
from tfagents_lite.learning.guidance.cloning import Cloning
from tfagents_lite.learning.guidance.teacher import Teacher
from tfagents_lite.learning.learner import Learner
from tfagents_lite.learning.rewards.constraint import keys_read
from tfagents_lite.learning.rewards.streams import info_keys_of
from tfagents_lite.learning.settings import Settings, StoreSettings
from tfagents_lite.learning.trainer import Trainer
from tfagents_lite.logs.log import Log
from tfagents_lite.logs.overlap import sketches
from tfagents_lite.logs.transitions import fingerprint
from tfagents_lite.models.guide import Guide
from tfagents_lite.replay.goals import Goals
from tfagents_lite.runners.episodes import EpisodeWindow
from tfagents_lite.saving.storable import Storable
from tfagents_lite.schedules import LEAST_BUDGET, Schedule
from tfagents_lite.sources.env import CANNOT_SPREAD, EnvSource
from tfagents_lite.sources.log import LogSource
from tfagents_lite.sources.loop import Loop
from tfagents_lite.sources.source import Needs, Request, Source, Spec
from tfagents_lite.sources.workers import WorkerSource
from tfagents_lite.system import backend


class Trainable(Storable):
    """The base of `Agent`, whose verbs call `_open`, `_prepare_for` and `_connect`, in that order."""

    learner: ClassVar[type[Learner]] = Learner
    supports: ClassVar[Supports] = Supports()
    annealing: ClassVar[Schedule | None] = None
    """The `learning_rate_factor` of an agent that is given no `learning_rate` or `optimizer`."""
    profiles: ClassVar[defaults.Profiles] = {
        "screen": {"hidden_units": (), "memory_units": 256, "auxiliary_replay": 4096, "activation": "relu"},
        "atari": {"clip_rewards": True, "normalize_rewards": False},
    }
    """Its defaults for some kinds of task. A subclass's own come on top of these."""

    def __init__(self, *misplaced: Any, **arguments: Any) -> None:
        kind = type(self).__name__
        if misplaced:
            raise TypeError(f"{kind} takes only keywords, and the env goes to fit: {kind}(seed=0).fit(env).")
        backend.check()
        arguments = self.learner.settings_type.check(kind, arguments)
        if arguments.get("optimizer", self.learner.settings_type.optimizer) is not None:
            arguments.setdefault("learning_rate", None)
        settings = self.learner.settings_type(**arguments)
        self.supports.check_options(kind, settings)
        super().__init__(kind, settings, arguments, secrets.randbits(32) if settings.seed is None else settings.seed)
        self._parts = Parts()
        self._loop: Loop | None = None
        """It holds the last source, and the program that was compiled for it."""
        self._warned: frozenset[str] = frozenset()
        self._starts_guided = False

    @property
    def env_steps(self) -> int:
        """The env steps of all `fit` calls so far. An update on a log counts as one."""
        return int(self._context.env_steps.numpy())

    @property
    def budget(self) -> int:
        """The env steps that `rl.schedules.OverBudget` is spread over."""
        return int(self._context.budget.numpy())

    # What a subclass may change

    @property
    def takes_guide(self) -> bool:
        """Whether `start_from` works. An on-policy loss must know that the guide had a share in each action."""
        return isinstance(self.settings, StoreSettings) and not self.supports.one_step

    def defaults(self, env_spaces: EnvSpaces) -> dict[str, Any]:
        """The defaults that depend on the spaces, on `self.budget`, or on other arguments in `self.settings`."""
        task = defaults.Task(env_spaces, self.settings, self.arguments, self.budget, is_guided=self._starts_guided)
        return {name: x for own in defaults.profiles_of(type(self)) for name, x in defaults.chosen(own, task).items()}

    def default_num_envs(self, env_spaces: EnvSpaces) -> int:
        return 8

    def learner_for(self, env_spaces: EnvSpaces) -> type[Learner]:
        """It may refuse the spaces, before anything is built."""
        return self.learner

    # From what `fit` was given to a loop that trains

    def _open(self, request: Request, cleanup: ExitStack) -> Source:
        """The last source again, if it can serve, and otherwise a new one."""
        env, last = request.env, self._last_source
        if request.processes > 1 and (request.workers or isinstance(env, Log)):
            raise ValueError(CANNOT_SPREAD)
        source: Source
        if isinstance(env, Log):
            self.supports.check_log(self.name, self.settings, env.rewards is not None, bool(env.catalogue))
            is_same = isinstance(last, LogSource) and last.log is env
            known = self._log_fingerprints, self._marks
            source = last if last and is_same else LogSource(env, *known, not self.supports.clones)
        elif is_frame(env):
            raise TypeError(
                "Say which column is what first: fit(rl.Log.from_frame(frame, state=..., action=..., ...))."
            )
        elif request.workers:
            source = WorkerSource()
        else:
            source = last if isinstance(last, EnvSource) else EnvSource()
        if last and last is not source:
            last.close()
        source.open(request, self._needs(), cleanup)
        self._check_short_fits(source)
        return source

    def _needs(self) -> Needs:
        def num_envs(env_spaces: EnvSpaces) -> int:
            # Each move of the opponents is a call into TensorFlow, which many games must share.
            return max(self.default_num_envs(self._with_roles(env_spaces)), 32 if env_spaces.game == "turns" else 1)

        return Needs(
            env_spaces=self._learner.env_spaces if self.built else None,
            columns=self.columns,
            masks=self.settings.action_mask or (False if self.built else self.arguments.get("action_mask")),
            candidates=self.settings.candidates,
            info_keys=tuple(
                sorted({*info_keys_of(self.settings.further_streams), *keys_read(self.settings.constraints)})
            ),
            num_envs=num_envs,
            takes=self.supports.takes,
            seed=[int(self._context.key), self.env_steps],
            run_eagerly=self.settings.run_eagerly,
            copy_trainer=lambda: functools.partial(_trainer_of, *self._reduced(with_rows=False)),
        )

    def _prepare_for(self, spec: Spec, start_from: Any = None) -> None:
        """Builds the agent if this is its first source, and refuses one that does not suit it."""
        goals = self._goals(spec)
        if is_guided := starting.is_given(start_from):
            starting.check_source(spec)
        if self.built:
            self._check_suits(spec)
        else:
            if self.supports.clones and spec.log is None:
                raise ValueError(f"{self.name} starts from a log: call fit(log) first, or use rl.PPO in an env.")
            self._context.budget.assign(spec.steps if spec.log else max(spec.steps, LEAST_BUDGET))
            self._starts_guided = is_guided
            self._build(spec)
            if spec.log and not (self.supports.one_step or self.supports.clones):
                self._warn_once(bandit_hint(self.name, spec))
        self._parts.follow_freezing()
        self._trainer.experience.use_goals(goals)

    def _start_from(self, given: Any, spec: Spec) -> None:
        """Gives the learner the guide that `start_from` asks for. One that it has already stays as it is."""
        learner, trainer = self._learner, self._trainer
        if not starting.is_given(given):
            leaves_a_log = self._last_fit_was_on_log and self.takes_guide and not spec.env_spaces.game
            if spec.log or given is False:
                self._follow(None)
            elif leaves_a_log and not learner.guide:
                self._follow("self")
        elif isinstance(given, Log):
            if (known_by := fingerprint(given)) != self._guide_fingerprint:
                examples = starting.examples_of(given, learner)
                self._follow("log", known_by)
                try:
                    (cloning := self._cloning()).notice(examples)
                    cloning.fit(examples, starting.updates_for(given))
                except BaseException:  # After Ctrl-C, half a copy must not pass for the log.
                    self._follow(None)
                    raise
        else:
            rule = starting.rule_of(given, learner)
            if not (learner.guide and learner.guide.kind == "rule"):
                self._follow("rule")
            trainer.teacher = trainer.teacher or Teacher(learner.leash, self._cloning())
            trainer.teacher.ask(rule, given)

    def _follow(self, kind: str | None, fingerprint: str | None = None) -> None:
        learner, seed = self._learner, int(self._context.key.numpy())
        if not (kind or learner.guide):
            return
        plain = Settings(action_mask=self.settings.action_mask, item_units=self.settings.item_units)
        with _seeded_initializers(seed):
            learner.follow(Guide(kind, learner.policy, plain) if kind else None, self._episodes)
        self._trainer.teacher, self._guide_fingerprint = None, fingerprint
        self._set_up_acting(self.columns)

    def _cloning(self) -> Cloning:
        assert self._learner.guide
        return Cloning(self._learner.guide.clone, int(self._context.key.numpy()), self.settings.run_eagerly)

    def _set_up_acting(self, columns: Columns | None) -> None:
        learner, seed, eagerly = self._learner, int(self._context.key.numpy()), self._learner.settings.run_eagerly
        self._keeper = Keeper(learner, self._episodes)
        self._inference = Inference(learner.acting_policy(), seed, eagerly, columns, learner.ever_legal)

    def _connect(self, source: Source) -> Loop:
        """Hands the source its trainer. An agent that goes from a log to an env keeps the log until that has worked."""
        if isinstance(source, LogSource) and self._last_source is not source:
            self._loop = None  # The last source's memory is free before a log takes its own.
        source.connect(self._trainer, self._episodes)
        if isinstance(source, LogSource):
            source.mark_as_learnt()
            self._log_fingerprints |= {source.fingerprint}
            self.columns = self._inference.columns = source.spec.columns  # A later log may bring a newer catalogue.
            self._remember_rows(source.log)
        elif isinstance(self._last_source, LogSource):
            self._last_source.hand_over(self._trainer.experience)
        self._last_fit_was_on_log = self._wants_its_log = isinstance(source, LogSource)
        if not (self._loop and self._loop.source is source):
            self._loop = Loop(source)
        return self._loop

    def _remember_rows(self, log: Log) -> None:
        """So that no estimate takes them for unseen in another log."""
        self._log_fingerprints |= set(sketches(log, self.columns))

    @property
    def _last_source(self) -> Source | None:
        return self._loop.source if self._loop else None

    def _build(self, spec: Spec) -> None:
        """The one place where an agent gets its networks: for `fit`, `online` and `rl.load`."""
        given = dict(self.arguments)
        if spec.columns and spec.columns.catalogue:
            given["candidates"] = spec.columns.catalogue.name
        env_spaces = spec.env_spaces.with_roles(given.get("candidates", self.settings.candidates), self.settings.sets)
        self.supports.check_actions(self.name, env_spaces, on_log=spec.log is not None)
        learner_type = self.learner_for(env_spaces)
        settings = defaults.resolve(self, defaults.Task(env_spaces, self.settings, given, self.budget, spec.log))
        self.supports.check_options(self.name, settings)
        sizes.check(settings, env_spaces, spec.num_envs)
        if settings.action_mask and not spaces.mask_size(env_spaces.action):
            raise ValueError(f"action_mask=True needs Discrete or MultiDiscrete actions, not {env_spaces.action}.")
        if env_spaces.picks and env_spaces.mask_in_observation and not settings.action_mask:
            raise ValueError(
                'The observation has an "action_mask", which the candidates would not obey: pass action_mask=True, '
                "or give that key another name."
            )
        if settings.cnn == "compact" and not env_spaces.has_only_pictures:
            raise ValueError(
                'cnn="compact" averages pixels, so it needs screens from 0 to 255, 0 to 1 or -1 to 1, and no lists, '
                f"not {env_spaces.observation}: leave it out."
            )
        settings = self._parts.unshared(settings)
        # An agent lives where it was built. Its counters, which have not moved yet, may have been made elsewhere.
        seed, budget = int(self._context.key.numpy()), self.budget
        self._context, self._episodes = Context(seed), EpisodeWindow()
        self._context.budget.assign(budget)
        env_spaces = dataclasses.replace(env_spaces, standardized=settings.normalize_observations, cnn=settings.cnn)
        with _seeded_initializers(seed):
            learner = learner_type(settings, env_spaces, self._context)
            self._trainer = Trainer(learner, learner.experience())
        self._learner = learner
        if not self.trainable:
            learner.trainable = False
        self._parts.claim(learner)
        self._set_up_acting(spec.columns)
        self.settings, self.columns, self.built = settings, spec.columns, True

    def _with_roles(self, env_spaces: EnvSpaces) -> EnvSpaces:
        return env_spaces.with_roles(self.settings.candidates, self.settings.sets)

    def _check_suits(self, spec: Spec) -> None:
        ours, theirs = self._learner.env_spaces, spec.env_spaces
        sizes.check(self.settings, theirs, spec.num_envs)
        check_can_learn(ours, theirs)
        if self.settings.append_time and ours.time_limit != theirs.time_limit:
            raise ValueError(
                f"The env's time limit is {theirs.time_limit}, but append_time learnt with {ours.time_limit}."
            )
        experience = self._trainer.experience
        starts_replay = spec.log is None and experience.buffer and experience.starts_from_log
        lacks_log = self._wants_its_log and not isinstance(self._last_source, LogSource)
        if starts_replay and lacks_log and not ours.has_screen:
            raise ValueError(
                "This agent last learnt from a log, which is to start its replay, and a saved agent or a copy does not "
                "hold the rows. Open it with rl.load(path, log=log), or with log=False to go on without them. On a "
                "copy, call fit(log, 1) first."
            )

    def _goals(self, spec: Spec) -> Goals | None:
        if spec.method is None:
            return None
        if self.settings.hindsight:
            return Goals(self._with_roles(spec.env_spaces), spec.method)
        if spec.env_spaces.has_goals and "hindsight" not in self.arguments and spec.method("compute_reward"):
            who = "pass" if "hindsight" in self.settings.names() else "use DQN or SAC with"
            self._warn_once(f'This env has goals. If they are rarely reached, {who} hindsight="future".')
        return None

    def _finish_loading(self, config: dict[str, Any], changed: dict[str, Any], log: Any) -> None:
        """What `rl.load`'s arguments ask for beyond the settings."""
        if changed.get("seed") is not None:
            self._context.key.assign(self.settings.seed)
        if "gamma" in changed and self.built:
            self._learner.follow_gamma(config["gamma"])
        if log is False:
            self._wants_its_log = False
        elif log is not None:
            source = self._open(Request(checks.instance(Log, "an rl.Log, or False")("log", log)), ExitStack())
            self._prepare_for(source.spec)
            self._start_from(None, source.spec)
            self._connect(source)

    def _check_short_fits(self, source: Source) -> None:
        if source.restart_reason and not (int(self._episodes.count) or self._log_fingerprints):
            self._warn_once(short_fits_problem(source.spec, source.restart_reason, self.env_steps))

    def _warn_once(self, problem: str | None) -> None:
        if problem and problem not in self._warned:
            self._warned |= {problem}
            warnings.warn(problem, stacklevel=4)


def check_can_learn(ours: EnvSpaces, theirs: EnvSpaces, *holder: str) -> None:
    """Acting takes any number of rows and places, but rollouts and replays are laid out for the first."""
    ours.check_matches(theirs, *holder)
    if not ours.lists:
        return
    # Candidates from a log with no action space have room for any list, and no masks to lay out.
    has_any_places = ours.picks and "action" in ours.inferred
    for role in ("observation",) if has_any_places else ("observation", "action"):
        pair = getattr(ours, role), getattr(theirs, role)
        if found := difference(role, *pair, ours.standardized, role in ours.inferred):
            raise ValueError(
                f"This agent can act on these spaces, but not learn from them: {found}. To train on lists of several "
                "lengths, declare a Sequence, and in the action space the most that there can be."
            )


def _trainer_of(make_agent: Callable[..., Trainable], arguments: tuple[Any, ...]) -> Trainer:
    """Runs on a worker, which gets a whole copy of the agent: an encoder can hold more than weights."""
    return make_agent(*arguments)._trainer


@contextmanager
def _seeded_initializers(seed: int) -> Iterator[None]:
    """Keras's initialisers take their seeds from `random`. The user's own stream of numbers is left as it was."""
    state = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(state)
