"""`stats`: the sums of the events, and what the cache holds."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import click

from kernelcache._cli import options, output
from kernelcache._cli.output import counted, duration
from kernelcache._model.errors import cause
from kernelcache._reports import events, metrics
from kernelcache._reports.entries import folder, usage
from kernelcache._reports.entries.names import matcher
from kernelcache._reports.summary import Summary
from kernelcache._store.local import tally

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
    """Show hit rate, time saved, size and the costliest functions.

    In the JSON, `compiled` includes `lock_timeouts` and `uncacheable`. Hits are `disk_hits` (with
    `layer_hits` among them), `remote_hits` and `waited`, and also split into `shortcut_hits` and
    `traced_hits`. `hit_rate` is hits over hits and compiles, or null. `errors` are lookups that
    raised, and `remote_failures` are misses while the remote was failing.

    `wall_ms` and `saved_ms` are summed over processes. The parts of `wall_ms` are `trace_ms`,
    `compile_ms`, `tune_ms`, `wait_ms`, `load_ms` and `other_ms`, which is for keys and storing.
    `functions` and `compilers` have counts and times for each, the costliest first. `recompiling`
    lists the functions that recompiled twice or more, with the commonest `cause`.

    `entries` counts stored results, and `bytes` and `files` the whole folder. `dir`, `max_size` and
    `max_files` are the settings, and `since` is when counting started.

    The counters of --prometheus do not fall when old events expire. There, --job adds the label
    `kernelcache_job`.
    """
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
            usage.of_folder(directory),
        )
        gauges = {metrics.sample(name, job): held[field] for field, name in _GAUGES.items()}
        click.echo(metrics.as_text(counters | gauges), nl=False)
        return
    summary = Summary()
    for event in events.read(directory, since, job):
        summary.add(event)
    figures = {"since": since or None, **usage.of_folder(directory), **summary.as_dict()}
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
        if prometheus:  # it needs no headers
            held = usage.of_remote([(stored, None) for stored in remote.listed()])
            gauges = {"remote_size_bytes": held["bytes"], "remote_files": held["files"]}
            samples = {metrics.sample(name, None): value for name, value in gauges.items()}
            click.echo(metrics.as_text(samples), nl=False)
            return
        held = usage.of_remote(remote.survey(matcher(None), full=full))
    if as_json:
        output.print_json({"remote": remote.name, **held})
        return
    rows = [("Remote", remote.name), ("Entries", f"{held['entries']:,}")]
    rows += [("Size", output.size(held["bytes"])), ("Files", f"{held['files']:,}")]
    rows += [(end.title(), output.moment(held[end])) for end in ("oldest", "newest") if held[end]]
    output.table((), rows)
    if largest := held["functions"][:_TOP]:
        output.heading("Largest functions")
        cells = [(one["op"], f"{one['entries']:,}", output.size(one["bytes"])) for one in largest]
        output.table(("function", "entries", "size"), cells, right=[1, 2])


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
