"""Counts, sizes and durations as people write them: `5.5T`, `2GiB`, `11.5h`."""

import re
from collections.abc import Mapping
from decimal import Decimal

_QUANTITY = re.compile(r"\s*(\d+\.?\d*(?:e[+-]?\d+)?|\.\d+)\s*([a-z]*)\s*")
_THOUSANDS = re.compile(r"\d{1,3}(,\d{3})+")
_COUNT_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_SIZE_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("i", 1024), ("", 1024))
}
_TIME_UNITS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}

FP32_BYTES = 4


def _quantity(text: str, units: Mapping[str, int], expected: str) -> Decimal:
    plain = text.replace(",", "") if _THOUSANDS.fullmatch(text.strip()) else text
    match = _QUANTITY.fullmatch(plain.lower().replace("_", ""))
    if match is None or match[2] not in units:
        raise ValueError(f"expected {expected}")
    return Decimal(match[1]) * units[match[2]]


def parse_count(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a whole number")
    if not isinstance(value, str):
        return value
    count = _quantity(value, _COUNT_UNITS, "a whole number such as 4096, 1e9 or 2.5B")
    if count != count.to_integral_value():
        raise ValueError("expected a whole number")
    return int(count)


def parse_size(value: object) -> object:
    if not isinstance(value, str):
        return value
    return int(_quantity(value, _SIZE_UNITS, "a size such as 2GiB or 1500MB"))


def parse_duration(value: object) -> object:
    if not isinstance(value, str):
        return value
    parts = re.split(r"(?<=[dhm])\s*(?=\d)", value.lower())
    return float(sum(_quantity(part, _TIME_UNITS, "a duration such as 90s, 20m or 11.5h") for part in parts))


def format_size(n_bytes: float) -> str:
    for unit, scale, digits in (("TiB", 2**40, 2), ("GiB", 2**30, 2), ("MiB", 2**20, 1), ("KiB", 2**10, 1)):
        if abs(n_bytes) >= scale:
            return f"{n_bytes / scale:.{digits}f} {unit}"
    return f"{n_bytes:.0f} B"


def format_duration(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    hour, minute = divmod(minutes, 60)
    return f"{hour}:{minute:02d}:{second:02d}"


def counted(number: int, noun: str) -> str:
    """`1 step`, `1,200 steps`."""
    return f"{number:,} {noun}" + ("" if number == 1 else "s")
