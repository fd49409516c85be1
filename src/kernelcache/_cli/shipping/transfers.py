"""How the commands that move entries start and end."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import click

from kernelcache._cli import options, output
from kernelcache._cli.output import counted
from kernelcache._host.settings import config
from kernelcache._reports.entries import folder, tiers
from kernelcache._reports.entries.selection import EXACTLY
from kernelcache._reports.failure import refuse_bad_variables
from kernelcache._store import signing
from kernelcache._store.local.directory import TOUCH_INTERVAL
from kernelcache._store.transfer import Transfer

_F = TypeVar("_F", bound=Callable[..., Any])
_MAX_PROBLEMS_SHOWN = 10


def checked_keys() -> signing.Keys:
    """Fails where a job would only warn: a command has nothing else to do."""
    settings = config.settings()
    refuse_bad_variables("trusted_keys")
    try:
        if settings.trusted_keys:
            signing.verifiers(settings.trusted_keys)
    except signing.KeyProblem as error:
        raise output.Failure(f"{error}.") from None
    return signing.Keys(settings)


def start(*, with_layers: bool = False) -> Transfer:
    checked_keys()
    directory = folder.current()
    if distrust := directory.distrust():
        raise output.Failure(f"not using {directory.path}: {distrust}. Set KERNELCACHE_DIR.")
    if not with_layers:
        return Transfer(config.settings())
    refuse_bad_variables("read_only")
    return Transfer(config.settings(), tiers.open_layers(tiers.refuse_layer))


def finish(transfer: Transfer, said: str, figures: dict[str, int], as_json: bool) -> None:
    """The status is 1 if an entry was left out."""
    problems = {address.digest: why for address, why in sorted(transfer.problems.items())}
    if as_json:
        left_out = [{"entry": entry, "problem": why} for entry, why in problems.items()]
        output.print_json({**figures, "left_out": left_out})
    else:
        output.line(said)
        if problems:
            output.line((f"Left out {counted(len(problems), 'entry')}:", "red"))
            output.table((), list(problems.items())[:_MAX_PROBLEMS_SHOWN])
    if problems:
        sys.exit(1)


def warn_if_too_much(size: int, count: int) -> None:
    settings = config.settings()
    if size > settings.max_size or count > settings.max_files:
        click.echo(
            f"kernelcache: {counted(count, 'entry')} ({output.size(size)}) exceed the cache's "
            "limits, so some are trimmed. Raise KERNELCACHE_MAX_SIZE or KERNELCACHE_MAX_FILES.",
            err=True,
        )


def _check_age(_context: object, _option: object, age: float | None) -> float | None:
    if age is not None and age < TOUCH_INTERVAL:
        raise click.BadParameter(f"use is noted only to the hour, so 1h is the least. {EXACTLY}")
    return age


def selection_options(command: _F) -> _F:
    """Adds the fields of Selection as parameters."""
    for add in (
        click.option(
            "--used-within",
            type=options.DURATION,
            callback=_check_age,
            help="Only what was used lately, as 7d.",
        ),
        click.option("--target", "targets", multiple=True, help="Only for this GPU, as sm_90a."),
        click.option("--dsl", "dsls", multiple=True, help="Only of this DSL, as triton."),
        click.argument("names", nargs=-1, metavar="[NAME]..."),
    ):
        command = add(command)
    return command
