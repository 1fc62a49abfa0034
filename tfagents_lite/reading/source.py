"""Where a value came from, for messages."""

NOT_FINITE = "is not finite (NaN or infinity)"
NO_ACTION = "allows no action"
NOT_A_MASK = "holds other numbers than 1 for a legal action and 0 for an illegal one"


def bad_value(key: str, env: int | None, step: int, problem: str) -> ValueError:
    """The error for a value that must not reach an update."""
    return ValueError(f"{_subject(key, env, step)} {problem}. Nothing was learnt from it.")


class Source:
    """Names values by key, env and step. `env` is None for a whole batch."""

    checks_rounding = True
    """Whether to refuse a feature whose changes are lost in its space's dtype."""

    def __init__(self) -> None:
        self.step = 0

    def name(self, key: str, env: int | None) -> str:
        return _subject(key, env, self.step)

    def error(self, key: str, env: int | None, problem: str) -> ValueError:
        return bad_value(key, env, self.step, problem)

    def wrong_shape(self, key: str, env: int | None, found: tuple[int, ...], wanted: tuple[int, ...]) -> ValueError:
        subject = f"the envs' {key}" if env is None else f"the {key} of env {env}"
        return ValueError(f"At step {self.step} {subject} has shape {found}, but its observation_space says {wanted}.")


class Caller(Source):
    """The arguments of `predict`, `estimates` or an actor, which belong to no env or step."""

    checks_rounding = False
    """The policy learnt from rounded values, and a few calls say nothing of how far a feature varied then."""

    def name(self, key: str, env: int | None) -> str:
        return f"{key} (row {env})" if env else key

    def error(self, key: str, env: int | None, problem: str) -> ValueError:
        return ValueError(f"{self.name(key, env)} {problem}.")

    def wrong_shape(self, key: str, env: int | None, found: tuple[int, ...], wanted: tuple[int, ...]) -> ValueError:
        return self.error(key, None, f"has shape {found}, but must have {wanted}, with or without a leading batch axis")


def _subject(key: str, env: int | None, step: int) -> str:
    return f"The {key} of {'the envs' if env is None else f'env {env}'} at step {step}"
