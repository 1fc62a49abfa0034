"""Generative adversarial imitation learning (Ho and Ermon 2016), in an env or from a log alone."""

from collections.abc import Callable
from typing import Any, ClassVar

import keras

from tfagents_lite import checks
from tfagents_lite.agents.defaults import Profiles
from tfagents_lite.agents.supports import Supports
from tfagents_lite.algorithms.gail_learners import ImitationLearner, SimulatorLearner
from tfagents_lite.algorithms.ppo import LOCOMOTION, NATURE_CNN, PPO
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.log_models.simulator import LoggedStarts, Simulator, generate
from tfagents_lite.log_models.transition import JointPolicy
from tfagents_lite.logs import transitions
from tfagents_lite.logs.log import Log
from tfagents_lite.logs.transitions import LoggedEpisodes
from tfagents_lite.schedules import Linear
from tfagents_lite.system import limits

LONGEST_DEFAULT_HORIZON = 32
_UNTUNED = {"gamma": 0.99, "rollout_size": 1024, "batch_size": 256, "initial_std": 1.0, "clip_rewards": False}
"""Its reward is not the env's, so most of PPO's tuning for each kind of env does not apply."""


@keras.saving.register_keras_serializable("tfagents_lite")
class GAIL(PPO):
    """PPO, rewarded for steps that a discriminator takes for its `demonstrations`.

    `fit(env)` imitates them in an env, whose reward only reaches the logs. `fit()` needs no env: it learns a
    transition model too, which `simulator` and `generate` run. `warm_start` and `horizon` belong to that use.
    """

    learner = ImitationLearner
    annealing = None
    seeks_env_reward = False
    supports = Supports(
        refuses={
            "previous_action_reward": "it would show the env's reward to the policy: use memory alone, or PPO",
            "constraints": "the env's return cannot tell which of its policies is best: use PPO",
        },
        candidates=True,
    )
    # The reward moves as the discriminator learns, and endings are paid in one late sum.
    profiles: ClassVar[Profiles] = {
        "compact cnn": NATURE_CNN,  # The other has been tried only on an env's own rewards.
        "any": _UNTUNED,
        "no screen": {"learning_rate": 1e-3, "gae_lambda": 0.95},
        "body": {**LOCOMOTION, "gae_lambda": 0.95, "learning_rate_factor": PPO.annealing},
    }

    def __init__(self, *misplaced: Any, **arguments: Any) -> None:
        super().__init__(*misplaced, **arguments)
        self._from_log = False
        self._starts: LoggedStarts | None = None
        """Kept, so that a second `fit` finds its compiled program."""

    @property
    def demonstrations(self) -> Log:
        return self.settings.demonstrations

    def fit(self, env: Any = None, steps: int | None = None, **options: Any) -> keras.callbacks.History:
        """As `Agent.fit`. With no env, `steps` counts the transitions that the models generate."""
        self.demonstrations.require_rows()
        if self.built and self._from_log != (env is None):
            first = "from its log alone, by fit()" if self._from_log else "in an env, by fit(env)"
            raise ValueError(f"This GAIL has learnt {first}, and can only go on so. Make another for the other use.")
        self._from_log = env is None
        if env is not None:
            return super().fit(env, steps, **options)
        if options.get("workers"):
            raise ValueError("workers collect from an env, and fit() has none: leave workers out.")
        if self._starts is None:
            self._starts = self._logged_starts()
        return super().fit(self._starts, steps, **options)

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
        cautious, seed = checks.flag("cautious", cautious), int(learner.context.key.numpy())
        return Simulator(learner.transitions.copy(), self.demonstrations, reward, horizon, cautious, seed)

    def generate(self, episodes: int = 10, *, horizon: int | None = None, seed: int | None = None) -> Log:
        """Episodes of the learnt policy in the learnt model. `to_frame()` gives them in a CSV log's own terms."""
        episodes, seed = limits.episodes("episodes", episodes), checks.optional(checks.integer(0))("seed", seed)
        learner, log, horizon = self._simulation("generate", horizon)
        joint = JointPolicy(learner.policy, learner.transitions)
        batches = generate(joint, log.first_observations, episodes, horizon, seed)
        return Log.trusted(batches, learner.env_spaces, self.demonstrations.columns)

    @classmethod
    def arguments_at_load(cls, saved: dict[str, Any]) -> dict[str, Any]:
        arguments, columns = super().arguments_at_load(saved), saved["demonstrations"].columns
        log = arguments["demonstrations"]
        if columns and isinstance(log, Log) and log.columns not in (None, columns):
            arguments["demonstrations"] = log.in_columns(columns)  # Its labels keep the numbers that were learnt.
        return arguments

    def get_build_config(self) -> dict[str, Any] | None:
        config = super().get_build_config()
        return config and config | {"from_log": self._from_log}

    def build_from_config(self, config: dict[str, Any]) -> None:
        self._from_log = config["from_log"]
        super().build_from_config(config)

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        if self.saves_rows:
            self.demonstrations.store(store)

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(store)
        self.demonstrations.restore(store)

    def learner_for(self, env_spaces: EnvSpaces) -> Any:
        # Refused before anything is built, so that the agent can still be fitted on the right env.
        if self.demonstrations.has_rows:
            transitions.pairs(self.demonstrations, env_spaces)
        return SimulatorLearner if self._from_log else self.learner

    def defaults(self, env_spaces: EnvSpaces) -> dict[str, Any]:
        if not self._from_log:
            return super().defaults(env_spaces)
        return super().defaults(env_spaces) | {
            **_UNTUNED,
            "horizon": env_spaces.time_limit,
            "append_time": True,
            "rollout_size": 2048,
            "gamma": 0.9,
            "gae_lambda": 0.5,
            # The policy and the discriminator oscillate around their equilibrium, more widely with larger steps.
            "learning_rate": Linear(1e-4 if self.settings.warm_start else 1.5e-3, 2e-5, 250_000),
            "learning_rate_factor": 1.0,
            "update_epochs": 1,
            "discriminator_epochs": 4,
        }

    def default_num_envs(self, env_spaces: EnvSpaces) -> int:
        return 128 if self._from_log else super().default_num_envs(env_spaces)

    def _logged_starts(self) -> LoggedStarts:
        settings = self.settings
        for name in ("memory", "action_mask", "intrinsic", "auxiliary", "candidates", "sets"):
            value = settings.as_dict()[name]
            if value or (name == "candidates" and value is not None):  # A Tuple's first list is named by 0.
                raise ValueError(f"GAIL cannot use {name} when it learns from a log alone: that needs fit(env).")
        env_spaces = EnvSpaces(self.demonstrations.observation_space, self.demonstrations.action_space)
        if env_spaces.has_screen or env_spaces.lists:
            what = "a Sequence or a Graph" if env_spaces.lists else "screens"
            raise ValueError(f"The transition model cannot predict {what}: imitate in an env, with fit(env).")
        log = LoggedEpisodes.of(self.demonstrations, env_spaces)
        horizon = settings.horizon or min(int(log.elapsed.max()) + 1, LONGEST_DEFAULT_HORIZON)
        return LoggedStarts(log, env_spaces, horizon)

    def _simulation(self, verb: str, horizon: int | None) -> tuple[SimulatorLearner, LoggedEpisodes, int]:
        horizon = checks.optional(checks.integer())("horizon", horizon)
        if not isinstance(self.built_learner, SimulatorLearner):
            raise ValueError(f"{verb} needs a transition model, which GAIL learns in fit() with no env.")
        self.demonstrations.require_rows()
        log = LoggedEpisodes.of(self.demonstrations, self.built_learner.env_spaces)
        return self.built_learner, log, horizon or log.longest
