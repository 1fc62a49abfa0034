"""What `fit` and `online` see of any source of data."""

import dataclasses
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import tensorflow as tf

from tfagents_lite.core.columns import Columns
from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.trajectory import Nest, Rollout
from tfagents_lite.envs.batch import EnvBatch
from tfagents_lite.learning.trainer import Trainer
from tfagents_lite.logs.transitions import Transitions
from tfagents_lite.runners.episodes import EpisodeWindow


@dataclasses.dataclass(frozen=True)
class Needs:
    """What an agent asks of its source."""

    env_spaces: EnvSpaces | None
    """Those that it was built for, if it has been."""
    columns: Columns | None
    """Those of the table that it was built for, if any."""
    masks: bool | None
    """Whether to read action masks. None takes those of a game that has some."""
    candidates: Any
    """Its argument of that name."""
    info_keys: tuple[str, ...]
    """What its reward streams read from the env's info."""
    num_envs: Callable[[EnvSpaces], int]
    """How many envs to open, when the user does not say."""
    takes: Callable[[Any], bool]
    """Whether it can act in a space."""
    seed: list[int]
    run_eagerly: bool
    copy_trainer: Callable[[], Callable[[], Trainer]]
    """Gives a function that makes a copy of its trainer in another process."""


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of `fit` that shape its source."""

    env: Any
    steps: int | None = None
    num_envs: int | None = None
    workers: int = 0
    processes: int = 1
    info_metrics: dict[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Spec:
    """What a source offers, which is all that building an agent takes."""

    env_spaces: EnvSpaces
    """They also say whether there are masks, goals or several players."""
    steps: int = 0
    """How many env steps are planned, or on a log how many updates."""
    num_envs: int = 1
    columns: Columns | None = None
    log: Transitions | None = None
    method: Callable[[str], Any] | None = None
    """Finds a method of the env by name, as hindsight needs."""


class Source:
    """An agent keeps its last source, so that a second `fit` of the same kind neither traces nor compiles again.

    Each `fit` calls `open`, builds the agent for the `spec`, and calls `connect`. A `Loop` then calls the rest.
    """

    spec: Spec
    description: str
    """For the first line that `fit` prints."""
    trainer: Trainer
    rollout_size: int
    """The env steps of one round."""
    envs: EnvBatch | None = None
    """Those that its rounds step in this process."""
    restart_reason: str | None = None
    """Why this `fit` starts new episodes, if it does."""
    suits_xla = True
    """Whether `play` can be part of an XLA program."""
    fixed_shape = True
    """Whether `collect` can."""
    version = 0
    """It goes up whenever a round would be traced differently."""

    # Before and after training

    def open(self, request: Request, needs: Needs, cleanup: ExitStack) -> None:
        """Sets `spec`. `cleanup` closes what is not to outlast this `fit`."""
        raise NotImplementedError

    def connect(self, trainer: Trainer, episodes: EpisodeWindow) -> None:
        """Sets `trainer`, `rollout_size` and `description`, once the agent has been built."""
        raise NotImplementedError

    def close(self) -> None:
        """Called before the agent turns to another source."""

    # Between compiled calls

    def start(self, last_step: int) -> None:
        """Called at each `fit`, once the callbacks have restored what they will."""
        self.trainer.resume()

    def begin_epoch(self) -> None:
        pass

    def end_epoch(self) -> None:
        pass

    def wait(self) -> "Arrival | tuple[()]":
        """The next rollout, if it is collected outside the compiled program."""
        return ()

    def specs_of(self, arrival: Nest) -> Nest:
        return tf.nest.map_structure(lambda array: tf.TensorSpec(array.shape, array.dtype), arrival)

    def call(self, program: Callable[..., tf.Tensor], *arguments: tf.Tensor) -> tf.Tensor:
        return program(*arguments)

    def hint(self) -> str | None:
        """Advice on speed, to be printed."""
        return None

    # Traced, in each round

    def play(self, arrival: Nest) -> Nest:
        """Steps the envs, and does as little else as it can. Returns what `collect` takes."""
        return arrival

    def collect(self, played: Nest) -> Rollout | None:
        """Counts the round's steps, and returns its rollout if it has one."""
        self.trainer.context.env_steps.assign_add(played.env_steps)
        return played.rollout

    def is_sound(self) -> tf.Tensor | bool:
        """False once a rollout has had a bad value, which cannot be raised inside XLA."""
        return True


class Arrival(NamedTuple):
    """A rollout from outside, as NumPy arrays."""

    rollout: Rollout
    env_steps: Any
