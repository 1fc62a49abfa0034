"""How arguments are declared and checked; those that every agent takes; and those of agents with a replay."""

import dataclasses
from typing import Any, dataclass_transform

import keras

from tfagents_lite import checks
from tfagents_lite.core.constraints import Limit, check_constraints
from tfagents_lite.core.context import Context
from tfagents_lite.core.lists import check_candidates, check_sets
from tfagents_lite.learning.rewards.streams import RewardStream
from tfagents_lite.learning.tasks.base import AuxiliaryTask
from tfagents_lite.models.memory import CELLS
from tfagents_lite.schedules import OverBudget, Schedule, scheduled

_CHECK_BY_TYPE = {bool: checks.flag, int: checks.integer(0), float: checks.number()}


def setting(default: Any, check: checks.Check) -> Any:
    """Declares an argument. `check(name, value)` returns the value to use, or raises."""
    return dataclasses.field(default=default, metadata={"check": check})


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Declared:
    """A subclass is a frozen dataclass. A field that is given a new default keeps the check that it inherits."""

    def __init_subclass__(cls) -> None:
        inherited = getattr(cls, "__dataclass_fields__", {})
        if bare := [name for name in inherited if name in vars(cls) and name not in cls.__annotations__]:
            raise TypeError(f"{cls.__name__}.{bare[0]} needs a type annotation, or its new default would be ignored.")
        dataclasses.dataclass(cls, frozen=True, kw_only=True)  # type: ignore[call-overload]

    def __post_init__(self) -> None:
        """Refuses arguments that do not go together."""

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]  # type: ignore[arg-type]

    @classmethod
    def check(cls, owner: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments as plain Python values, or an error that names the first bad one."""
        known = cls.names()
        for name in arguments:
            if name not in known:
                hint = checks.suggestion(name, known) or f" It takes {', '.join(known)}."
                hint = " Pass it to fit or online." if name == "start_from" else hint
                raise TypeError(f"{owner} has no argument {name!r}.{hint}")
        return {name: cls._check_of(name)(name, value) for name, value in arguments.items()}

    def as_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.names()}

    @classmethod
    def _check_of(cls, name: str) -> checks.Check:
        for base in cls.__mro__:
            field = vars(base).get("__dataclass_fields__", {}).get(name)
            if field and "check" in field.metadata:
                return field.metadata["check"]
        return _CHECK_BY_TYPE.get(type(getattr(cls, name, None)), lambda _, value: value)


class LiveSettings:
    """Settings as a learner reads them: a float or a schedule is its present value, which comes from a variable."""

    def __init__(self, given: Any, context: Context) -> None:
        self.given, self._context = given, context

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.given, name)
        return self._context.now(value, name) if isinstance(value, float | Schedule) else value


def _activation(name: str, value: Any) -> str:
    known = [item for item in dir(keras.activations) if not item.startswith(("_", "get", "serial", "deserial"))]
    if value not in known:
        raise ValueError(
            f"{name} must be the name of a Keras activation, not {value!r}.{checks.suggestion(str(value), known)}"
        )
    return value


def _memory(name: str, value: Any) -> Any:
    if isinstance(value, keras.layers.RNN):
        raise TypeError(
            f"{name} takes a cell, such as {type(value.cell).__name__}, not a whole {type(value).__name__}."
        )
    if isinstance(value, keras.Layer) and hasattr(value, "state_size"):
        return value
    if value is None or (isinstance(value, str) and value in CELLS):
        return value
    raise ValueError(f"{name} must be one of None, 'lstm', 'gru' or a Keras RNN cell, not {value!r}.")


def _item_units(name: str, value: Any) -> Any:
    if not (units := checks.sequence(checks.integer())(name, value)):
        raise ValueError(f"{name} must have at least one width.")
    return units


def _raw_inputs(name: str, value: Any) -> Any:
    if isinstance(value, str):
        return (value,)
    return tuple(value) if isinstance(value, list | tuple) else checks.flag(f"{name}, unless it lists keys,", value)


def _streams(name: str, value: Any) -> Any:
    a_stream = checks.instance(RewardStream, "a stream such as rl.RND()")
    if isinstance(value, list | tuple):
        return checks.sequence(a_stream)(name, value) or None
    return a_stream(name, value)


class Settings(Declared):
    """The arguments of every agent. An algorithm with just these learns from its latest rollout."""

    seed: int | None = setting(None, checks.optional(checks.integer(0, 2**32 - 1)))
    gamma: float = setting(0.99, checks.number(0, 1))
    learning_rate: float | Schedule | None = setting(1e-3, checks.optional(scheduled(checks.number(0))))
    learning_rate_factor: float | Schedule = setting(1.0, scheduled(checks.number(0)))
    optimizer: Any = setting(None, checks.optional(checks.instance(keras.Optimizer, "a Keras optimizer")))
    max_grad_norm: float | None = setting(0.5, checks.optional(checks.positive))
    rollout_steps: int | None = setting(None, checks.optional(checks.integer()))
    rollout_size: int = setting(1024, checks.integer())
    hidden_units: tuple[int, ...] = setting((64, 64), checks.sequence(checks.integer()))
    activation: str = setting("tanh", _activation)
    encoder: Any = setting(None, checks.optional(checks.instance(keras.Layer, "a Keras layer or model")))
    cnn: str = setting("nature", checks.one_of("nature", "compact"))
    raw_inputs: bool | tuple[Any, ...] = setting(False, _raw_inputs)
    normalize_observations: bool = setting(True, checks.flag)
    normalize_rewards: bool = setting(True, checks.flag)
    clip_rewards: bool = setting(False, checks.flag)
    correlated_noise: bool = setting(False, checks.flag)
    action_mask: bool = setting(False, checks.flag)
    candidates: Any = setting(None, check_candidates)
    sets: tuple[Any, ...] = setting((), check_sets)
    item_units: tuple[int, ...] = setting((64, 64), _item_units)
    memory: Any = setting(None, _memory)
    memory_units: int = setting(64, checks.integer())
    previous_action_reward: bool = setting(False, checks.flag)
    intrinsic: Any = setting(None, checks.optional(_streams))
    auxiliary: tuple[Any, ...] = setting(
        (), checks.sequence(checks.instance(AuxiliaryTask, "a task such as rl.RewardPrediction()"))
    )
    auxiliary_replay: int = setting(8192, checks.integer())
    run_eagerly: bool = setting(False, checks.flag)

    def __post_init__(self) -> None:
        if self.previous_action_reward and not self.memory:
            raise ValueError('previous_action_reward=True feeds the memory, so it needs memory="lstm" or another.')
        if self.previous_action_reward and self.candidates is not None:
            raise ValueError(
                "previous_action_reward would show a place in a list that is gone, so it cannot go with candidates: "
                "put the item that was chosen into the observation."
            )
        if self.raw_inputs and self.encoder is None:
            raise ValueError("raw_inputs go to an encoder of your own, such as an Embedding: pass encoder=... too.")

    @property
    def further_streams(self) -> tuple[RewardStream, ...]:
        """`intrinsic`, which may be one stream or several."""
        if self.intrinsic is None:
            return ()
        return self.intrinsic if isinstance(self.intrinsic, tuple) else (self.intrinsic,)

    @property
    def has_bonus(self) -> bool:
        """Whether a stream has units of its own. One that reads the env's info is in those of the env's reward."""
        return any(not stream.info_keys for stream in self.further_streams)

    # Only some agents have these arguments. For the others they are off.

    @property
    def hindsight(self) -> str | None:
        return None

    @property
    def constraints(self) -> dict[str, Limit] | None:
        return None

    @property
    def append_time(self) -> bool:
        return False

    @property
    def episodic_life(self) -> bool:
        return False


class StoreSettings(Settings):
    """What is kept in a replay, and how it is drawn."""

    replay_capacity: int = setting(100_000, checks.integer())
    warmup_steps: int = setting(1000, checks.integer(0))
    batch_size: int = setting(64, checks.integer())
    prioritized: bool = setting(False, checks.flag)
    priority_exponent: float = setting(0.6, checks.number(0, 1))
    priority_correction: float | Schedule = setting(OverBudget(0.4, 1.0), scheduled(checks.number(0, 1)))
    sequence_steps: int | None = setting(None, checks.optional(checks.integer(1, 1024)))
    burn_in: int = setting(4, checks.integer(0, 1024))


class ReplaySettings(StoreSettings):
    """An algorithm with these learns from replayed n-step transitions."""

    train_every: int = setting(4, checks.integer())
    gradient_steps: int = setting(1, checks.integer())
    n_step: int = setting(1, checks.integer(1, 256))
    hindsight: str | None = setting(None, checks.one_of(None, "future", "final"))
    constraints: dict[str, Limit] | None = setting(None, check_constraints)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hindsight and self.previous_action_reward:
            raise ValueError("hindsight changes the rewards that previous_action_reward has shown: use one of them.")
        if self.hindsight and self.constraints:
            raise ValueError("hindsight cannot say what constraints would have cost with other goals: use one of them.")
