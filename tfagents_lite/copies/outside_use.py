"""Notices that something other than training has stepped or reset the envs that are being trained on.

The library's own use of them, as in `evaluate`, is known by their identity. A loop by hand shows in their state.
"""

import functools
import time
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from numbers import Number
from typing import Any

import numpy as np

from tfagents_lite.copies.variables import Fingerprint, Variables
from tfagents_lite.reading.vector_members import MEMBER_PREFIX, layers_of, run_on

FIRST_STEPS = 16
"""What changes in a reset or within so many steps is the state of an episode. All else is taken for a setting."""
_MOST_ENVS, _MOST_BYTES = 8, 32_000
"""The states of so many envs are compared, and a larger attribute only if the steps change no smaller one."""
_OUTSIDE = "<variables outside the env>"
_IMMUTABLE = (Number, np.generic, str, bytes, tuple, type(None))
_LAST_USER: "weakref.WeakValueDictionary[int, Watch]" = weakref.WeakValueDictionary()
"""By the id of a simulator, or of an object that it holds: the watch of the stepper that last reset it."""

Prints = dict[tuple[int, str], tuple[Any, int]]
"""A checksum and a size, by the index of the env and the name of the attribute."""


class Watch:
    """Of one stepper's envs.

    Attributes:
        noticed: whether they are known to have been used since training's last reset.
        is_on: whether to look for that. Only `fit` in this process has callbacks that could use them.
        run: as `run_on`, for the envs that hold the state.
    """

    def __init__(self, envs: Sequence[Any]) -> None:
        self.noticed = self.is_on = False
        self.run: Callable[..., list[Any]] = functools.partial(run_on, envs)
        self._envs, self._simulators = envs, [env.unwrapped for env in envs]
        self._steps, self._looks_outside = 0, False
        self._held: dict[str, Any] = {}
        self._state: set[str] = set()
        self._stepped: set[str] = set()
        self._ignored: set[str] = set()
        """Names: of the episode's state, of its part that the first step changed, and of what proves nothing."""
        self._seen: Prints = {}
        self._left: Prints | None = None

    def claim(self) -> None:
        """Call it at each reset, so that other watches of the same simulators notice."""
        self._held = {name: x for name, x in attributes_of(self._envs[-1]).items() if not isinstance(x, _IMMUTABLE)}
        if len(self._envs) > 1:  # What copies share, such as a log, is no episode's state.
            other = attributes_of(self._envs[-2])
            self._ignored |= {name for name, x in self._held.items() if x is other.get(name)}
        _LAST_USER.update({id(x): self for x in (*self._simulators, *self._held.values())})

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Surrounds training's own resets and steps."""
        if is_learning := self.is_on and self._steps < FIRST_STEPS:
            self._seen = self._look(1, None)
        yield
        if is_learning:
            self._learn()
        if self.is_on:
            self._left = self._look(_MOST_ENVS, self._state - self._ignored)
            large = {name for (_, name), (_, size) in self._left.items() if size > _MOST_BYTES}
            if self._stepped - self._ignored - large:
                self._ignored |= large

    def after_step(self) -> None:
        """Call it after each of the `FIRST_STEPS`. A whole rollout might leave a clock where it found it."""
        self._steps += 1
        if self.is_on and self._steps <= 2 and not self._stepped:
            self._stepped = self._learn()
            if not self._stepped and not self._looks_outside:  # Its simulator may be a global or a class attribute.
                self._looks_outside = True
                self._seen = self._look(1, None)

    def has_been_used(self) -> bool:
        if not self.noticed and self._left is not None:
            self.noticed = any(_LAST_USER.get(id(x)) is not self for x in self._simulators) or self._has_moved()
        return self.noticed

    def _has_moved(self) -> bool:
        # Scoring on another env changes what that shares with these.
        self._ignored |= {name for name, x in self._held.items() if _LAST_USER.get(id(x)) is not self}
        now = self._look(_MOST_ENVS, self._state - self._ignored)
        if changed := _differences(self._left or {}, now):
            time.sleep(0.05)  # What goes on changing is written by a thread, as a sensor's reading is.
            self._ignored |= _differences(now, self._look(_MOST_ENVS, changed))
        return bool(changed - self._ignored)

    def _learn(self) -> set[str]:
        before, self._seen = self._seen, self._look(1, None)
        self._state |= (changed := _differences(before, self._seen))
        return changed

    def _look(self, count: int, names: set[str] | None) -> Prints:
        found = self.run(count, fingerprint_attributes, names)
        prints = {(index, name): x for index, own in enumerate(found) for name, x in own.items()}
        if self._looks_outside and (names is None or any(name.startswith(_OUTSIDE) for name in names)):
            prints |= {(0, name): x for name, x in self.run(1, _fingerprint_variables, names)[0].items()}
        return prints


def attributes_of(env: Any) -> dict[str, Any]:
    """Of an env and its wrappers, apart from the links between them."""
    layers = layers_of(env)
    links = set(map(id, layers))
    return {
        f"{type(layer).__name__}.{name}": value
        for layer in layers
        for name, value in getattr(layer, "__dict__", {}).items()
        if id(value) not in links and not name.startswith(MEMBER_PREFIX)
    }


def fingerprint_attributes(env: Any, names: Collection[str] | None = None) -> dict[str, tuple[Any, int]]:
    """The checksum and the size of each. Empty containers are left out, since users clear their logs."""
    prints = {}
    for name, value in attributes_of(env).items():
        if (names is None or name in names) and (value if isinstance(value, list | dict | deque) else True):
            fingerprint = Fingerprint(value, with_randomness=True)
            prints[name] = fingerprint.checksum, fingerprint.size
    return prints


def _fingerprint_variables(env: Any, names: Collection[str] | None) -> dict[str, tuple[Any, int]]:
    checksums = Variables(None, [type(layer) for layer in layers_of(env)]).checksums()
    prints = {_OUTSIDE + name: (checksum, 0) for name, checksum in checksums.items()}
    return {name: x for name, x in prints.items() if names is None or name in names}


def _differences(before: Prints, now: Prints) -> set[str]:
    return {name for (index, name), found in now.items() if before.get((index, name)) != found}
