"""What the runner sees of any env: a batch that resets its finished episodes by itself."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import tensorflow as tf

from tfagents_lite.core.env_spaces import EnvSpaces
from tfagents_lite.core.trajectory import Nest


class View(NamedTuple):
    observation: Nest
    action_mask: Nest
    """bool `[B, mask_size]`, or `()`."""


class Outcome(NamedTuple):
    """One step of B envs, as tensors or as NumPy arrays."""

    reward: Any
    terminated: Any
    truncated: Any
    final: View
    """What the step led to, before any reset."""
    next: View
    """What the policy acts on next."""
    real: Any
    """False for an env that only reset or waited in this step."""
    misfits: Any = ()
    """In a graph, where nothing can raise: the envs whose observation its dtype cannot hold, by the leaf's index."""
    extras: Any = ()
    """By key, the numbers from the info that reward streams read."""

    @classmethod
    def of_reset(cls, view: View, no: Any, zero: Any) -> "Outcome":
        """`no` is False and `zero` is 0 for each env."""
        return cls(zero, no, no, view, view, no)


class EnvBatch:
    """The base of `GraphBatch` and `HostBatch`."""

    num_envs: int
    env_spaces: EnvSpaces
    in_graph: bool
    supports_xla: bool
    lags = False
    """Whether some steps only reset an env, so that envs fall out of step."""
    stepper: Any = None
    """The `Stepper` of host envs."""
    key: Any = None
    """Batches with equal keys can share a compiled program, through `take_over`."""

    @property
    def disturbed(self) -> bool:
        """Whether something else has stepped or reset the envs, so that they need a `reset`."""
        return False

    def draw(self, steps: int, seed: tf.Tensor) -> Nest:
        """The randomness of `steps` steps, one row for each."""
        return ()

    def reset(self, seed: tf.Tensor) -> tuple[Nest, Nest]:
        """Starts a new episode in every env. Returns as `step` does, with an outcome that is not `real`."""
        raise NotImplementedError

    def step(self, state: Nest, action: Nest, drawn: Nest, hold_after_end: Any = None) -> tuple[Nest, Nest]:
        """The next state and the packed outcome. With `hold_after_end`, an env that ends may wait for `reset`."""
        raise NotImplementedError

    def unpack(self, packed: Nest) -> Outcome:
        """Takes one packed outcome, or a stack of them."""
        return packed

    def method(self, name: str) -> Any:
        """The env's own, from behind any wrappers; or None."""

    def take_over(self, other: Any) -> None:
        """Steps the envs of `other` from now on."""

    def begin_epoch(self) -> bool:
        """Looks for what a callback has changed in the env. Returns whether the program must be traced again."""
        raise NotImplementedError

    def in_use(self) -> AbstractContextManager[None]:
        """Surrounds training's own resets and steps."""
        return nullcontext()

    def serve(self, run_graph: Callable[[], Nest]) -> Nest:
        """Runs a graph that steps these envs from TensorFlow's own threads."""
        return run_graph()

    def raise_failure(self) -> None:
        """Raises the exception, if any, that an env raised inside a compiled call."""

    def close(self) -> None:
        """Closes the envs that the library opened."""
