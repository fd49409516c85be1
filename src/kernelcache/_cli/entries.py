"""`ls`: the entries, or the kernels in them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

import click

from kernelcache._cli import options, output
from kernelcache._host.settings import urls
from kernelcache._host.settings.config import settings
from kernelcache._model.entry import RESULT, Entry
from kernelcache._reports.entries import folder, tiers
from kernelcache._reports.entries.catalogue import Catalogue
from kernelcache._reports.entries.names import matcher
from kernelcache._reports.entries.rows import Row
from kernelcache._reports.kernels import cubins
from kernelcache._reports.kernels.contents import PROBLEMS, contents_of
from kernelcache._reports.kernels.cubins import FIGURES, Resources

_MAX_PROBLEMS = 10


@click.command()
@click.argument("words", nargs=-1, metavar="[BUNDLE] [NAME]")
@click.option("-a", "--all", "every_kind", is_flag=True, help="Also shortcuts and source lists.")
@click.option("--resources", is_flag=True, help="List kernels, with their registers and memory.")
@click.option("--spills", is_flag=True, help="The same, but only the kernels that spill.")
@click.option(
    "--sort",
    type=click.Choice(FIGURES, case_sensitive=False),
    help="List kernels by this, the largest first. The default is spills, then registers.",
)
@options.remote_option
@options.full_option
@output.json_option
def ls(
    words: tuple[str, ...],
    every_kind: bool,
    resources: bool,
    spills: bool,
    sort: str | None,
    of_remote: bool,
    full: bool,
    as_json: bool,
) -> None:
    """List the entries of the cache and its layers, the most recently used last.

    NAME is a part of a function's name, or a pattern.

    The JSON is a list of `entry`, `kind`, `op`, `dsl`, `key`, `target`, `bytes`, `cost_ms` and
    `used`. A kernel has its symbol in `kernel`, its GPU in `arch`, `registers` and `stack` for each
    thread, the bytes of `spills` and `spill_loads`, and `shared` for each block. That includes
    `dynamic_shared`, which is null if only the launch knows it.

    --remote downloads only headers. Above 2,000 entries it skips the older ones' details, unless
    given --full.
    """
    of_kernels = resources or spills or sort
    if of_kernels and of_remote:
        raise click.UsageError("resources are in the entries, so `kernelcache pull` them first.")
    chosen = _chosen(words, of_remote=of_remote, full=full)
    if of_kernels:
        _print_kernels(list(chosen), only_spills=spills, sort=sort or "spills", as_json=as_json)
    else:
        print_rows((Row.of(*one) for one in chosen), every_kind=every_kind, as_json=as_json)


def _chosen(words: tuple[str, ...], *, of_remote: bool, full: bool) -> Iterable[tiers.Described]:
    if len(words) > 2 - of_remote:
        raise click.UsageError(f"expected {'' if of_remote else 'one bundle and '}one name at most")
    first = words[0] if words else None
    if of_remote:
        from kernelcache._reports.entries.remote_tier import connected

        with connected(to_write=False) as remote:
            return remote.survey(matcher(first), full=full)
    if first and (
        len(words) == 2 or os.path.isfile(first) or re.search(r"/|\.(bundle|kcb)$", first)
    ):
        found, words = tiers.listed(tiers.named(first)), words[1:]
    else:
        found = tiers.listed(tiers.local())
    matches = matcher(words[0] if words else None)
    return (one for one in tiers.described(found) if matches(one[1].op if one[1] else ""))


def print_rows(found: Iterable[Row], *, every_kind: bool, as_json: bool) -> None:
    wanted = (row for row in found if every_kind or row.kind == RESULT)
    rows = sorted(wanted, key=lambda row: row.used)
    if as_json:
        output.print_json_list(row._asdict() for row in rows)
        return
    if not rows:
        click.echo("No entries.", err=True)
    sources = tuple(map(urls.shown, settings().read_only))
    layers = {
        row.tier for row in rows if row.tier in sources or os.path.dirname(row.tier) in sources
    }
    cells = [
        (
            row.entry[: folder.SHORT_KEY],
            output.size(row.bytes),
            output.moment(row.used)[:-3] if row.used else "",
            *([os.path.basename(row.tier) * (row.tier in layers)] if layers else []),
            row.op if row.kind == RESULT else f"{row.op} ({row.kind})".lstrip(),
            row.key,
        )
        for row in rows
    ]
    titles = ("key", "size", "used", *(["layer"] if layers else []), "function", "arguments")
    output.table(titles, cells, right=[1])


def _print_kernels(
    chosen: list[tiers.Described], *, only_spills: bool, sort: str, as_json: bool
) -> None:
    """The status is 1 if an entry could not be read, so that CI never passes by mistake."""
    results = [(stored, header) for stored, header in chosen if not header or header.kind == RESULT]
    catalogue = Catalogue([stored for stored, _ in chosen])
    found: list[tuple[Row, Resources]] = []
    problems = []
    for stored, header in output.progress(results, "Reading kernels"):
        try:
            if (data := stored.tier.get(stored.address)) is not None:
                kernels = contents_of(Entry(data, stored.address), catalogue).kernels()
                row = Row.of(stored, header)
                found += [(row, one) for one in kernels if one.spills or not only_spills]
        except (OSError, *PROBLEMS) as problem:
            problems.append(f"  {stored.address.digest[: folder.SHORT_KEY]}: {problem}")
    found.sort(key=lambda one: (getattr(one[1], sort), cubins.severity(one[1]), one[0].used))
    found.reverse()
    if as_json:
        output.print_json_list(row._asdict() | kernel._asdict() for row, kernel in found)
    else:
        cells = [
            (row.entry[: folder.SHORT_KEY], *cubins.cells(one), one.arch, *_names(row, one))
            for row, one in found
        ]
        output.table(("key", *FIGURES, "arch", "function", "arguments"), cells, right=range(1, 5))
        output.note("" if found else "No kernel spills." if only_spills else "No kernels.")
    if problems:
        count = output.counted(len(problems), "entry")
        raise output.Failure(f"cannot read the kernels of {count}:", *problems[:_MAX_PROBLEMS])


def _names(row: Row, kernel: Resources) -> tuple[str, str]:
    is_obvious = row.op.rpartition(".")[2] == kernel.kernel
    name = row.op if is_obvious else f"{row.op}: {output.cut(kernel.kernel, 40)}"
    return name, output.cut(row.key, 200)
