"""Where a value came from, for messages."""

import warnings

NOT_FINITE = "is not finite (NaN or infinity)"
NO_ACTION = "allows no action"


def bad_value(key: str, env: int | None, step: int, problem: str) -> ValueError:
    """The error for a value that must not reach an update."""
    return ValueError(f"{_subject(key, env, step)} {problem}. Nothing was learnt from it.")


class Source:
    """Names values by key, env and step, and warns of each problem once. `env` is None for a whole batch."""

    def __init__(self) -> None:
        self.step = 0
        self._warned: set[tuple[str, str]] = set()

    def name(self, key: str, env: int | None) -> str:
        return _subject(key, env, self.step)

    def error(self, key: str, env: int | None, problem: str) -> ValueError:
        return bad_value(key, env, self.step, problem)

    def wrong_shape(self, key: str, env: int | None, found: tuple[int, ...], wanted: tuple[int, ...]) -> ValueError:
        subject = f"the envs' {key}" if env is None else f"the {key} of env {env}"
        return ValueError(f"At step {self.step} {subject} has shape {found}, but its observation_space says {wanted}.")

    def warn(self, topic: str, key: str, env: int | None, problem: str) -> None:
        if (topic, key) not in self._warned:
            self._warned.add((topic, key))
            warnings.warn(f"{self.name(key, env)} {problem}.", stacklevel=2)


class Caller(Source):
    """The arguments of `predict`, `estimates` or an actor, which belong to no env or step."""

    def name(self, key: str, env: int | None) -> str:
        return f"{key} (row {env})" if env else key

    def error(self, key: str, env: int | None, problem: str) -> ValueError:
        return ValueError(f"{self.name(key, env)} {problem}.")

    def wrong_shape(self, key: str, env: int | None, found: tuple[int, ...], wanted: tuple[int, ...]) -> ValueError:
        return self.error(key, None, f"has shape {found}, but must have {wanted}, with or without a leading batch axis")


def _subject(key: str, env: int | None, step: int) -> str:
    return f"The {key} of {'the envs' if env is None else f'env {env}'} at step {step}"
