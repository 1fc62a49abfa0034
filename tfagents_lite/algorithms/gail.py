"""Generative adversarial imitation learning (Ho and Ermon 2016), in an env or from a log alone."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras

from tfagents_lite import checks, limits
from tfagents_lite.agents.supports import Supports
from tfagents_lite.algorithms.gail_learners import ImitationLearner, SimulatorLearner
from tfagents_lite.algorithms.ppo import PPO, for_bodies
from tfagents_lite.learning.simulator import LoggedStarts, Simulator, generate
from tfagents_lite.logs import logged_episodes
from tfagents_lite.logs.log import Log
from tfagents_lite.logs.logged_episodes import LoggedEpisodes
from tfagents_lite.models.transition import JointPolicy
from tfagents_lite.schedules import Linear
from tfagents_lite.spaces import EnvSpaces

LONGEST_DEFAULT_HORIZON = 32


@dataclasses.dataclass
class _Use:
    from_log: bool = False
    env: LoggedStarts | None = None
    """Kept, so that a second `fit` finds its compiled program."""


@keras.saving.register_keras_serializable("tfagents_lite")
class GAIL(PPO):
    """PPO, rewarded for steps that a discriminator takes for its `demonstrations`.

    `fit(env)` imitates them in an env, whose reward only reaches the logs. `fit()` needs no env: it learns a
    transition model too, which `simulator` and `generate` run. `warm_start` and `horizon` belong to that use.
    """

    learner = ImitationLearner
    annealing = None
    _seeks_env_reward = False
    supports = Supports(
        refuses={"previous_action_reward": "it would show the env's reward to the policy: use memory alone, or PPO"}
    )

    def __init__(self, *misplaced: Any, **arguments: Any) -> None:
        super().__init__(*misplaced, **arguments)
        self._use = _Use()

    @property
    def demonstrations(self) -> Log:
        return self.settings.demonstrations  # type: ignore[attr-defined]

    def fit(self, env: Any = None, steps: int | None = None, **options: Any) -> keras.callbacks.History:
        """As `Agent.fit`. With no env, `steps` counts the transitions that the models generate."""
        self.demonstrations.require_rows()
        if self.built and self._use.from_log != (env is None):
            first = "from its log alone, by fit()" if self._use.from_log else "in an env, by fit(env)"
            raise ValueError(f"This GAIL has learnt {first}, and can only go on so. Make another for the other use.")
        self._use.from_log = env is None
        if env is not None:
            return super().fit(env, steps, **options)
        if options.get("workers"):
            raise ValueError("workers collect from an env, and fit() has none: leave workers out.")
        if self._use.env is None:
            self._use.env = self._logged_starts()
        return super().fit(self._use.env, steps, **options)

    def simulator(
        self, reward: Callable[[Any, Any, Any], Any] | None = None, horizon: int | None = None, *, cautious: bool = True
    ) -> Simulator:
        """A copy of the learnt transition model, as an in-graph env on which other agents can `fit`.

        Args:
            reward: a function `(state, action, next_state)` of batches, in TensorFlow ops, that gives `[B]`. By
                default the log's own rewards are learnt.
            horizon: the steps in an episode. By default, those of the longest logged one.
            cautious: whether a step that the log does not support is made unprofitable.
        """
        learner, _, horizon = self._simulation("simulator", horizon)
        cautious, seed = checks.flag("cautious", cautious), int(self._state.context.key.numpy())
        return Simulator(learner.transitions.copy(), self.demonstrations, reward, horizon, cautious, seed)

    def generate(self, episodes: int = 10, *, horizon: int | None = None, seed: int | None = None) -> Log:
        """Episodes of the learnt policy in the learnt model. `to_frame()` gives them in a CSV log's own terms."""
        episodes, seed = limits.episodes("episodes", episodes), checks.optional(checks.integer(0))("seed", seed)
        learner, log, horizon = self._simulation("generate", horizon)
        joint = JointPolicy(learner.policy, learner.transitions)
        batches = generate(joint, log.first_observations, episodes, horizon, seed)
        return Log.trusted(batches, learner.env_spaces, self.demonstrations.columns)

    @classmethod
    def _arguments_at_load(cls, saved: dict[str, Any]) -> dict[str, Any]:
        arguments, columns = super()._arguments_at_load(saved), saved["demonstrations"].columns
        log = arguments["demonstrations"]
        if columns and isinstance(log, Log) and log.columns not in (None, columns):
            arguments["demonstrations"] = log.in_columns(columns)  # Its labels keep the numbers that were learnt.
        return arguments

    def get_build_config(self) -> dict[str, Any] | None:
        config = super().get_build_config()
        return config and config | {"from_log": self._use.from_log}

    def build_from_config(self, config: dict[str, Any]) -> None:
        self._use.from_log = config["from_log"]
        super().build_from_config(config)

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        if self._state.saves_rows or self._state.saves_replay:
            self.demonstrations.store(store)

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(store)
        self.demonstrations.restore(store)

    def _learner_type(self, env_spaces: EnvSpaces) -> Any:
        return SimulatorLearner if self._use.from_log else self.learner

    def defaults(self, env_spaces: EnvSpaces) -> dict[str, Any]:
        # Its reward is not the env's, so most of PPO's tuning for each kind of env does not apply.
        plain = {"gamma": 0.99, "rollout_size": 1024, "batch_size": 256, "initial_std": 1.0, "clip_rewards": False}
        defaults = super().defaults(env_spaces) | plain
        if not self._use.from_log:
            if env_spaces.has_screen:
                return defaults
            body = for_bodies(env_spaces)
            steady = body | {"learning_rate_factor": PPO.annealing} if body else {"learning_rate": 1e-3}
            # The reward moves as the discriminator learns, and endings are paid in one late sum.
            return defaults | steady | {"gae_lambda": 0.95}
        warm_start = self.settings.warm_start  # type: ignore[attr-defined]
        return defaults | {
            "horizon": env_spaces.time_limit,
            "append_time": True,
            "rollout_size": 2048,
            "gamma": 0.9,
            "gae_lambda": 0.5,
            # Adversaries circle their equilibrium, more widely the larger their steps are.
            "learning_rate": Linear(1e-4 if warm_start else 1.5e-3, 2e-5, 250_000),
            "update_epochs": 1,
            "discriminator_epochs": 4,
        }

    def default_num_envs(self, env_spaces: EnvSpaces) -> int:
        return 128 if self._use.from_log else super().default_num_envs(env_spaces)

    def _build_for(self, env_spaces: EnvSpaces) -> None:
        # Refused before anything is built, so that the agent can still be fitted on the right env.
        if not self.built and self.demonstrations.has_rows:
            logged_episodes.pairs(self.demonstrations, env_spaces)
        super()._build_for(env_spaces)

    def _logged_starts(self) -> LoggedStarts:
        settings: Any = self.settings
        for name in ("memory", "action_mask", "intrinsic", "auxiliary"):
            if getattr(settings, name):
                raise ValueError(f"GAIL cannot use {name} when it learns from a log alone: that needs fit(env).")
        env_spaces = EnvSpaces(self.demonstrations.observation_space, self.demonstrations.action_space)
        if env_spaces.has_screen:
            raise ValueError("The transition model cannot predict screens: imitate in an env, with fit(env).")
        log = LoggedEpisodes.of(self.demonstrations, env_spaces)
        horizon = settings.horizon or min(int(log.elapsed.max()) + 1, LONGEST_DEFAULT_HORIZON)
        return LoggedStarts(log, env_spaces, horizon)

    def _simulation(self, verb: str, horizon: int | None) -> tuple[SimulatorLearner, LoggedEpisodes, int]:
        horizon = checks.optional(checks.integer())("horizon", horizon)
        if not self.built or not isinstance(self._learner, SimulatorLearner):
            raise ValueError(f"{verb} needs a transition model, which GAIL learns in fit() with no env.")
        self.demonstrations.require_rows()
        log = LoggedEpisodes.of(self.demonstrations, self._learner.env_spaces)
        return self._learner, log, horizon or log.longest
