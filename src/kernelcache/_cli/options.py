"""What commands take: sizes, times and names."""

from __future__ import annotations

import datetime
import fnmatch
import functools
import re
import time
from collections.abc import Callable

import click

from kernelcache._base import settings


class _Parsed(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    def __init__(self, name: str, parse: Callable[[object], float]) -> None:
        self.name, self._parse = name, parse

    def convert(
        self, value: object, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        try:
            return self._parse(value)
        except (ValueError, OverflowError) as error:
            self.fail(f"{value!r}: {error}", param, ctx)


def _parse_moment(value: object) -> float:
    try:
        return time.time() - settings.parse_duration(value)
    except ValueError:
        pass
    try:
        return datetime.datetime.fromisoformat(re.sub("Z$", "+00:00", str(value))).timestamp()
    except ValueError:
        raise ValueError(
            "expected an age such as 12h or 7d, or a date such as 2026-03-01"
        ) from None


SIZE = _Parsed("size", settings.parse_size)
COUNT = _Parsed("count", settings.parse_count)
AGE = _Parsed("age", settings.parse_duration)

since_option = click.option(
    "--since",
    type=_Parsed("when", _parse_moment),
    help="Only events since then: an age (90m, 7d) or a date (2026-03-01T14:00).",
)


def matcher(name: str | None, *, strict: bool = False) -> Callable[[str], bool]:
    """Whether NAME means an op: it is a pattern, or a part of the op's name.

    With `strict`, the part must be whole words, so that `gemm` does not delete `gemm_sm90`.
    """

    @functools.cache
    def matches(op: str) -> bool:
        if name is None or op == name or fnmatch.fnmatchcase(op, name):
            return True
        if strict:
            return bool(name and re.search(rf"(^|[.:]){re.escape(name)}($|[.:])", op))
        return name.lower() in op.lower()

    return matches
