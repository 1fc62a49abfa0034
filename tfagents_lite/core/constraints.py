"""Limits on figures from the env's info, as an agent's `constraints` has them."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import keras
import numpy as np

from tfagents_lite import checks


@dataclasses.dataclass(frozen=True)
class Limit:
    """A bound on the mean, over episodes, of one figure.

    Args:
        limit: in the units of the env's info.
        per_episode: how an episode's steps make its figure: their "sum", their "mean", or the "last".
    """

    limit: float
    per_episode: str = "sum"
    sign: ClassVar[int]
    """1 if a higher figure is worse, and otherwise -1."""
    words: ClassVar[str]

    def __post_init__(self) -> None:
        object.__setattr__(self, "limit", checks.number()("A limit", self.limit))
        checks.one_of("sum", "mean", "last")("per_episode", self.per_episode)

    def excess(self, figure: Any) -> Any:
        """How far a figure is on the wrong side. It is 0 or less for one that keeps the limit."""
        return self.sign * (figure - self.limit)

    @property
    def unit(self) -> float:
        """What an excess is divided by, so that limits in different units compare."""
        return abs(self.limit) or 1.0

    def share_over(self, figure: float) -> float:
        """The excess as a share of the limit, or 0 if it is kept."""
        share = self.excess(figure) / self.unit
        return 0.0 if share < 1e-9 else share  # The mean of figures that are exactly at the limit can round past it.

    def beside(self, figure: float) -> str:
        """As in "3.2 (at most 4)"."""
        return f"{figure:.4g} ({'not ' if self.share_over(figure) > 0 else ''}{self})"

    def __str__(self) -> str:
        return f"{self.words} {self.limit:g}"

    def get_config(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config)


@keras.saving.register_keras_serializable("tfagents_lite")
class AtMost(Limit):
    """For `constraints`: an episode's "sum", "mean" or "last" value of an info key is at most `limit`, on average."""

    sign, words = 1, "at most"


@keras.saving.register_keras_serializable("tfagents_lite")
class AtLeast(Limit):
    """For `constraints`: an episode's "sum", "mean" or "last" value of an info key is at least `limit`, on average."""

    sign, words = -1, "at least"


def margin(error: Any, room: Any) -> Any:
    """How far inside a limit a measured mean must be: a little, and so far that the truth is hardly ever well outside.

    Args:
        error: its standard error.
        room: from the limit to the best episode. With none, as for a limit of 0, no policy can be inside.
    """
    return np.where(room > 0, np.maximum(error / 2, 2 * error - room / 10), 0.0)


def check_constraints(name: str, value: Any) -> dict[str, Limit] | None:
    """In the order of their keys, which is that of their critics in a saved file."""
    if value is None:
        return None
    checks.instance(Mapping, 'a dict from a key of the env\'s info to its limit, as in {"lost": 4}')(name, value)
    limits = {}
    for key in sorted(checks.instance(str, "a key of the env's info")(f"each key of {name}", key) for key in value):
        limit = value[key]
        limits[key] = limit if isinstance(limit, Limit) else AtMost(checks.number()(f"{name}[{key!r}]", limit))
    return limits or None
