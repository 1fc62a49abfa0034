"""Judging policies and envs."""


def readable(number: float) -> str:
    """A number as reports print it: four digits, or all those of the whole part."""
    return f"{number:,.0f}" if abs(number) >= 1000 else f"{number:.4g}"
