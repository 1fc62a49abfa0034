"""An agent's arguments: frozen dataclasses whose fields carry their own checks."""

import dataclasses
from typing import Any

import keras

from tfagents_lite import checks
from tfagents_lite.schedules import Schedule, scheduled


def setting(default: Any, check: checks.Check) -> Any:
    return dataclasses.field(default=default, metadata={"check": check})


def redefault(settings: Any, name: str, default: Any) -> Any:
    """An inherited setting with another default, and the same check."""
    return setting(default, settings.__dataclass_fields__[name].metadata["check"])


def _activation(name: str, value: Any) -> str:
    known = [item for item in dir(keras.activations) if not item.startswith(("_", "get", "serial", "deserial"))]
    if value not in known:
        raise ValueError(
            f"{name} must be the name of a Keras activation, not {value!r}.{checks.suggestion(str(value), known)}"
        )
    return value


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments that every agent takes."""

    seed: int | None = setting(None, checks.optional(checks.integer(0, 2**32 - 1)))
    gamma: float = setting(0.99, checks.number(0, 1))
    learning_rate: float | Schedule | None = setting(1e-3, checks.optional(scheduled(checks.number(0))))
    optimizer: Any = setting(None, checks.optional(checks.instance(keras.Optimizer, "a Keras optimizer")))
    max_grad_norm: float | None = setting(0.5, checks.optional(checks.positive))
    hidden_units: tuple[int, ...] = setting((64, 64), checks.sequence(checks.integer()))
    activation: str = setting("tanh", _activation)
    encoder: Any = setting(None, checks.optional(checks.instance(keras.Layer, "a Keras layer or model")))
    normalize_observations: bool = setting(True, checks.flag)
    clip_rewards: bool = setting(False, checks.flag)
    action_mask: bool = setting(False, checks.flag)
    run_eagerly: bool = setting(False, checks.flag)

    @classmethod
    def check(cls, owner: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments as plain Python values, or an error that names the first bad one."""
        known = {field.name: field.metadata["check"] for field in dataclasses.fields(cls)}
        for name in arguments:
            if name not in known:
                hint = checks.suggestion(name, known) or f" It takes {', '.join(known)}."
                raise TypeError(f"{owner} has no argument {name!r}.{hint}")
        return {name: known[name](name, value) for name, value in arguments.items()}

    def as_dict(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
