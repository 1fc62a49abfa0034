"""`Agent`: the verbs that all algorithms share."""

import copy
import dataclasses
import functools
import inspect
import os
import random
import secrets
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar, Self

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite import backend, checks, limits, spaces
from tfagents_lite.agents import defaults, keras_habits, saving, sizes
from tfagents_lite.agents.callbacks import Progress
from tfagents_lite.agents.fitting import Fitting
from tfagents_lite.agents.keeping import Keeper, PlayOff
from tfagents_lite.agents.parts import Parts
from tfagents_lite.agents.storable import Storable
from tfagents_lite.agents.supports import Supports
from tfagents_lite.agents.verdict import Verdict, short_fits_problem
from tfagents_lite.context import Context
from tfagents_lite.envs import info_metrics as metrics
from tfagents_lite.learning.learner import Learner
from tfagents_lite.learning.streams import info_keys_of
from tfagents_lite.learning.trainer import Trainer
from tfagents_lite.logs.log import Log
from tfagents_lite.logs.transitions import fingerprint
from tfagents_lite.models.policy import Policy
from tfagents_lite.online.live import Live
from tfagents_lite.online.source import LiveSource
from tfagents_lite.replay.goals import Goals
from tfagents_lite.runners import evaluation
from tfagents_lite.runners.inference import Actor, Inference
from tfagents_lite.runners.monitor import EpisodeWindow
from tfagents_lite.schedules import LEAST_BUDGET, Schedule
from tfagents_lite.sources.env import CANNOT_SPREAD, EnvSource
from tfagents_lite.sources.log import LogSource
from tfagents_lite.sources.loop import Loop
from tfagents_lite.sources.source import Needs, Request, Source, Spec
from tfagents_lite.sources.workers import WorkerSource
from tfagents_lite.spaces import EnvSpaces


class Agent(Storable):
    """The base of all agents. Arguments are keywords; the spaces come from the env at the first `fit`.

    A subclass sets `learner`, and if it cannot take every space and option, `supports`.
    """

    learner: ClassVar[type[Learner]] = Learner
    supports: ClassVar[Supports] = Supports()
    annealing: ClassVar[Schedule | None] = None
    """The `learning_rate_factor` of an agent that is given no `learning_rate` or `optimizer`."""
    profiles: ClassVar[defaults.Profiles] = {
        "screen": {"hidden_units": (), "memory_units": 256, "auxiliary_replay": 4096, "activation": "relu"},
        "atari": {"clip_rewards": True, "normalize_rewards": False},
    }
    """Its defaults for some kinds of task. A subclass's own come on top of these."""
    seeks_env_reward: ClassVar[bool] = True

    def __init__(self, *misplaced: Any, **arguments: Any) -> None:
        kind = type(self).__name__
        if misplaced:
            raise TypeError(f"{kind} takes only keywords, and the env goes to fit: {kind}(seed=0).fit(env).")
        backend.check()
        arguments = self.learner.settings_type.check(kind, arguments)
        if arguments.get("optimizer") is not None:
            arguments.setdefault("learning_rate", None)
        settings = self.learner.settings_type(**arguments)
        self.supports.check_options(kind, settings)
        super().__init__(kind, settings, arguments, secrets.randbits(32) if settings.seed is None else settings.seed)
        self._parts = Parts()
        self._loop: Loop | None = None
        """It holds the last source, and the program that was compiled for it."""
        self._live: Live | None = None
        self._warned: frozenset[str] = frozenset()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not (isinstance(cls.learner, type) and issubclass(cls.learner, Learner)):
            raise TypeError(f"{cls.__name__}.learner must be a subclass of rl.Learner, not {cls.learner!r}.")
        defaults.check_names(cls.profiles, cls.__name__)
        cls.__signature__ = inspect.signature(cls.learner.settings_type)
        if not cls.__module__.startswith("tfagents_lite."):
            saving.agent_classes[cls.__name__] = cls

    def fit(
        self,
        env: Any,
        steps: int | None = None,
        *,
        num_envs: int | None = None,
        epochs: int = 20,
        validation_env: Any = None,
        validation_episodes: int = 10,
        callbacks: list[keras.callbacks.Callback] | None = None,
        workers: int = 0,
        verbose: int | str = "auto",
        info_metrics: Any = None,
        processes: int = 1,
        keep: str = "best",
    ) -> keras.callbacks.History:
        """Trains for `steps` more env steps, to within one rollout. A second call goes on from the first.

        Args:
            env: a Gymnasium id, a `gym.Env`, a function that makes one, a `VectorEnv`, a `GraphEnv`, or a
                PettingZoo game.
                Envs that you made stay open. The agents that are safe on an `rl.Log` take one in its place.
            steps: real transitions, summed over all envs: by default 100,000. On a log it counts updates, and the
                default suits the log's size.
            num_envs: how many copies to run, for an id, a function or a `GraphEnv`.
            epochs: how often logs, validation and epoch callbacks run; at most once for each rollout.
            validation_env: an env of any of those kinds, on which the greedy policy is scored each epoch.
            validation_episodes: how many episodes that takes.
            callbacks: Keras callbacks.
            workers: how many Ray actors collect the rollouts. 0 collects in this process.
            verbose: 0 is silent, 1 a bar, 2 a line for each epoch, and "auto" a bar on a terminal.
            info_metrics: keys of the env's info to log, by their last value in an episode; or a dict from each key
                to "last", "sum", "mean" or "max".
            processes: how many processes step the envs of an id or a function, for an env that is slow. With 1
                they stay in this process.
            keep: with "best", a `fit` that ends on a collapse goes back to its better policy, and says so.
                "last" keeps the final weights.
        """
        steps, epochs = checks.optional(checks.integer())("steps", steps), checks.integer()("epochs", epochs)
        num_envs = checks.optional(limits.num_envs)("num_envs", num_envs)
        validation_episodes = limits.episodes("validation_episodes", validation_episodes)
        workers, verbose = limits.workers("workers", workers), checks.one_of("auto", 0, 1, 2)("verbose", verbose)
        a_callback = checks.instance(keras.callbacks.Callback, "a Keras callback")
        callbacks = list(checks.sequence(a_callback)("callbacks", callbacks or []))
        wanted, keep = metrics.check(info_metrics), checks.one_of("best", "last")("keep", keep)
        request = Request(env, steps, num_envs, workers, checks.integer(1, 256)("processes", processes), wanted)
        backend.warn_of_unused_gpu()
        self._check_not_online("fit")

        with ExitStack() as cleanup:
            cleanup.enter_context(self._on_its_device())
            loop = self._connect(source := self._open(request, cleanup))
            self._check_keras_habits(callbacks)
            self._episodes.keep_infos(list(wanted))
            validation = evaluation.validation(self._inference, validation_env, validation_episodes, wanted)
            validate = cleanup.enter_context(validation)
            if verbose:
                callbacks.append(Progress(verbose, source, ["success_rate", *wanted]))
            verdict = Verdict(source, self._episodes, self.seeks_env_reward)
            keeps_best = keep == "best" and self.seeks_env_reward
            play_off = PlayOff(self._keeper, keeps_best, source, self._inference, env, validation_env)
            history = Fitting(self, loop, self._episodes, epochs, [*callbacks, verdict], play_off).run(validate)
        if report := play_off.report or verdict.problem():
            warnings.warn(report, stacklevel=2)
        return history

    def evaluate(
        self,
        env: Any,
        episodes: int = 10,
        *,
        seed: int | None = None,
        deterministic: bool = True,
        max_steps: int | None = None,
        info_metrics: Any = None,
        opponent: Any = None,
    ) -> evaluation.Evaluation:
        """Plays whole episodes and returns their raw scores. It changes nothing in the agent. See `rl.evaluate`."""
        options = {"deterministic": deterministic, "max_steps": max_steps, "info_metrics": info_metrics}
        return evaluation.evaluate(self, env, episodes, seed=seed, opponent=opponent, **options)

    def predict(self, observation: Any, *, deterministic: bool = True, action_mask: Any = None) -> Any:
        """The action for one raw observation, or the actions for a batch, ready for `env.step`.

        An agent that learnt from a table takes a row or a DataFrame, and answers in the table's columns and labels.
        """
        inference = self.inference("predict")
        if inference.policy.state_size:
            raise ValueError("This agent has memory, which predict cannot carry between calls: use agent.actor().")
        inputs, single = inference.read(inference.observation_of(observation), action_mask)
        return inference.answer(inference.act(inputs, deterministic)[0], observation, single)

    def actor(self, *, deterministic: bool = True) -> Actor:
        """A player of one episode at a time: call it with each observation, and `reset()` it in between."""
        return Actor(self.inference("actor"), deterministic)

    def online(
        self,
        observation_space: Any = None,
        action_space: Any = None,
        *,
        steps: int | None = None,
        max_pending: int = 100_000,
        log_capacity: int | None = None,
    ) -> Live:
        """Learns in a loop that you own: `act` now, and `observe` the reward later, in any order, from any thread.

        Args:
            observation_space: a Gymnasium space. Both may be left out after a `fit`.
            action_space: likewise.
            steps: how many requests you expect, for the schedules. By default they stretch as the requests go on.
            max_pending: the most tickets that wait for an answer. Beyond it the oldest expires.
            log_capacity: how many of the latest steps `to_log` gives. By default 100,000, or what fits in 1 GB.
        """
        self._check_not_online("online")
        steps = checks.optional(checks.integer())("steps", steps)
        limit = checks.integer(1, 10**8)
        capacities = limit("max_pending", max_pending), checks.optional(limit)("log_capacity", log_capacity)
        if self.built:
            known = self._learner.env_spaces
            observation_space = known.observation if observation_space is None else observation_space
            action_space = known.action if action_space is None else action_space
            known.check_matches(EnvSpaces(observation_space, action_space), "The loop")
        elif observation_space is None or action_space is None:
            raise ValueError(
                "This agent has not been fitted, so online needs an observation_space and an action_space."
            )
        env_spaces = self._learner.env_spaces if self.built else EnvSpaces(observation_space, action_space)
        source = LiveSource(Spec(env_spaces, steps or 0, self.default_num_envs(env_spaces)))
        if self._loop:
            self._loop.source.close()
        with self._on_its_device():
            loop = self._connect(source)
            self._check_keras_habits([])
            self._live = Live(source, loop, self._inference, self._updating, self._end_online, *capacities)
        return self._live

    def estimates(self, observation: Any, *, action_mask: Any = None) -> dict[str, np.ndarray]:
        """`value` in the env's reward units, and `probabilities` or `q_values` where they exist.

        An agent with memory or `append_time` answers as at the start of an episode.
        """
        inference = self.inference("estimates")
        inputs, single = inference.read(inference.observation_of(observation), action_mask, needs_mask=False)
        return {name: value[0, ...] if single else value for name, value in inference.estimate(inputs).items()}

    def save(self, path: str | os.PathLike[str], overwrite: bool = True, *, replay: bool = False) -> None:
        """Writes one `.keras` file, atomically, from which `rl.load` can act and go on training.

        It holds rows of the user's data only with `replay`: the replay, and GAIL's demonstrations.
        """
        if not overwrite and os.path.exists(path):
            raise FileExistsError(f"{path} exists, and overwrite is False.")
        if live := self._live:
            live.catch_up()
        with self._saving(checks.flag("replay", replay)) as arrays:
            saving.save(self, path, arrays)

    def export(self, directory: str | os.PathLike[str], format: str = "saved_model", *, compatible: bool = True) -> str:
        """Writes the policy as the next numbered SavedModel version under `directory`, and returns its path.

        With `format="litert"` or `"onnx"` it writes the greedy policy as one file: `directory` is that
        file's path, or an existing folder. A version that would break the last one's clients is refused,
        unless `compatible` is False.
        """
        from tfagents_lite.serving.export import export

        with self._updating:
            return export(self.inference("export"), directory, format, compatible=compatible, columns=self.columns)

    def summary(self, *args: Any, **kwargs: Any) -> None:
        """Prints the policy's layers, with the arguments of Keras's `summary`."""
        self.inference("summary").policy.summary(*args, **kwargs)

    def load_weights(self, *args: Any, **kwargs: Any) -> None:
        if not self.built:
            raise ValueError("This agent has no networks until its first fit: open a saved agent with rl.load.")
        super().load_weights(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if "settings" in vars(self) and name in self.settings.names():
            raise AttributeError(
                f"{name} is fixed when an agent is made. To go on with another, save the agent, and open it with "
                f"rl.load(path, {name}={value!r})."
            )
        super().__setattr__(name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("An agent is not called on tensors: use agent.predict(observation), or agent.actor().")

    def compile(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError(f"An agent compiles itself in fit. To choose the optimiser, use {self.name}(optimizer=...).")

    @property
    def env_steps(self) -> int:
        """The env steps of all `fit` calls so far. An update on a log counts as one."""
        return int(self._context.env_steps.numpy())

    @property
    def budget(self) -> int:
        """The env steps that `rl.schedules.OverBudget` is spread over."""
        return int(self._context.budget.numpy())

    @property
    def labels(self) -> dict[str, list[Any]]:
        """The labels of each category column, for an agent that learnt from a table."""
        return self.columns.labels if self.columns else {}

    @property
    def optimizer(self) -> keras.Optimizer | None:
        return self._learner.optimizer if self.built else None

    @property
    def policy(self) -> Policy | None:
        """The networks that act, from the first `fit` on."""
        return self._learner.policy if self.built else None

    @property
    def built_learner(self) -> Any:
        """The instance of `learner`, from the first `fit` on."""
        return self._learner if self.built else None

    # What a subclass may change

    def defaults(self, env_spaces: EnvSpaces) -> dict[str, Any]:
        """The defaults that depend on the spaces, on `self.budget`, or on other arguments in `self.settings`."""
        task = defaults.Task(env_spaces, self.settings, self.arguments, self.budget)
        return {name: x for own in defaults.profiles_of(type(self)) for name, x in defaults.chosen(own, task).items()}

    def default_num_envs(self, env_spaces: EnvSpaces) -> int:
        return 8

    def learner_for(self, env_spaces: EnvSpaces) -> type[Learner]:
        """It may refuse the spaces, before anything is built."""
        return self.learner

    # What the rest of the library asks of an agent

    def inference(self, verb: str) -> Inference:
        if not self.built:
            raise ValueError(f"Call fit before {verb}: an agent learns its spaces from its first env.")
        return self._inference

    def has_learnt_from(self, log: Log) -> bool:
        return fingerprint(log) in self._log_fingerprints

    def unfitted_copy(self, seed: int) -> Self:
        """A new agent with the same arguments, but for the seed. It shares no layer with this one."""
        return type(self)(**dict(copy.deepcopy(self).arguments) | {"seed": seed})

    def recall(self, earlier: Callable[[], "Agent"], validation_score: float | None) -> None:
        """During a `fit` with `keep="best"`: lets it go back to an agent that was saved earlier in the same run."""
        if self._keeper.is_on:
            agent = earlier()
            self._keeper.recall(agent._learner, agent._episodes, validation_score)

    # From what `fit` was given to a loop that trains

    def _open(self, request: Request, cleanup: ExitStack) -> Source:
        """The last source again, if it can serve, and otherwise a new one."""
        env, last = request.env, self._loop.source if self._loop else None
        if request.processes > 1 and (request.workers or isinstance(env, Log)):
            raise ValueError(CANNOT_SPREAD)
        source: Source
        if isinstance(env, Log):
            self.supports.check_log(self.name, self.settings, env.rewards is not None)
            is_same = isinstance(last, LogSource) and last.log is env
            source = last if last and is_same else LogSource(env, self._log_fingerprints, not self.supports.clones)
        elif hasattr(env, "columns") and hasattr(env, "to_csv"):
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
            return max(self.default_num_envs(env_spaces), 32 if env_spaces.game == "turns" else 1)

        return Needs(
            env_spaces=self._learner.env_spaces if self.built else None,
            columns=self.columns,
            masks=self.settings.action_mask if self.built else self.arguments.get("action_mask"),
            info_keys=info_keys_of(self.settings.further_streams),
            num_envs=num_envs,
            takes=self.supports.takes,
            seed=[int(self._context.key), self.env_steps],
            run_eagerly=self.settings.run_eagerly,
            copy_trainer=lambda: functools.partial(_trainer_of, *self._reduced(with_rows=False)),
        )

    def _connect(self, source: Source) -> Loop:
        """Builds the agent if this is its first source, and hands the source its trainer."""
        spec, last = source.spec, self._loop.source if self._loop else None
        goals = self._goals(spec)
        if not self.built:
            if self.supports.clones and spec.log is None:
                raise ValueError(f"{self.name} starts from a log: call fit(log) first, or use rl.PPO in an env.")
            self._context.budget.assign(spec.steps if spec.log else max(spec.steps, LEAST_BUDGET))
            self._build(spec)
        self._check_suits(spec)
        self._parts.follow_freezing()
        if spec.log is None and self._last_fit_was_on_log:
            self._leave_log(last)
        if modes := self._learner.policy.modes:
            modes.applies.assign(0 if spec.log is None else 1)
        if not (self._loop and last is source):
            self._loop, last = Loop(source), None  # The last source's memory is free before the new one takes its own.
        self._trainer.experience.use_goals(goals)
        source.connect(self._trainer, self._episodes)
        if isinstance(source, LogSource):
            self._log_fingerprints |= {source.fingerprint}
        self._last_fit_was_on_log = spec.log is not None
        return self._loop

    def _build(self, spec: Spec) -> None:
        """The one place where an agent gets its networks: for `fit`, `online` and `rl.load`."""
        env_spaces = spec.env_spaces
        self.supports.check_actions(self.name, env_spaces.action, on_log=spec.log is not None)
        learner_type = self.learner_for(env_spaces)
        settings = defaults.resolve(
            self, defaults.Task(env_spaces, self.settings, self.arguments, self.budget, spec.log)
        )
        sizes.check(settings, env_spaces, spec.num_envs)
        if settings.action_mask and not spaces.mask_size(env_spaces.action):
            raise ValueError(f"action_mask=True needs Discrete or MultiDiscrete actions, not {env_spaces.action}.")
        settings = self._parts.unshared(settings)
        # An agent lives where it was built. Its counters, which have not moved yet, may have been made elsewhere.
        seed, budget = int(self._context.key.numpy()), self.budget
        self._context, self._episodes = Context(seed), EpisodeWindow()
        self._context.budget.assign(budget)
        env_spaces = dataclasses.replace(env_spaces, standardized=settings.normalize_observations)
        with _seeded_initializers(seed):
            learner = learner_type(settings, env_spaces, self._context)
            self._trainer = Trainer(learner, learner.experience())
        self._learner = learner
        if not self.trainable:
            learner.trainable = False
        self._parts.claim(learner)
        self._keeper = Keeper(learner, self._episodes)
        self._inference = Inference(learner.policy, seed, settings.run_eagerly, spec.columns)
        self.settings, self.columns, self.built = settings, spec.columns, True

    def _check_suits(self, spec: Spec) -> None:
        ours, theirs = self._learner.env_spaces, spec.env_spaces
        sizes.check(self.settings, theirs, spec.num_envs)
        ours.check_matches(theirs)
        if self.settings.append_time and ours.time_limit != theirs.time_limit:
            raise ValueError(
                f"The env's time limit is {theirs.time_limit}, but append_time learnt with {ours.time_limit}."
            )

    def _goals(self, spec: Spec) -> Goals | None:
        if spec.method is None:
            return None
        if self.settings.hindsight:
            return Goals(spec.env_spaces, spec.method)
        if spec.env_spaces.has_goals and "hindsight" not in self.arguments and spec.method("compute_reward"):
            who = "pass" if "hindsight" in self.settings.names() else "use DQN or SAC with"
            self._warn_once(f'This env has goals. If they are rarely reached, {who} hindsight="future".')
        return None

    def _leave_log(self, last: Source | None) -> None:
        if isinstance(last, LogSource):
            last.hand_over(self._trainer.experience)
        elif self._trainer.experience.buffer and not self._learner.env_spaces.has_screen:
            raise ValueError(
                "This agent last learnt from a log, which is to start its replay, and a saved agent does not hold the "
                "rows. Open it with rl.load(path, log=log), or with log=False to go on without them."
            )
        self._last_fit_was_on_log = False

    def _finish_loading(self, config: dict[str, Any], changed: dict[str, Any], log: Any) -> None:
        """What `rl.load`'s arguments ask for beyond the settings."""
        if changed.get("seed") is not None:
            self._context.key.assign(self.settings.seed)
        if "gamma" in changed and self.built:
            self._learner.follow_gamma(config["gamma"])
        if log is False:
            self._last_fit_was_on_log = False
        elif log is not None:
            self._connect(self._open(Request(checks.instance(Log, "an rl.Log, or False")("log", log)), ExitStack()))

    def _check_short_fits(self, source: Source) -> None:
        if source.restart_reason and not (int(self._episodes.count) or self._log_fingerprints):
            self._warn_once(short_fits_problem(source.spec, source.restart_reason, self.env_steps))

    def _check_keras_habits(self, callbacks: list[Any]) -> None:
        keras_habits.check(self, self._learner, callbacks)
        for problem in keras_habits.problems(self, self._learner):
            self._warn_once(problem)

    def _check_not_online(self, verb: str) -> None:
        if self._live:
            raise ValueError(f"This agent is learning online: close() that before you call {verb}.")

    def _end_online(self, problem: str | None) -> None:
        self._live = self._loop = None
        self._warn_once(problem)

    def _on_its_device(self) -> Any:
        return tf.device(self._context.key.device) if self.built else ExitStack()

    def _warn_once(self, problem: str | None) -> None:
        if problem and problem not in self._warned:
            self._warned |= {problem}
            warnings.warn(problem, stacklevel=4)


def _trainer_of(make_agent: Callable[..., Agent], arguments: tuple[Any, ...]) -> Trainer:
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
