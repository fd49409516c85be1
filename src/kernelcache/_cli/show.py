"""`show`: one entry, its kernels and their stages."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

from kernelcache._cli import folder, output
from kernelcache._cli.catalogue import Catalogue
from kernelcache._cli.entries import Row
from kernelcache._cli.kernels import cubins, tunings
from kernelcache._cli.kernels.contents import PROBLEMS, STAGES, Contents, Stage, contents_of
from kernelcache._cli.kernels.cubins import FIGURES, Kernel
from kernelcache._cli.kernels.tools import Absent
from kernelcache._cli.kernels.tunings import Ranked
from kernelcache._engine import reasons
from kernelcache._engine.artifact import MANIFEST
from kernelcache._inputs.absent import TOOLCHAIN_FILE
from kernelcache._inputs.manifest import Input
from kernelcache._inputs.states import FILE, VALUE
from kernelcache._model.entry import Entry, Header
from kernelcache._model.errors import BadEntry, cause
from kernelcache._store.local import extract

_F = TypeVar("_F", bound=Callable[..., Any])
# A template's or a CuTe kernel's symbol spells out all of its types.
MAX_NAME = 60
_MAX_READ = 50


def stage_options(verb: str) -> Callable[[_F], _F]:
    def add(command: _F) -> _F:
        for name in reversed(STAGES):
            said = f"{verb} the {name.upper()}."
            command = click.option(f"--{name}", is_flag=True, help=said)(command)
        return command

    return add


def label(header: Header) -> str:
    return f"{header.op} ({header.address.digest[: folder.SHORT_KEY]})"


def sources_of(entry: Entry, catalogue: Catalogue) -> dict[str, str] | None:
    digest = entry.header.inputs.get("sources")
    return reasons.stored_sources(catalogue.stored(entry).tier.get, digest) if digest else None


def contents_behind(entry: Entry, catalogue: Catalogue) -> Contents:
    try:
        entry, note = tunings.kernel_entry(entry, catalogue)
        output.note(note)
    except PROBLEMS:
        pass  # `show` tells of it with the candidates
    return contents_of(entry, catalogue)


def kernels_of(contents: Contents) -> list[Kernel]:
    """The rest of an entry is worth seeing without them."""
    try:
        return contents.kernels()
    except PROBLEMS as problem:
        output.note(f"No resources for {label(contents.header)}: {problem}")
        return []


def stage_of(contents: Contents, name: str) -> Stage:
    try:
        if tunings.is_tuning(contents.entry):
            raise Absent("its winner's kernel is not in the cache. Run the program to compile it.")
        stage = contents.stage(name)
    except PROBLEMS as problem:
        raise output.Failure(f"no {name.upper()} for {label(contents.header)}: {problem}") from None
    output.note(stage.note)
    return stage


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
    """
    catalogue = Catalogue()
    entry = catalogue.open(word)
    contents = contents_behind(entry, catalogue)
    stages = {name: stage_of(contents, name) for name in STAGES if asked[name]}
    written = _extract(contents, place) if place is not None else []
    if as_json:
        more = {name: stage.text for name, stage in stages.items()}
        found = _as_dict(entry, contents, catalogue) | more
        output.print_json(found | ({} if place is None else {"extracted": written}))
    elif stages:
        for stage in stages.values():
            output.code(stage.text, stage.language)
    elif place is not None:
        output.table((), [(path,) for path in written])
    else:
        _print(entry, contents, catalogue)


def _candidates(entry: Entry, catalogue: Catalogue) -> list[Ranked]:
    entry = catalogue.followed(entry) or entry
    try:
        found = tunings.candidates_of(entry) if tunings.is_tuning(entry) else []
        return tunings.with_kernels(found, catalogue)
    except PROBLEMS as problem:
        output.note(f"No candidates for {label(entry.header)}: {problem}")
        return []


def _details(entry: Entry, catalogue: Catalogue) -> dict[str, dict[str, Any]]:
    sources = sources_of(entry, catalogue) or {}
    parts, notes = entry.header.parts, entry.header.notes
    return {"parts": parts, "notes": notes, "sources": sources, "payloads": entry.sizes()}


def _read_by(entry: Entry) -> list[Input]:
    """What its compile was seen to read, at the paths of that time."""
    try:
        listed = json.loads(entry.payload(MANIFEST))["inputs"] if MANIFEST in entry else []
        return [one for one in map(Input._make, listed) if one.kind != VALUE]
    except (BadEntry, ValueError, KeyError, TypeError):
        output.note(f"The list of what {label(entry.header)} read is damaged.")
        return []


def _read_in_all(entry: Entry, catalogue: Catalogue) -> list[Input]:
    """What a trace read is kept with the shortcut that leads to its kernel."""
    shortcut = catalogue.shortcut_to(entry)
    return list(dict.fromkeys(_read_by(entry) + (_read_by(shortcut) if shortcut else [])))


def _print_read(read: list[Input]) -> None:
    def is_own(one: Input) -> bool:
        return not one.label.startswith(TOOLCHAIN_FILE) and "-packages/" not in one.subject

    own = [one for one in read if one.state and (is_own(one) or one.kind != FILE)][:_MAX_READ]
    if read:
        output.heading("Read while it compiled")
        output.table((), [(one.kind, one.subject) for one in own])
    if rest := len(read) - len(own):
        said = f"{rest} more, such as installed headers and what was absent, are in --json."
        output.line((said, "dim"))


def _as_dict(entry: Entry, contents: Contents, catalogue: Catalogue) -> dict[str, Any]:
    stored, target = catalogue.stored(entry), entry.header.points_to
    return {
        **Row.of(stored, entry.header)._asdict(),
        "path": stored.tier.path_of(stored.address),
        "points_to": target.digest if target else None,
        **_details(entry, catalogue),
        "read": [
            {"kind": one.kind, "name": one.subject, "state": one.state}
            for one in _read_in_all(entry, catalogue)
        ],
        "kernels": [kernel._asdict() for kernel in kernels_of(contents)],
        "candidates": [one.as_dict() for one in _candidates(entry, catalogue)],
    }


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
    _print_candidates(_candidates(entry, catalogue))
    details = _details(entry, catalogue)
    details["payloads"] = {name: output.size(size) for name, size in entry.sizes().items()}
    titles = ("Parts of the key", "The call that made it", "Sources", "Payloads")
    for title, inputs in zip(titles, details.values(), strict=True):
        if inputs:
            output.heading(title)
            output.table((), sorted(inputs.items()))
    _print_read(_read_in_all(entry, catalogue))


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


def _extract(contents: Contents, place: str) -> list[str]:
    """Its files under their own names, then the cubins and stages that are not among those."""
    stem = re.sub(r"[^\w.-]+", "_", contents.header.op)[-MAX_NAME:].lstrip(".-") or "kernel"
    made: dict[str, bytes] = {}
    for name in ("cubin", *STAGES):
        try:
            if name == "cubin":
                many = len(contents.cubins) > 1
                for index, cubin in enumerate(contents.cubins, 1):
                    made[f"{stem}{f'.{index}' * many}.cubin"] = cubin
            else:
                stage = contents.stage(name)
                made[f"{stem}.{stage.language}"] = stage.text.encode()
                output.note(stage.note)
        except PROBLEMS as problem:
            output.note(f"No {name.upper()}: {problem}")
    try:
        files = dict(contents.files)
        for name, data in made.items():
            suffix = "." + name.rpartition(".")[2]
            if not any(own.endswith(suffix) and data == held for own, held in files.items()):
                files.setdefault(name, data)
        for name, data in files.items():
            extract.write(place or ".", name, data)
    except (BadEntry, OSError, ValueError) as error:
        why = cause(error) if isinstance(error, OSError) else error
        raise output.Failure(f"cannot extract it to {place}: {why}.") from None
    return [f"{place.rstrip('/') if place else '.'}/{name}" for name in files]
