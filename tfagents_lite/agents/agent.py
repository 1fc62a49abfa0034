"""`Agent`: the verbs that all algorithms share."""

import copy
import functools
import inspect
import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from typing import Any, ClassVar, Self

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.acting import evaluation
from tfagents_lite.acting.inference import Actor, Inference
from tfagents_lite.agents import defaults, keras_habits, starting
from tfagents_lite.agents.building import Trainable, check_can_learn
from tfagents_lite.agents.callbacks import Progress
from tfagents_lite.agents.diagnostics import LEAST_STEPS, Verdict
from tfagents_lite.agents.fitting import Fitting
from tfagents_lite.agents.keep_best import PlayOff
from tfagents_lite.agents.keep_limits import KeepLimits
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.envs.host import info_metrics as metrics
from tfagents_lite.envs.ids import game_or_same
from tfagents_lite.journal.journal import Journal
from tfagents_lite.learning.learner import Learner
from tfagents_lite.logs.log import Log
from tfagents_lite.logs.overlap import shares_rows
from tfagents_lite.logs.transitions import fingerprint
from tfagents_lite.models.policy import Policy
from tfagents_lite.models.sampling import check_floor
from tfagents_lite.saving import archive
from tfagents_lite.sources.live.journaled import JournaledLive
from tfagents_lite.sources.live.live import Live
from tfagents_lite.sources.live.source import LiveSource
from tfagents_lite.sources.source import Request, Spec
from tfagents_lite.system import backend, limits


class Agent(Trainable):
    """The base of all agents. Arguments are keywords; the spaces come from the env at the first `fit`.

    A subclass sets `learner`, and if it cannot take every space and option, `supports`.
    """

    seeks_env_reward: ClassVar[bool] = True
    """Whether the env's return says how good its policy is."""
    _live: Live | JournaledLive | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not (isinstance(cls.learner, type) and issubclass(cls.learner, Learner)):
            raise TypeError(f"{cls.__name__}.learner must be a subclass of rl.Learner, not {cls.learner!r}.")
        defaults.check_names(cls.profiles, cls.__name__)
        cls.__signature__ = inspect.signature(cls.learner.settings_type)
        if not cls.__module__.startswith("tfagents_lite."):
            archive.agent_classes[cls.__name__] = cls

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
        start_from: Any = None,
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
                With `constraints`, it ends on its best policy within them. "last" keeps the final weights.
            start_from: a function from an observation to an action, an `rl.Log` or another agent. The agent acts as
                that does at first, and leaves it as far as the returns allow. False lets go of an earlier one.
        """
        steps, epochs = checks.optional(checks.integer())("steps", steps), checks.integer()("epochs", epochs)
        num_envs = checks.optional(limits.num_envs)("num_envs", num_envs)
        validation_episodes = limits.episodes("validation_episodes", validation_episodes)
        workers, verbose = limits.workers("workers", workers), checks.one_of("auto", 0, 1, 2)("verbose", verbose)
        a_callback = checks.instance(keras.callbacks.Callback, "a Keras callback")
        callbacks = list(checks.sequence(a_callback)("callbacks", callbacks or []))
        wanted, keep = metrics.check(info_metrics), checks.one_of("best", "last")("keep", keep)
        wanted = metrics.with_limits(wanted, self.settings.constraints or {})
        request = Request(env, steps, num_envs, workers, checks.integer(1, 256)("processes", processes), wanted)
        if isinstance(validation_env, str):
            game_or_same(validation_env)  # An unknown id is refused before this fit's steps have chosen the defaults.
        backend.warn_of_unused_gpu()
        self._check_not_online("fit")
        starting.check(start_from, self, workers)

        with ExitStack() as cleanup:
            cleanup.enter_context(self._on_its_device())
            source = self._open(request, cleanup)
            self._prepare_for(source.spec, start_from)
            self._check_keras_habits(callbacks)
            self._start_from(start_from, source.spec)
            cleanup.enter_context(self._learner.ever_legal.quiet())
            validation = evaluation.validation(self._inference, validation_env, validation_episodes, wanted)
            validate = cleanup.enter_context(validation)
            loop = self._connect(source)
            self._episodes.keep_infos(list(wanted))
            if verbose:
                callbacks.append(Progress(verbose, source, ["success_rate", *wanted]))
            is_judged = self.seeks_env_reward and all(x.only_explores for x in self.settings.further_streams)
            is_judged &= not self.supports.one_step  # A bandit may be done in ten steps, and then follows its world.
            if self.settings.constraints:  # The return may have to fall.
                play_off: PlayOff = KeepLimits(self._keeper, keep == "best", source, self._inference, env, wanted)
                is_judged = False
            else:
                keeps_best = is_judged and keep == "best"
                play_off = PlayOff(self._keeper, keeps_best, source, self._inference, env, validation_env)
            verdict = Verdict(source, self._episodes, is_judged)
            history = Fitting(self, loop, self._episodes, epochs, [*callbacks, verdict], play_off).run(validate)
        still_guided = starting.problem(self._learner) if source.spec.steps >= LEAST_STEPS else None
        if report := play_off.report or still_guided or verdict.problem():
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

    def predict(
        self, observation: Any, *, deterministic: bool = True, action_mask: Any = None, catalogue: Any = None
    ) -> Any:
        """The action for one raw observation, or the actions for a batch, ready for `env.step`.

        An agent that learnt from a table takes a row or a DataFrame, and answers in the table's columns and labels.
        `catalogue` has the items to choose among, in the place of those that it learnt with.
        """
        inference = self.inference("predict")
        if inference.policy.state_size:
            raise ValueError("This agent has memory, which predict cannot carry between calls: use agent.actor().")
        return inference.predict(observation, deterministic, action_mask, catalogue)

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
        min_probability: float | None = None,
        journal: str | os.PathLike[str] | None = None,
        start_from: Any = None,
    ) -> Live | JournaledLive:
        """Learns in a loop that you own: `act` now, and `observe` the reward later, in any order, from any thread.

        Args:
            observation_space: a Gymnasium space. Both may be left out after a `fit`.
            action_space: likewise.
            steps: how many requests you expect, for the schedules. By default they stretch as the requests go on.
            max_pending: the most tickets that wait for an answer. Beyond it the oldest expires.
            log_capacity: how many of the latest steps `to_log` gives. By default 100,000, or what fits in 1 GB.
            min_probability: a floor for the probability of each legal choice, so that exploration never ends.
            journal: a SQLite file for the decisions and their rewards, in which tickets outlive the loop. The agent
                first learns from those of its rewards that it has not seen.
            start_from: as in `fit`.
        """
        self._check_not_online("online")
        starting.check(start_from, self)
        if self.built and journal is not None:
            self._learn_older_rewards(journal)
        steps = checks.optional(checks.integer())("steps", steps)
        limit = checks.integer(1, 10**8)
        capacities = limit("max_pending", max_pending), checks.optional(limit)("log_capacity", log_capacity)
        if self.built:
            env_spaces = self._learner.env_spaces
            observation_space = env_spaces.observation if observation_space is None else observation_space
            action_space = env_spaces.action if action_space is None else action_space
            check_can_learn(env_spaces, EnvSpaces(observation_space, action_space), "The loop")
        elif observation_space is None or action_space is None:
            raise ValueError(
                "This agent has not been fitted, so online needs an observation_space and an action_space."
            )
        else:
            env_spaces = self._with_roles(EnvSpaces(observation_space, action_space))
        spec = Spec(env_spaces, steps or 0, self.default_num_envs(env_spaces), columns=self.columns)
        source = LiveSource(spec, check_floor(min_probability, env_spaces, self.columns))
        kind = Live if journal is None else functools.partial(JournaledLive, Journal(journal), self._marks)
        if self._loop:
            self._loop.source.close()
        with self._on_its_device():
            self._prepare_for(source.spec, start_from)
            self._check_keras_habits([])
            self._start_from(start_from, source.spec)
            loop = self._connect(source)
            self._live = kind(source, loop, self._inference, self._updating, self._end_online, *capacities)
        self._live.on_log = self._remember_rows
        return self._live

    def estimates(self, observation: Any, *, action_mask: Any = None, catalogue: Any = None) -> dict[str, np.ndarray]:
        """`value` in the env's reward units, and `probabilities` or `q_values` where they exist.

        An agent with memory or `append_time` answers as at the start of an episode.
        """
        return self.inference("estimates").estimates(observation, action_mask, catalogue)

    def set_fallbacks(self, fallbacks: Mapping[str, Any]) -> None:
        """Names, for columns of the state or of the items, the known label that stands for any unknown one.

        They replace any earlier ones, hold for every verb, and go into saved files and exports.
        """
        inference = self.inference("set_fallbacks")
        self._check_not_online("set_fallbacks")
        checks.instance(Mapping, "a dict from a column to one of its labels")("fallbacks", fallbacks)
        if self.columns is None:
            raise ValueError("This agent did not learn from a table, so it has no labels.")
        self.columns = inference.columns = self.columns.with_fallbacks(fallbacks)

    def save(self, path: str | os.PathLike[str], overwrite: bool = True, *, replay: bool = False) -> None:
        """Writes one `.keras` file, atomically, from which `rl.load` can act and go on training.

        It holds rows of the user's data only with `replay`: the replay, and GAIL's demonstrations.
        """
        if not overwrite and os.path.exists(path):
            raise FileExistsError(f"{path} exists, and overwrite is False.")
        if live := self._live:
            live.catch_up()
        with self._saving(checks.flag("replay", replay)) as arrays:
            archive.save(self, path, arrays)

    def export(
        self,
        directory: str | os.PathLike[str],
        format: str = "saved_model",
        *,
        compatible: bool = True,
        min_probability: float | None = None,
    ) -> str:
        """Writes the policy as the next numbered SavedModel version under `directory`, and returns its path.

        With `format="litert"` or `"onnx"` it writes the greedy policy as one file: `directory` is that
        file's path, or an existing folder. A version that would break the last one's clients is refused,
        unless `compatible` is False. `min_probability` is a floor for each legal choice in the `sample` signature.
        """
        from tfagents_lite.serving.export import export

        inference = self.inference("export")
        floor = check_floor(min_probability, inference.policy.env_spaces, self.columns)
        with self._updating:
            return export(
                inference, directory, format, compatible=compatible, columns=self.columns, min_probability=floor
            )

    def summary(self, *args: Any, **kwargs: Any) -> None:
        """Prints the policy's layers, with the arguments of Keras's `summary`."""
        self.inference("summary")
        self._learner.policy.summary(*args, **kwargs)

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
    def labels(self) -> dict[str, list[Any]]:
        """The labels of each category column, for an agent that learnt from a table."""
        return self.columns.labels if self.columns else {}

    @property
    def fallbacks(self) -> dict[str, Any]:
        """As `set_fallbacks` left them."""
        return self.columns.fallbacks if self.columns else {}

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

    # What the rest of the library asks of an agent

    def inference(self, verb: str) -> Inference:
        if not self.built:
            raise ValueError(f"Call fit before {verb}: an agent learns its spaces from its first env.")
        return self._inference

    def has_learnt_from(self, log: Log) -> bool:
        if self.learnt_rows(log).any() or fingerprint(log) in self._log_fingerprints:
            return True
        return shares_rows(log, self.columns, self._log_fingerprints)

    def learnt_rows(self, log: Log) -> np.ndarray:
        """Which of a journal's rows it has learnt from. Any other log does not say which row is which."""
        return self._marks.cover(log.journal, log.batch("spans")) if log.journal else np.zeros(len(log), bool)

    def unfitted_copy(self, seed: int) -> Self:
        """A new agent with the same arguments, but for the seed. It shares no layer with this one."""
        return type(self)(**dict(copy.deepcopy(self).arguments) | {"seed": seed})

    def recall(self, earlier: Callable[[], "Agent"], validation_score: float | None) -> None:
        """During a `fit` with `keep="best"`: lets it go back to an agent that was saved earlier in the same run."""
        if self._keeper.is_on:
            agent = earlier()
            self._keeper.recall(agent._learner, agent._episodes, validation_score)

    def _check_keras_habits(self, callbacks: list[Any]) -> None:
        keras_habits.check(self, self._learner, callbacks)
        for problem in keras_habits.problems(self, self._learner):
            self._warn_once(problem)

    def _check_not_online(self, verb: str) -> None:
        if self._live:
            raise ValueError(f"This agent is learning online: close() that before you call {verb}.")

    def _learn_older_rewards(self, journal: Any) -> None:
        """Those from before its latest log. A loop would take them for the newest, so they are learnt as a log."""
        if (since := self._trainer.experience.recent_since()) < 0:
            return
        with Journal(journal) as file:
            has_older = file.has_rewards_before(since, self._marks.gaps(file.id))
        if not has_older:
            return
        log, columns = Log.from_journal(journal, until=since, pending="drop"), self.columns
        try:
            self.fit(log, 1, verbose=0)
        except ValueError as error:
            assert log.journal
            self._marks.add(log.journal, log.batch("spans"))
            self._warn_once(f"The journal's rewards from before this agent's latest log are left out. {error}")
        self.columns = self._inference.columns = columns  # Not the catalogue of those days.

    def _end_online(self, problem: str | None) -> None:
        self._live = self._loop = None
        self._warn_once(problem)

    def _on_its_device(self) -> Any:
        return tf.device(self._context.key.device) if self.built else nullcontext()
