"""Numbers as reports print them."""


def readable(number: float) -> str:
    """Four digits, or all those of the whole part."""
    return f"{number:,.0f}" if abs(number) >= 1000 else f"{number:.4g}"
