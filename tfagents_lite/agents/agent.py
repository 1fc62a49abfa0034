"""`Agent`: the verbs that all algorithms share."""

import copy
import dataclasses
import inspect
import os
import random
import secrets
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar, Self
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite import backend, checks, limits, spaces
from tfagents_lite.agents import keras_habits, programs, saving, scoring, sizes
from tfagents_lite.agents.fitting import Fitting
from tfagents_lite.agents.play_off import PlayOff
from tfagents_lite.agents.progress import Progress
from tfagents_lite.agents.state import AgentState
from tfagents_lite.agents.storable import Storable
from tfagents_lite.agents.supports import Supports
from tfagents_lite.agents.verdict import Verdict
from tfagents_lite.context import Context
from tfagents_lite.envs import info_metrics as metrics
from tfagents_lite.learning.learner import Learner
from tfagents_lite.learning.training import Training
from tfagents_lite.logs.columns import Columns
from tfagents_lite.logs.env_columns import in_columns
from tfagents_lite.logs.log import Log
from tfagents_lite.logs.transitions import fingerprint
from tfagents_lite.models.policy import Policy
from tfagents_lite.online.live import Live
from tfagents_lite.replay import hindsight
from tfagents_lite.runners import evaluation, rows
from tfagents_lite.runners.inference import Actor, Inference, first_action
from tfagents_lite.schedules import Schedule
from tfagents_lite.spaces import EnvSpaces


class Agent(Storable):
    """The base of all agents. Arguments are keywords; the spaces come from the env at the first `fit`.

    A subclass sets `learner`, and if it cannot take every space and option, `supports`.
    """

    learner: ClassVar[type[Learner]] = Learner
    supports: ClassVar[Supports] = Supports()
    annealing: ClassVar[Schedule | None] = None
    """The `learning_rate_factor` of an agent that is given no `learning_rate` or `optimizer`."""
    _seeks_env_reward: ClassVar[bool] = True

    def __init__(self, *misplaced: Any, **arguments: Any) -> None:
        kind = type(self).__name__
        if misplaced:
            raise TypeError(f"{kind} takes only keywords, and the env goes to fit: {kind}(seed=0).fit(env).")
        backend.check()
        super().__init__(name=kind)
        arguments = self.learner.settings_type.check(kind, arguments)
        if arguments.get("optimizer") is not None:
            arguments.setdefault("learning_rate", None)
        self.settings: Any = self.learner.settings_type(**arguments)
        """All arguments. Those that depend on the spaces are filled in at the first `fit`."""
        self.supports.check_options(kind, self.settings)
        seed = secrets.randbits(32) if self.settings.seed is None else self.settings.seed
        self._state = AgentState(arguments, Context(seed))
        self.built = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not (isinstance(cls.learner, type) and issubclass(cls.learner, Learner)):
            raise TypeError(f"{cls.__name__}.learner must be a subclass of rl.Learner, not {cls.learner!r}.")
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
        request = programs.Request(env, num_envs, workers, wanted, checks.integer(1, 256)("processes", processes))
        backend.warn_of_unused_gpu()

        self._check_not_online("fit")
        with ExitStack() as cleanup:
            if self.built:
                cleanup.enter_context(tf.device(self._state.device))
            program, place, steps = programs.program_for(self, request, steps, cleanup)
            validation_env = in_columns(validation_env, self._state.columns)
            self._check_keras_habits(callbacks)
            validation = evaluation.validation(self._inference("fit"), validation_env, validation_episodes, wanted)
            validate = cleanup.enter_context(validation)
            if verbose:
                unit = "updates" if isinstance(env, Log) else "steps"
                clipping = " with rewards clipped to [-1, 1]," * self.settings.clip_rewards
                headline = f"{self.name} on {place},{clipping} using {backend.device()}, for {steps:,} {unit}"
                callbacks.append(Progress(verbose, headline, ["success_rate", *wanted]))
            verdicts = [] if isinstance(env, Log) else [Verdict(program.rollout_size)]
            play_off = PlayOff(self, program, env, validation_env, keep == "best" and self._seeks_env_reward)
            history = Fitting(self, program, steps, epochs, [*callbacks, *verdicts], play_off).run(validate)
        reports = [play_off.report] if play_off.report else [x.problem() for x in verdicts]
        for report in filter(None, reports):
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
        return scoring.evaluate(self, env, episodes, seed=seed, opponent=opponent, **options)

    def predict(self, observation: Any, *, deterministic: bool = True, action_mask: Any = None) -> Any:
        """The action for one raw observation, or the actions for a batch, ready for `env.step`.

        An agent that learnt from a table takes a row or a DataFrame, and answers in the table's columns and labels.
        """
        inference = self._inference("predict")
        if inference.policy.state_size:
            raise ValueError("This agent has memory, which predict cannot carry between calls: use agent.actor().")
        columns = self._state.columns
        inputs, single = inference.read(rows.observation_of(columns, observation), action_mask)
        actions, _ = inference.act(inputs, deterministic)
        if columns:
            return rows.answer(columns, actions, observation, single)
        return first_action(inference.policy.env_spaces.action, actions) if single else actions

    def actor(self, *, deterministic: bool = True) -> Actor:
        """A player of one episode at a time: call it with each observation, and `reset()` it in between."""
        if columns := self._state.columns:
            return rows.RowActor(self._inference("actor"), deterministic, columns)
        return Actor(self._inference("actor"), deterministic)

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
        sizes = limit("max_pending", max_pending), checks.optional(limit)("log_capacity", log_capacity)
        programs.build_for_spaces(self, observation_space, action_space, steps)
        self._check_keras_habits([])
        return Live(self._state, self.default_num_envs(self._learner.env_spaces), steps, *sizes)

    def estimates(self, observation: Any, *, action_mask: Any = None) -> dict[str, np.ndarray]:
        """`value` in the env's reward units, and `probabilities` or `q_values` where they exist.

        An agent with memory or `append_time` answers as at the start of an episode.
        """
        inference = self._inference("estimates")
        observation = rows.observation_of(self._state.columns, observation)
        inputs, single = inference.read(observation, action_mask, needs_mask=False)
        return {name: value[0, ...] if single else value for name, value in inference.estimate(inputs).items()}

    def save(self, path: str | os.PathLike[str], overwrite: bool = True, *, replay: bool = False) -> None:
        """Writes one `.keras` file, atomically, from which `rl.load` can act and go on training.

        It holds rows of the user's data only with `replay`: the replay, and GAIL's demonstrations.
        """
        if not overwrite and os.path.exists(path):
            raise FileExistsError(f"{path} exists, and overwrite is False.")
        if live := self._state.live:
            live._catch_up()
        with self._state.updating, mock.patch.object(self._state, "saves_rows", checks.flag("replay", replay)):
            training = self._state.training if replay else None
            saving.save(self, path, training.replay_arrays() if training else {})

    def export(self, directory: str | os.PathLike[str], format: str = "saved_model", *, compatible: bool = True) -> str:
        """Writes the policy as the next numbered SavedModel version under `directory`, and returns its path.

        With `format="litert"` or `"onnx"` it writes the greedy policy as one file: `directory` is that
        file's path, or an existing folder. A version that would break the last one's clients is refused,
        unless `compatible` is False.
        """
        from tfagents_lite.serving.export import export

        with self._state.updating:
            inference, columns = self._inference("export"), self._state.columns
            return export(inference, directory, format, compatible=compatible, columns=columns)

    def summary(self, *args: Any, **kwargs: Any) -> None:
        """Prints the policy's layers, with the arguments of Keras's `summary`."""
        self._inference("summary").policy.summary(*args, **kwargs)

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
        return int(self._state.context.env_steps.numpy())

    @property
    def budget(self) -> int:
        """The env steps that `rl.schedules.OverBudget` is spread over."""
        return int(self._state.context.budget.numpy())

    @property
    def columns(self) -> Columns | None:
        """Those of the table that it learnt from, if any."""
        return self._state.columns

    def has_learnt_from(self, log: Log) -> bool:
        return fingerprint(log) in self._state.log_prints

    def unfitted_copy(self, seed: int) -> Self:
        """A new agent with the same arguments, but for the seed. It shares no layer with this one."""
        return type(self)(**copy.deepcopy(self)._state.arguments | {"seed": seed})

    @property
    def labels(self) -> dict[str, list[Any]]:
        """The labels of each category column, for an agent that learnt from a table."""
        return self._state.columns.labels if self._state.columns else {}

    @property
    def optimizer(self) -> keras.Optimizer | None:
        return self._learner.optimizer if self.built else None

    @property
    def policy(self) -> Policy | None:
        """The networks that act, from the first `fit` on."""
        return self._learner.policy if self.built else None

    def defaults(self, env_spaces: EnvSpaces) -> dict[str, Any]:
        """The defaults that depend on the spaces, on `self.budget`, or on other arguments in `self.settings`."""
        defaults: dict[str, Any] = {}
        if env_spaces.has_screen:
            defaults |= {"hidden_units": (), "memory_units": 256, "auxiliary_replay": 4096, "activation": "relu"}
        if env_spaces.has_screen and env_spaces.is_atari:
            defaults |= {"clip_rewards": True, "normalize_rewards": False}
        return defaults

    def default_num_envs(self, env_spaces: EnvSpaces) -> int:
        return 8

    def _learner_type(self, env_spaces: EnvSpaces) -> type[Learner]:
        return self.learner

    def _settings_for(self, env_spaces: EnvSpaces) -> Any:
        if self.built:
            return self.settings
        given = self._state.arguments
        usual: Any = {"learning_rate_factor": self.annealing} if self.annealing and "learning_rate" not in given else {}
        # With a bonus, scaling would blow up the small costs that come before the first real reward.
        unscaled: Any = {"normalize_rewards": False} if self.settings.intrinsic else {}
        known = set(self.settings.names()) - ({"learning_rate_factor"} if "learning_rate" in given else set())
        for_data = {name: value for name, value in self._state.log_defaults.items() if name in known}
        for_data |= {"action_mask": True} if env_spaces.offers_mask else {}
        for_data |= hindsight.defaults(env_spaces.time_limit) if getattr(self.settings, "hindsight", None) else {}
        return self.learner.settings_type(**usual | unscaled | self.defaults(env_spaces) | for_data | given)

    def _build_for(self, env_spaces: EnvSpaces) -> None:
        state = self._state
        if self.built:
            ours = self._learner.policy.env_spaces
            ours.check_matches(env_spaces)
            if getattr(self.settings, "append_time", False) and ours.time_limit != env_spaces.time_limit:
                raise ValueError(
                    f"The env's time limit is {env_spaces.time_limit}, but append_time learnt with {ours.time_limit}."
                )
            return
        self.supports.check_actions(self.name, env_spaces.action, on_log=bool(state.log_defaults))
        sizes.check(settings := self._settings_for(env_spaces), env_spaces)
        settings = state.parts.unshared(settings)
        state.move_to_present_device()
        if settings.action_mask and not spaces.mask_size(env_spaces.action):
            raise ValueError(f"action_mask=True needs Discrete or MultiDiscrete actions, not {env_spaces.action}.")
        env_spaces = dataclasses.replace(env_spaces, standardized=settings.normalize_observations)
        seed = int(state.context.key.numpy())
        with _seeded_initializers(seed):
            state.training = Training(self._learner_type(env_spaces)(settings, env_spaces, state.context))
        self._learner = state.training.learner
        if not self.trainable:
            self._learner.trainable = False
        state.parts.claim(self._learner)
        state.inference = Inference(self._learner.policy, seed, settings.run_eagerly)
        self.settings, self.built = settings, True

    def _check_keras_habits(self, callbacks: list[Any]) -> None:
        keras_habits.check(self, self._learner, callbacks)
        for problem in keras_habits.problems(self, self._learner):
            self._state.warn_once(problem)

    def _check_not_online(self, verb: str) -> None:
        if self._state.live:
            raise ValueError(f"This agent is learning online: close() that before you call {verb}.")

    def _inference(self, verb: str) -> Inference:
        if self._state.inference is None:
            raise ValueError(f"Call fit before {verb}: an agent learns its spaces from its first env.")
        return self._state.inference


@contextmanager
def _seeded_initializers(seed: int) -> Iterator[None]:
    """Keras's initialisers take their seeds from `random`. The user's own stream of numbers is left as it was."""
    state = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(state)
