"""How figures are written, in the terminal and in reports."""

ABSENT = "-"


def number(value: float | None, form: str) -> str:
    return ABSENT if value is None else format(value, form)


def three_digits(value: float | None) -> str:
    """At least three significant digits, with no exponent for a large value."""
    if value is None:
        return ABSENT
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def error(value: float | None) -> str:
    return "NaN" if value is None else f"{value:.1e}"


def duration(us: float) -> str:
    unit, scale = ("s", 1e6) if abs(us) >= 1e6 else ("ms", 1e3) if abs(us) >= 1e3 else ("us", 1)
    return f"{three_digits(us / scale)} {unit}"


def part(share: float) -> str:
    """Never rounded to all or nothing."""
    is_inside = 1e-9 < share < 1 - 1e-6
    return f"{min(max(share, 0.001), 0.999) if is_inside else share:.1%}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def suite_name(suite: str) -> str:
    return suite or "shapes"
