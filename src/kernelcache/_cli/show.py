"""`show`: one entry, its kernels and their stages."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

from kernelcache._cli import output
from kernelcache._inputs.kinds import FILE, Input, Origin
from kernelcache._model.entry import Entry
from kernelcache._reports.entries import folder
from kernelcache._reports.entries.catalogue import Catalogue
from kernelcache._reports.entries.rows import Row
from kernelcache._reports.kernels import cubins
from kernelcache._reports.kernels.contents import STAGES, Contents
from kernelcache._reports.kernels.cubins import FIGURES
from kernelcache._reports.kernels.details import (
    MAX_NAME,
    as_dict,
    candidates_behind,
    contents_behind,
    kernels_of,
    read_in_all,
    sections,
    stage_of,
    write_files,
)
from kernelcache._reports.kernels.tunings import Ranked

_F = TypeVar("_F", bound=Callable[..., Any])
_MAX_READ = 50


def stage_options(verb: str) -> Callable[[_F], _F]:
    def add(command: _F) -> _F:
        for name in reversed(STAGES):
            said = f"{verb} the {name.upper()}."
            command = click.option(f"--{name}", is_flag=True, help=said)(command)
        return command

    return add


@click.command()
@click.argument("word", metavar="NAME|KEY")
@stage_options("Print")
@click.option("--extract", "place", metavar="DIR", help="Write its files and stages there.")
@output.json_option
def show(word: str, place: str | None, as_json: bool, **asked: bool) -> None:
    """Show an entry: its kernels' resources, the parts of its key, its sources and what it read.

    NAME means the entry of that function that was used last. KEY is a digest from `ls`, `why` or
    an event, an entry's file name, or the start of either. A tuning's kernel is that of its
    winner.

    The JSON has the fields of `ls`, and `path`, `parts`, `notes`, `sources`, `read`, `payloads`,
    `kernels`, `candidates` and `points_to`. --extract replaces files of the same name.
    """
    catalogue = Catalogue()
    entry = catalogue.open(word)
    contents = contents_behind(entry, catalogue)
    stages = {name: stage_of(contents, name) for name in STAGES if asked[name]}
    written = write_files(contents, place) if place is not None else []
    if as_json:
        more = {name: stage.text for name, stage in stages.items()}
        found = as_dict(entry, contents, catalogue) | more
        output.print_json(found | ({} if place is None else {"extracted": written}))
    elif stages:
        for stage in stages.values():
            output.code(stage.text, stage.language)
    elif place is not None:
        output.table((), [(path,) for path in written])
    else:
        _print(entry, contents, catalogue)


def _print_read(read: list[Input]) -> None:
    own = [one for one in read if one.state and (one.origin == Origin.PROJECT or one.kind != FILE)]
    own = own[:_MAX_READ]
    if read:
        output.heading("Read while it compiled")
        output.table((), [(one.kind, one.subject) for one in own])
    if rest := len(read) - len(own):
        said = f"{rest} more, such as installed headers and what was absent, are in --json."
        output.line((said, "dim"))


def _print(entry: Entry, contents: Contents, catalogue: Catalogue) -> None:
    stored, target = catalogue.stored(entry), entry.header.points_to
    row = Row.of(stored, entry.header)
    overview = {
        "Function": f"{row.op} [{row.dsl}]" if row.dsl else row.op,
        "Arguments": output.cut(row.key, 200),  # each is listed below
        "Key": row.entry,
        "Kind": row.kind,
        "Points to": target.digest if target else None,
        "Cost": output.duration(row.cost_ms),
        "Size": output.size(row.bytes),
        "Used": output.moment(row.used),
        "File": stored.tier.path_of(stored.address),
    }
    output.table((), [(title, value) for title, value in overview.items() if value])
    if kernels := kernels_of(contents):
        output.heading("Kernels")
        rows = [(output.cut(one.kernel, MAX_NAME), one.arch, *cubins.cells(one)) for one in kernels]
        output.table(("kernel", "arch", *FIGURES), rows, right=range(2, 6))
        if any(one.dynamic_shared is None for one in kernels):
            output.line(("A launch may add dynamic shared memory to this.", "dim"))
    _print_candidates(candidates_behind(entry, catalogue))
    details = sections(entry, catalogue)
    details["payloads"] = {name: output.size(size) for name, size in entry.sizes().items()}
    titles = ("Parts of the key", "The call that made it", "Sources", "Payloads")
    for title, inputs in zip(titles, details.values(), strict=True):
        if inputs:
            output.heading(title)
            output.table((), sorted(inputs.items()))
    _print_read(read_in_all(entry, catalogue))


def _print_candidates(candidates: Sequence[Ranked]) -> None:
    def row(one: Ranked) -> list[output.Cell]:
        figures = cubins.cells(cubins.largest(one.kernels)) if one.kernels else [""] * len(FIGURES)
        mark = ("winner", "green") if one.is_winner else ""
        return [mark, one.time, *figures, one.entry[: folder.SHORT_KEY], one.config]

    if timed := [one for one in candidates if not one.failure]:
        output.heading("Candidates")
        titles = ("", "time", *FIGURES, "key", "configuration")
        output.table(titles, list(map(row, timed)), right=range(1, 6))
    if failed := [one for one in candidates if one.failure]:
        output.heading("Candidates that failed")
        for one in failed:
            used = cubins.in_words(cubins.largest(one.kernels)) if one.kernels else ""
            output.line(one.config, (used and f"  ({used})", "dim"))
            output.line(("    " + one.why, "red"))
