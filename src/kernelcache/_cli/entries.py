"""`ls`, `show` and `diff`: what the entries say."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import click

from kernelcache._base import explain
from kernelcache._base.entry import RESULT, Entry, Header
from kernelcache._base.errors import BadEntry
from kernelcache._base.key import Address, arguments_in
from kernelcache._base.messages import cause
from kernelcache._cli import bundles, folder, options, output
from kernelcache._engine import reasons
from kernelcache._store import listing
from kernelcache._store.directory import Directory

# The kind of an entry whose header cannot be read.
DAMAGED = "damaged"


class Row(NamedTuple):
    """An entry in a listing. The fields are those of `ls --json`."""

    entry: str
    kind: str
    op: str
    dsl: str
    key: str
    target: str
    bytes: int
    cost_ms: float
    used: float

    @classmethod
    def of(cls, address: Address, header: Header | None, size: int, used: float) -> Row:
        header = header or Header(address, kind=DAMAGED)
        key, target = arguments_in(header.inputs), header.inputs.get("target", "")
        kind, cost_ms = header.kind, header.cost_ms
        return cls(address.digest, kind, header.op, header.dsl, key, target, size, cost_ms, used)


def _rows(directory: Directory) -> Iterator[Row]:
    for file, header in folder.headers(directory, folder.entry_files(directory)):
        yield Row.of(folder.address_of(file), header, file.size, file.used)


def _rows_in(path: str) -> Iterator[Row]:
    """A bundle holds no times, so the file's own stands for them."""
    bundle = bundles.opened(path)
    for address, header in bundles.headers_in(bundle):
        yield Row.of(address, header, bundle.size(address), bundle.status.st_mtime)


@click.command()
@click.argument("words", nargs=-1, metavar="[BUNDLE] [NAME]")
@click.option("-a", "--all", "every_kind", is_flag=True, help="Also shortcuts and source lists.")
@output.json_option
def ls(words: tuple[str, ...], every_kind: bool, as_json: bool) -> None:
    """List the entries of the cache, the most recently used last, or those of a bundle.

    NAME is a part of a function's name, or a pattern.
    """
    if len(words) > 2:
        raise click.UsageError("expected one bundle and one name at most")
    first = words[0] if words else ""
    if len(words) == 2 or os.path.isfile(first) or "/" in first or first.endswith(".bundle"):
        found, words = _rows_in(words[0]), words[1:]
    else:
        found = _rows(folder.current())
    matches = options.matcher(words[0] if words else None)
    rows = (row for row in found if matches(row.op))
    print_rows(rows, every_kind=every_kind, as_json=as_json)


def print_rows(found: Iterable[Row], *, every_kind: bool, as_json: bool) -> None:
    wanted = (row for row in found if every_kind or row.kind == RESULT)
    rows = sorted(wanted, key=lambda row: row.used)
    if as_json:
        output.print_json_list(row._asdict() for row in rows)
        return
    if not rows:
        click.echo("No entries.", err=True)
    cells = [
        (
            row.entry[: folder.SHORT_KEY],
            output.size(row.bytes),
            output.moment(row.used)[:-3],
            row.op if row.kind == RESULT else f"{row.op} ({row.kind})".lstrip(),
            row.key,
        )
        for row in rows
    ]
    output.table(("key", "size", "used", "function", "arguments"), cells, right=[1])


def _open(directory: Directory, key: str, among: list[listing.File]) -> tuple[listing.File, Entry]:
    file = folder.with_key(key, among)
    try:
        data = file and directory.read(f"{file.folder}/{file.name}", touch=False)
        if file is not None and data is not None:
            return file, Entry(data, folder.address_of(file))
    except BadEntry as error:
        raise output.Failure(
            f"the entry {key} is damaged: {error}. `kernelcache verify --repair` removes it."
        ) from None
    except OSError as error:
        raise output.Failure(f"cannot read the entry {key} ({cause(error)}).") from None
    raise output.Failure(
        f"no entry in {directory.path} has the key {key!r}. `kernelcache ls` lists the keys."
    )


def _sources(directory: Directory, header: Header) -> dict[str, str] | None:
    digest = header.inputs.get("sources")
    return reasons.stored_sources(directory, digest) if digest else None


@click.command()
@click.argument("key")
@output.json_option
def show(key: str, as_json: bool) -> None:
    """Show an entry: the parts of its key, its sources and its payloads.

    KEY is a digest from `ls`, `why` or an event, an entry's file name, or the start of either.
    """
    directory = folder.current()
    file, entry = _open(directory, key, folder.entry_files(directory))
    header, target = entry.header, entry.header.points_to
    row = Row.of(header.address, header, file.size, file.used)
    details: dict[str, Any] = {
        "parts": header.parts,
        "notes": header.notes,
        "sources": _sources(directory, header) or {},
        "payloads": entry.sizes(),
    }
    path, points_to = folder.path_of(directory, file), target.digest if target else None
    if as_json:
        output.print_json({**row._asdict(), "path": path, "points_to": points_to, **details})
        return
    overview = {
        "Function": f"{row.op} [{row.dsl}]" if row.dsl else row.op,
        "Arguments": row.key,
        "Key": row.entry,
        "Kind": row.kind,
        "Points to": points_to,
        "Cost": output.duration(row.cost_ms),
        "Size": output.size(row.bytes),
        "Used": output.moment(row.used),
        "File": path,
    }
    output.table((), [(title, value) for title, value in overview.items() if value])
    details["payloads"] = {name: output.size(size) for name, size in entry.sizes().items()}
    titles = ("Parts of the key", "The call that made it", "Sources", "Payloads")
    for title, inputs in zip(titles, details.values(), strict=True):
        if inputs:
            output.heading(title)
            output.table((), sorted(inputs.items()))


@click.command()
@click.argument("keys", nargs=2, metavar="KEY KEY")
@output.json_option
def diff(keys: tuple[str, str], as_json: bool) -> None:
    """Show how two entries differ, the likeliest cause first."""
    directory = folder.current()
    files = folder.entry_files(directory)
    headers = [_open(directory, key, files)[1].header for key in keys]
    old, new = ({"function": header.op, **header.inputs} for header in headers)
    earlier, later = (_sources(directory, header) for header in headers)
    if earlier is not None and later is not None:
        old, new = old | earlier, new | later
    # A reason leaves out what follows from its causes. Here that comes last.
    names = dict.fromkeys(explain.differences(old, new))
    names |= dict.fromkeys(name for name in sorted(old | new) if old.get(name) != new.get(name))
    if as_json:
        output.print_json_list({"name": n, "old": old.get(n), "new": new.get(n)} for n in names)
    elif names:
        output.line((explain.explain(old, new), "bold"))
        output.line()
        rows = [(n, (old.get(n, "absent"), "red"), (new.get(n, "absent"), "green")) for n in names]
        output.table(("", *(header.address.digest[: folder.SHORT_KEY] for header in headers)), rows)
    elif headers[0].address == headers[1].address:
        output.line("No difference: they are the same entry.")
    else:
        output.line("Their parts are the same, but they belong to different functions.")
