"""`why`: the latest compiles and their reasons."""

from __future__ import annotations

import click

from kernelcache._base.event import CompileEvent, Outcome
from kernelcache._cli import events, folder, options, output


@click.command()
@click.argument("name", required=False)
@click.option(
    "-n", "--limit", type=click.IntRange(1), default=20, show_default=True, help="How many to show."
)
@options.since_option
@options.job_option
@output.json_option
def why(name: str | None, limit: int, since: float | None, job: str | None, as_json: bool) -> None:
    """Show recent compiles and their reasons, the latest last.

    NAME is a part of a function's name, or a pattern. Errors and hits that had to trace
    are shown too.
    """
    matches = options.matcher(name)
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
    for event in found:
        output.line((output.moment(event.time), "dim"), "  ", (str(event), _colour(event)))
        output.line(("    " + _details(event), "dim"))
    if not found:
        output.line(f"No compiles{f' of {name}' if name else ''} are recorded.")


def _colour(event: CompileEvent) -> str:
    if event.outcome == Outcome.ERROR:
        return "red"
    return "yellow" if event.compiled and event.outcome != Outcome.COMPILED else ""


def _details(event: CompileEvent) -> str:
    rank = "" if event.rank is None else f" rank {event.rank}"
    key = event.entry and f"key {event.entry[: folder.SHORT_KEY]}"
    return "  ".join(filter(None, (event.key, key, f"{event.host} pid {event.pid}{rank}")))
