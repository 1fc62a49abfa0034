"""How arguments are declared and checked, and how numeric ones reach a compiled program."""

import dataclasses
from typing import Any, dataclass_transform

from tfagents_lite import checks
from tfagents_lite.context import Context
from tfagents_lite.schedules import Schedule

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
