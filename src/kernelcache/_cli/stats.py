"""`stats`: the sums of the events, and what the cache holds."""

from __future__ import annotations

import collections
import time
from collections.abc import Callable
from typing import Any

import click

from kernelcache._cli import options, output
from kernelcache._cli.output import counted, duration
from kernelcache._host.settings.config import settings
from kernelcache._host.settings.quantities import as_typed
from kernelcache._model.entry import RESULT
from kernelcache._model.errors import cause
from kernelcache._reports import events, metrics
from kernelcache._reports.entries import folder
from kernelcache._reports.entries.names import matcher
from kernelcache._reports.summary import Summary
from kernelcache._store.local import listing, tally
from kernelcache._store.local.directory import ENTRIES, Directory

_TOP = 10
_GAUGES = {name: name for name in ("entries", "files", "max_files")}
_GAUGES |= {"bytes": "size_bytes", "max_size": "max_size_bytes"}


def _of(used: int, limit: int, spell: Callable[[int], str]) -> str:
    return f"{spell(used)} of {spell(limit)}" if limit else f"{spell(used)}, with no limit"


@click.command()
@options.since_option
@options.job_option
@click.option("--zero", is_flag=True, help="Afterwards, start counting from zero again.")
@options.remote_option
@options.full_option
@click.option("--prometheus", is_flag=True, help="Print metrics in Prometheus's text format.")
@output.json_option
def stats(
    since: float | None,
    job: str | None,
    zero: bool,
    of_remote: bool,
    full: bool,
    prometheus: bool,
    as_json: bool,
) -> None:
    """Show hit rate, time saved, size and the costliest functions."""
    if prometheus and (as_json or zero):
        raise click.UsageError("--prometheus goes with neither --json nor --zero.")
    if zero and job:
        raise click.UsageError("--zero restarts the counts of every job, so leave out --job.")
    if of_remote:
        if since or job or zero:
            raise click.UsageError(
                "a remote holds no events, so it has no --since, --job or --zero."
            )
        _of_remote(full=full, prometheus=prometheus, as_json=as_json)
        return
    directory, now, is_whole = folder.current(), time.time(), since is None
    since = max(since or 0.0, tally.zeroed(directory))
    if prometheus:
        counters, held = (
            metrics.counters(directory, since, job, lasting=is_whole),
            _contents(directory),
        )
        gauges = {metrics.sample(name, job): held[field] for field, name in _GAUGES.items()}
        click.echo(metrics.as_text(counters | gauges), nl=False)
        return
    summary = Summary()
    for event in events.read(directory, since, job):
        summary.add(event)
    figures = {"since": since or None, **_contents(directory), **summary.as_dict()}
    if zero:
        try:
            tally.zero(directory, now)
        except OSError as error:
            raise output.Failure(
                f"cannot zero the statistics of {directory.path} ({cause(error)})."
            ) from None
    if as_json:
        output.print_json(figures)
        return
    _print_totals(figures)
    _print_functions(summary)
    if zero:
        output.heading("The counts now start from zero.")


def _of_remote(*, full: bool, prometheus: bool, as_json: bool) -> None:
    from kernelcache._reports.entries.remote_tier import connected

    with connected(to_write=False) as remote:
        found = (
            [(stored, None) for stored in remote.listed()]
            if prometheus
            else remote.survey(matcher(None), full=full)
        )
    size, times = sum(one.size for one, _ in found), [one.used for one, _ in found if one.used]
    if prometheus:
        gauges = {"remote_size_bytes": size, "remote_files": len(found)}
        click.echo(
            metrics.as_text({metrics.sample(name, None): n for name, n in gauges.items()}), nl=False
        )
        return
    by_name: dict[tuple[str, str], collections.Counter[str]] = {}
    for stored, header in found:
        if header and header.dsl:
            sums = by_name.setdefault((header.op, header.dsl), collections.Counter())
            sums.update(entries=int(header.kind == RESULT), bytes=stored.size)
    largest = sorted(by_name.items(), key=lambda item: -item[1]["bytes"])
    entries = sum(bool(header and header.kind == RESULT) for _, header in found)
    ends = {"oldest": min(times, default=None), "newest": max(times, default=None)}
    if as_json:
        functions = [{"op": op, "dsl": dsl, **sums} for (op, dsl), sums in largest]
        figures = {"remote": remote.name, "entries": entries, "bytes": size, "files": len(found)}
        output.print_json({**figures, **ends, "functions": functions})
        return
    rows = [("Remote", remote.name), ("Entries", f"{entries:,}"), ("Size", output.size(size))]
    rows += [("Files", f"{len(found):,}")]
    output.table((), rows + [(end.title(), output.moment(at)) for end, at in ends.items() if at])
    if largest:
        output.heading("Largest functions")
        cells = [
            (op, f"{n['entries']:,}", output.size(n["bytes"])) for (op, _), n in largest[:_TOP]
        ]
        output.table(("function", "entries", "size"), cells, right=[1, 2])


def _contents(directory: Directory) -> dict[str, Any]:
    files = list(folder.files(directory))
    return {
        "dir": directory.path,
        "entries": folder.count_results(directory, [f for f in files if f.kind == ENTRIES]),
        **listing.usage(files)._asdict(),
        "max_size": as_typed(settings().max_size),
        "max_files": as_typed(settings().max_files),
    }


def _print_totals(figures: dict[str, Any]) -> None:
    rate = "no lookups yet" if figures["hit_rate"] is None else f"{figures['hit_rate']:.1%}"
    hits = "{disk_hits:,} disk, {remote_hits:,} remote, {waited:,} after a wait".format(**figures)
    compiles = f"{figures['compiled']:,} in {duration(figures['compile_ms'])}"
    troubles = {"Uncacheable": "uncacheable", "Lock timeouts": "lock_timeouts", "Errors": "errors"}
    troubles["Remote failures"] = "remote_failures"
    rows: list[tuple[str, output.Cell]] = [("Folder", figures["dir"])]
    if figures["since"]:
        rows.append(("Since", output.moment(figures["since"])))
    rows += [
        ("Hit rate", (rate, "bold")),
        ("Hits", hits),
        ("Compiles", compiles),
        *((t, (f"{figures[name]:,}", "yellow")) for t, name in troubles.items() if figures[name]),
        ("Time spent", duration(figures["wall_ms"])),
        ("Time saved", (duration(figures["saved_ms"]), "green")),
        ("Entries", f"{figures['entries']:,}"),
        ("Size", _of(figures["bytes"], figures["max_size"], output.size)),
        ("Files", _of(figures["files"], figures["max_files"], "{:,}".format)),
    ]
    output.table((), rows)


def _print_functions(summary: Summary) -> None:
    if costliest := summary.costliest()[:_TOP]:
        output.heading("Where the time went")
        titles, by_compiler = summary.time_table()
        output.table(titles, by_compiler, right=range(1, len(titles)))
        output.heading("Costliest functions")
        rows = [
            (f.op, f"{f.compiled:,}", f"{f.hits:,}", duration(f.spent.total), duration(f.saved_ms))
            for f in costliest
        ]
        output.table(("function", "compiles", "hits", "spent", "saved"), rows, right=range(1, 5))
    if recompiling := summary.recompiling()[:_TOP]:
        output.heading("Functions that keep recompiling")
        blamed = [(f.op, counted(f.compiled, "compile"), f.blamed()) for f in recompiling]
        output.table((), blamed, right=[1])
