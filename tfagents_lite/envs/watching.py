"""Notices that a callback has used the envs that are being trained on."""

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

_METHODS = ("reset", "step")


class Watch:
    """Covers the envs' `reset` and `step` while training is not using them, so it costs training nothing.

    It watches the envs themselves, and so also sees another wrapper of the same simulator, or a loop by hand.
    """

    def __init__(self, envs: Iterable[Any]) -> None:
        self._envs = list({id(x): x for env in envs for x in (env, env.unwrapped)}.values())
        self._covers: list[_Cover] = []
        self.noticed = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For training's own use of the envs. The watch begins when the first pause ends."""
        self.stop()
        yield
        self._covers = [_Cover(self, env, name) for env in self._envs for name in _METHODS]

    def stop(self) -> None:
        while self._covers:
            self._covers.pop().remove()


class _Cover:
    """Stands in for one method of one env."""

    def __init__(self, watch: Watch, env: Any, name: str) -> None:
        self._watch: Watch | None = watch
        self._env, self._name, self._own = env, name, vars(env).get(name)
        self.__wrapped__ = getattr(env, name)
        vars(env)[name] = self

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if self._watch is not None:
            self._watch.noticed = True
        return self.__wrapped__(*arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the env gets the plain method."""
        if self._own is not None:
            return functools.partial, (self._own,)
        return functools.partial, (getattr(type(self._env), self._name), self._env)

    def remove(self) -> None:
        self._watch, attributes = None, vars(self._env)
        if attributes.get(self._name) is not self:  # A callback has put in a method of its own, which stays.
            return
        if self._own is None:
            del attributes[self._name]
        else:
            attributes[self._name] = self._own
