"""Sizes, counts and times as people type them.

Limits and ages delete entries, so those refuse what looks like a slip.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

from kernelcache._model import pattern

# What a limit of 0 comes to. It is a number, so that no comparison needs a special case.
NO_LIMIT = 1 << 62
# An entry's header and checksum take most of this.
_MIN_SIZE = 1 << 10
# Up to here, a size with no unit is more likely to mean gigabytes or megabytes than bytes.
_MAX_UNITLESS_SIZE = 10 << 10
# The lock, an entry and its list of sources.
_MIN_FILES = 3
# Below an hour, an age with no unit is more likely to mean days than seconds.
_MIN_UNITLESS_AGE = 3600

_QUANTITY = pattern(r"(\d+\.?\d*|\.\d+)(e\+?\d{1,2})?\s*([a-z]*)")
_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}
_SECONDS |= {"sec": 1, "second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 604800}
# As in ccache, GB is a power of ten, and G and GiB are powers of two.
_BYTES: dict[str, float] = {"": 1, "b": 1}
for _power, _letter in enumerate("kmgt", 1):
    _BYTES |= {_letter: 1024**_power, f"{_letter}i": 1024**_power, f"{_letter}ib": 1024**_power}
    _BYTES[f"{_letter}b"] = 1000**_power


def _quantity(value: object, units: Mapping[str, float], expected: str) -> float:
    text = re.sub(r"(?<=\d)[_,](?=\d{3})", "", str(value).strip().lower())
    match = _QUANTITY.fullmatch(text)
    unit = match and (units.get(match[3]) or (match[3][1:] and units.get(match[3].rstrip("s"))))
    if not match or not unit:
        raise ValueError(f"expected {expected}")
    return float(match[1] + (match[2] or "")) * unit


def _has_unit(value: object) -> bool:
    return str(value).strip()[-1:].isalpha()


def parse_duration(value: object) -> float:
    return _quantity(value, _SECONDS, "a time such as 300, 90s, 5m, 12h or 30d")


def parse_age(value: object) -> float:
    """A time after which entries are deleted."""
    expected = "a time such as 30d, in s, min, h, d or w"
    seconds = _quantity(value, _SECONDS, expected)
    if str(value).strip().endswith("M"):
        raise ValueError(f"M could mean minutes or months; expected {expected}")
    if 0 < seconds < _MIN_UNITLESS_AGE and not _has_unit(value):
        raise ValueError(f"with no unit it would mean seconds; expected {expected}")
    return seconds


def parse_max_size(value: object) -> int:
    expected = "a size such as 10G, 10 GiB or 1.5gb, or 0 for no limit"
    size = _quantity(value, _BYTES, expected)
    if 0 < size < _MIN_SIZE:
        raise ValueError(f"no entry fits in {size:g} bytes; expected {expected}")
    if 0 < size <= _MAX_UNITLESS_SIZE and isinstance(value, str) and not _has_unit(value):
        raise ValueError(f"with no unit it would mean bytes; expected {expected}")
    return int(min(size, NO_LIMIT)) or NO_LIMIT


def parse_max_files(value: object) -> int:
    expected = "a number such as 200000 or 200k, or 0 for no limit"
    count = _quantity(value, {"": 1, "k": 1e3, "m": 1e6}, expected)
    if re.search(r"\.\d{3}$", str(value).strip()):
        raise ValueError(f"a dot does not separate thousands; expected {expected}")
    if 0 < count < _MIN_FILES:
        raise ValueError(f"an entry needs {_MIN_FILES} files; expected {expected}")
    return int(min(count, NO_LIMIT)) or NO_LIMIT


def as_typed(limit: int) -> int:
    """For output: no limit is 0."""
    return 0 if limit == NO_LIMIT else limit
