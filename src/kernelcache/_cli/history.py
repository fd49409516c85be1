"""`why`: the latest compiles and their reasons."""

from __future__ import annotations

import dataclasses

import click

from kernelcache._cli import options, output
from kernelcache._model.event import CompileEvent
from kernelcache._model.reason import Outcome
from kernelcache._reports import events
from kernelcache._reports.entries import folder
from kernelcache._reports.entries.names import matcher

# About a line for the arguments or a value, and three for a reason.
_MAX_WIDTH, _MAX_REASON = 100, 300


@click.command()
@click.argument("name", required=False)
@click.option(
    "-n", "--limit", type=click.IntRange(1), default=20, show_default=True, help="How many to show."
)
@click.option("-v", "--verbose", is_flag=True, help="Cut no reason and no arguments short.")
@options.since_option
@options.job_option
@output.json_option
def why(
    name: str | None, limit: int, since: float | None, job: str | None, verbose: bool, as_json: bool
) -> None:
    """Show recent compiles and their reasons, the latest last.

    NAME is a part of a function's name, or a pattern. Errors and hits that had to trace
    are shown too.

    The JSON is a list of events.
    """
    matches = matcher(name)
    found = events.latest(
        folder.current(),
        limit,
        lambda event: bool(event.compiled or event.reason) and matches(event.op),
        since or 0.0,
        job,
    )
    if as_json:
        output.print_json_list(event.as_dict() for event in found)
        return
    shown = found if verbose else list(map(_in_brief, found))
    for event in shown:
        output.line((output.moment(event.time), "dim"), "  ", (str(event), _colour(event)))
        output.line(("    " + _details(event), "dim"))
    if shown != found:
        output.line(("`kernelcache why --verbose` shows what was cut short.", "dim"))
    if not found:
        output.line(f"No compiles{f' of {name}' if name else ''} are recorded.")


def _in_brief(event: CompileEvent) -> CompileEvent:
    """Each cause keeps its start, so that a long first one hides no other."""
    causes = [
        ", now ".join(output.cut(half, _MAX_WIDTH) for half in part.split(", now ", 1))
        for part in event.reason.split("; ")
    ]
    reason = output.cut("; ".join(causes), _MAX_REASON)
    return dataclasses.replace(event, reason=reason, key=output.cut(event.key, _MAX_WIDTH))


def _colour(event: CompileEvent) -> str:
    if event.outcome == Outcome.ERROR:
        return "red"
    return "yellow" if event.compiled and event.outcome != Outcome.COMPILED else ""


def _details(event: CompileEvent) -> str:
    rank = "" if event.rank is None else f" rank {event.rank}"
    key = event.entry and f"key {event.entry[: folder.SHORT_KEY]}"
    return "  ".join(filter(None, (event.key, key, f"{event.host} pid {event.pid}{rank}")))
