"""How an agent's defaults follow from its task. The manual's tables come from `resolve`.

A profile names a kind of task. An agent's class lists what it changes in each, as `profiles = {"screen": {...}}`.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import tensorflow as tf

from tfagents_lite import checks
from tfagents_lite.core.distributions import ActionCodec
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.spaces import leaves
from tfagents_lite.learning.rewards.streams import info_keys_of
from tfagents_lite.learning.settings import ReplaySettings
from tfagents_lite.logs.transitions import Transitions, hidden_delay
from tfagents_lite.schedules import OverBudget

SHORT_RUN, LONG_RUN, MANY_ACTIONS = 20_000, 500_000, 20

Profiles = Mapping[str, Mapping[str, Any] | Callable[["Task"], dict[str, Any]]]
"""For each profile, arguments; or a function that gives them."""


@dataclasses.dataclass(frozen=True)
class Task:
    """All that a default may depend on."""

    spaces: EnvSpaces
    settings: Any
    """The user's arguments, over the plain defaults of the agent's class."""
    given: Mapping[str, Any]
    budget: int
    log: Transitions | None = None
    is_guided: bool = False
    """Whether its first `fit` has a `start_from`."""

    def uses(self, option: str) -> bool:
        return bool(self.settings.as_dict().get(option))

    @property
    def numbers(self) -> int:
        """How many of an action's parts are numbers, and not choices."""
        return ActionCodec(self.spaces.action).continuous_size

    @property
    def is_plain(self) -> bool:
        return not (self.spaces.has_screen or self.settings.has_bonus or self.uses("memory") or self.uses("auxiliary"))

    @property
    def has_box_actions(self) -> bool:
        return any(isinstance(leaf.space, gym.spaces.Box) for leaf in leaves(self.spaces.action))

    @property
    def is_long(self) -> bool:
        return self.budget >= LONG_RUN and self.is_plain and not self.spaces.game

    @property
    def has_many_choices(self) -> bool:
        action = self.spaces.action
        return isinstance(action, gym.spaces.Discrete) and action.n > MANY_ACTIONS and not self.spaces.picks


class Profile(NamedTuple):
    description: str
    holds: Callable[[Task], Any]


PROFILES = {
    "any": Profile("every task", lambda task: True),
    "screen": Profile("an image with sides of 36 or more", lambda task: task.spaces.has_screen),
    "compact cnn": Profile(
        'screens that are all from 0 to 255, 0 to 1 or -1 to 1, with no lists, `encoder` or `cnn="nature"`',
        lambda task: task.spaces.has_only_pictures and not task.uses("encoder") and task.given.get("cnn") != "nature",
    ),
    "atari": Profile("the screens of an ALE game", lambda task: task.spaces.has_screen and task.spaces.is_atari),
    "no screen": Profile("any other observation", lambda task: not task.spaces.has_screen),
    "grid": Profile(
        f"a smaller image, with no turns and at most {MANY_ACTIONS} choices",
        lambda task: (
            task.spaces.has_image
            and not (task.spaces.has_screen or task.spaces.game == "turns" or task.has_many_choices)
        ),
    ),
    "small": Profile("at most 8 numbers in an observation and an action", lambda task: task.spaces.is_small),
    "compact": Profile(
        "at most 128 numbers in an observation, and no `memory`",
        lambda task: task.spaces.observation_size <= 128 and not task.uses("memory"),
    ),
    "one number": Profile(
        "one number in an action, and no screen", lambda task: task.numbers == 1 and not task.spaces.has_screen
    ),
    "many joints": Profile("over 4 numbers in an action", lambda task: task.spaces.has_many_joints),
    "many choices": Profile(
        f"a Discrete action with over {MANY_ACTIONS}, and no `candidates`", lambda task: task.has_many_choices
    ),
    "limited choices": Profile(
        "many choices and `constraints`, in a plain task",
        lambda task: task.has_many_choices and task.uses("constraints") and task.is_plain,
    ),
    "body": Profile(
        "Box actions, not small, and no screen",
        lambda task: task.has_box_actions and not (task.spaces.is_small or task.spaces.has_screen),
    ),
    "plain choices": Profile(
        "no Box action, in a plain task: one with no screen, `memory`, bonus or `auxiliary`",
        lambda task: task.is_plain and not task.has_box_actions,
    ),
    "plain box": Profile("a plain task with Box actions", lambda task: task.is_plain and task.has_box_actions),
    "plain body": Profile(
        "a plain task with a body", lambda task: task.is_plain and task.has_box_actions and not task.spaces.is_small
    ),
    "long choices": Profile(
        f"no Box action, in a long task: a plain one with one player and a budget of {LONG_RUN:,} or more",
        lambda task: task.is_long and not task.has_box_actions,
    ),
    "long small": Profile(
        "a long, small task with Box actions",
        lambda task: task.is_long and task.has_box_actions and task.spaces.is_small,
    ),
    "long few joints": Profile(
        "a long task with a body that has few joints",
        lambda task: (
            task.is_long and task.has_box_actions and not (task.spaces.is_small or task.spaces.has_many_joints)
        ),
    ),
    "short guided": Profile(
        f"`start_from`, in a plain task with a budget of at most {SHORT_RUN:,}",
        lambda task: task.is_guided and task.is_plain and task.budget <= SHORT_RUN,
    ),
    "time limit": Profile("an env with a time limit", lambda task: task.spaces.time_limit is not None),
    "turns": Profile("a turn-based game", lambda task: task.spaces.game == "turns"),
    "plain game": Profile("a plain task with several players", lambda task: task.is_plain and task.spaces.game),
    "board game": Profile(
        "a plain game in turns, with a Discrete action",
        lambda task: (
            task.is_plain and task.spaces.game == "turns" and isinstance(task.spaces.action, gym.spaces.Discrete)
        ),
    ),
    "parallel game": Profile(
        "a plain game with no turns", lambda task: task.is_plain and task.spaces.game == "parallel"
    ),
    "lists": Profile("a `Sequence`, a `Graph`, `sets` or `candidates`", lambda task: task.spaces.lists),
    "candidates": Profile("`candidates`", lambda task: task.spaces.picks),
    "long candidates": Profile("a long task with `candidates`", lambda task: task.is_long and task.spaces.picks),
    "memory": Profile("`memory`", lambda task: task.uses("memory")),
    "bonus": Profile("an `intrinsic` stream that does not read the info", lambda task: task.settings.has_bonus),
    "auxiliary": Profile(
        "`auxiliary`, with no screen, `memory` or bonus",
        lambda task: (
            task.uses("auxiliary") and not (task.spaces.has_screen or task.uses("memory") or task.settings.has_bonus)
        ),
    ),
    "noisy": Profile("`noisy`", lambda task: task.uses("noisy")),
    "atoms": Profile("`atoms`", lambda task: task.uses("atoms")),
    "no replay": Profile(
        "no `replay_capacity`, `noisy` or screen",
        lambda task: not (task.uses("replay_capacity") or task.uses("noisy") or task.spaces.has_screen),
    ),
    "no hidden layer": Profile(
        "`hidden_units=()`, as for screens", lambda task: not task.given.get("hidden_units", not task.spaces.has_screen)
    ),
    "masks": Profile("a game that gives action masks", lambda task: task.spaces.offers_mask),
    "hindsight": Profile("`hindsight`", lambda task: task.uses("hindsight")),
    "log": Profile("a first `fit` on a log", lambda task: task.log is not None),
}


def resolve(agent: Any, task: Task) -> Any:
    """An agent's settings for its first task. Each of these steps overrides those before it."""
    values: dict[str, Any] = {}
    if agent.annealing and "learning_rate" not in task.given:
        values["learning_rate_factor"] = agent.annealing
    values |= chosen(FIRST, task)
    own = agent.defaults(task.spaces)  # Its classes' profiles, unless a subclass writes its own.
    values |= _checked(agent.name, {name: x for name, x in own.items() if name not in task.given}, task)
    if agent.annealing and "learning_rate" in task.given:
        values.pop("learning_rate_factor", None)  # A profile may have had its own way to anneal.
    last = LAST | {"log": _masks_of_log} if agent.supports.one_step else LAST  # The rest is tuned for long episodes.
    values |= {name: x for name, x in chosen(last, task).items() if name in task.settings.names()}
    return type(task.settings)(**values | dict(task.given))


def chosen(profiles: Profiles, task: Task) -> dict[str, Any]:
    """The arguments of the profiles that hold. A later one overrides an earlier one."""
    values: dict[str, Any] = {}
    for name, arguments in profiles.items():
        if PROFILES[name].holds(task):
            values |= arguments(task) if callable(arguments) else arguments
    return values


def profiles_of(kind: type) -> list[Profiles]:
    """Those of an agent's class and its bases, with the most basic first."""
    return [vars(base)["profiles"] for base in reversed(kind.__mro__) if "profiles" in vars(base)]


def check_names(profiles: Profiles, owner: str) -> None:
    for name in profiles:
        if name not in PROFILES or name in LAST:
            raise ValueError(f"{owner}.profiles cannot have {name!r}.{checks.suggestion(name, PROFILES.keys() - LAST)}")


def _checked(owner: str, arguments: dict[str, Any], task: Task) -> dict[str, Any]:
    """Some arguments have been acted on before the task is known, when the agent was made or its source opened."""
    arguments = task.settings.check(owner, arguments)
    early = ("seed", "optimizer", "action_mask", "hindsight", "candidates", "sets", "constraints")
    late = [name for name in early if name in arguments]
    if info_keys_of(tf.nest.flatten(arguments.get("intrinsic") or ())):
        late.append("intrinsic")
    for name in late:
        if arguments[name] != task.settings.as_dict()[name]:
            raise ValueError(
                f"{owner}'s profiles or defaults() cannot set {name}, which is needed before the task is known: pass "
                "it as an argument, or give it a default in the settings class."
            )
    return arguments


def _for_hindsight(task: Task) -> dict[str, Any]:
    """The discount reaches a goal an episode away. Longer targets are biased, as later steps aimed at the real goal."""
    return {"n_step": 1, "gamma": 1 - 1 / min(max(task.spaces.time_limit or 50, 20), 100)}


def _masks_of_log(task: Task) -> dict[str, Any]:
    return {"action_mask": task.log is not None and isinstance(task.log.masks, np.ndarray)}


def _for_log(task: Task) -> dict[str, Any]:
    steps, has_screen = task.log, task.spaces.has_screen
    assert steps is not None
    values = _masks_of_log(task) | {"target_update_rate": 0.02}
    if "learning_rate" not in task.given:
        values["learning_rate_factor"] = OverBudget(1.0, 0.1)
    rows = len(steps.rewards)  # A large network would learn a small log by heart.
    units, rate = (64, 3e-3) if rows < 20_000 else (128, 2e-3) if rows < 200_000 else (256, 1e-3)
    if not has_screen:
        values["hidden_units"] = (units, units)
    has_parts = sum(part.size for part in ActionCodec(task.spaces.action).parts) > 1
    if task.numbers or (has_parts and not task.spaces.picks):  # A slate's picks depend on each other already.
        values["action_modes"] = 8  # A single choice has every mode already.
    if not isinstance(task.settings, ReplaySettings):
        return values
    if task.numbers and not has_screen:
        # A policy that fits the rare states loosely drifts into states that the log never shows.
        values["learning_rate"] = rate
    if not task.numbers:
        # Over a far horizon one choice matters little beside the critic's error, which longer targets reduce.
        horizon = 1 / max(float(np.mean(steps.terminated | ~steps.has_successor)), 1 - task.settings.gamma, 0.01)
        values["n_step"] = max(round(horizon / 10), 1 + hidden_delay(steps, round(horizon / 2)))
        values["advantage_weight"] = round(3 / horizon**0.5, 2)
        values["conservative_weight"] = round(max(0.5 / horizon**0.5, 0.15), 2)
    return values


# With a bonus, scaling would blow up the small costs that come before the first real reward.
FIRST: Profiles = {"bonus": {"normalize_rewards": False}}
LAST: dict[str, Any] = {"log": _for_log, "masks": {"action_mask": True}, "hindsight": _for_hindsight}
"""What the data calls for, on every agent that has these arguments."""
