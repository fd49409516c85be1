"""What commands take: sizes, times, names and variables."""

from __future__ import annotations

import datetime
import re
import time
from collections.abc import Callable

import click

from kernelcache._host.settings import parse_job, quantities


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
        return time.time() - quantities.parse_duration(value)
    except ValueError:
        pass
    try:
        return datetime.datetime.fromisoformat(re.sub("Z$", "+00:00", str(value))).timestamp()
    except ValueError:
        raise ValueError(
            "expected an age such as 12h or 7d, or a date such as 2026-03-01"
        ) from None


SIZE = _Parsed("size", quantities.parse_max_size)
COUNT = _Parsed("count", quantities.parse_max_files)
AGE = _Parsed("age", quantities.parse_age)
DURATION = _Parsed("age", quantities.parse_duration)

since_option = click.option(
    "--since",
    type=_Parsed("when", _parse_moment),
    help="Only events since then: an age (90m, 7d) or a date (2026-03-01T14:00).",
)
job_option = click.option(
    "--job", type=parse_job, metavar="NAME", help="Only events with this KERNELCACHE_JOB."
)
remote_option = click.option(
    "--remote", "of_remote", is_flag=True, help="Of the remote, not of the cache folder."
)
full_option = click.option(
    "--full", is_flag=True, help="With --remote, read every header, however many there are."
)
