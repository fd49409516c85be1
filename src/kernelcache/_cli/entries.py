"""`ls`, `show` and `diff`: what the entries say."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import click

from kernelcache._base import explain
from kernelcache._base.config import settings
from kernelcache._base.entry import RESULT, Entry, Header
from kernelcache._base.errors import BadEntry
from kernelcache._base.key import arguments_in
from kernelcache._base.messages import cause
from kernelcache._cli import folder, options, output, tiers
from kernelcache._cli.tiers import Stored
from kernelcache._engine import reasons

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
    # The cache folder, a layer, a bundle or the remote.
    tier: str

    @classmethod
    def of(cls, stored: Stored, header: Header | None) -> Row:
        header = header or Header(stored.address, kind=DAMAGED)
        key, target = arguments_in(header.inputs), header.inputs.get("target", "")
        about = (header.kind, header.op, header.dsl, key, target)
        return cls(
            stored.address.digest,
            *about,
            stored.size,
            header.cost_ms,
            stored.used,
            stored.tier.name,
        )


@click.command()
@click.argument("words", nargs=-1, metavar="[BUNDLE] [NAME]")
@click.option("-a", "--all", "every_kind", is_flag=True, help="Also shortcuts and source lists.")
@options.remote_option
@options.full_option
@output.json_option
def ls(
    words: tuple[str, ...], every_kind: bool, of_remote: bool, full: bool, as_json: bool
) -> None:
    """List the entries of the cache and its layers, the most recently used last.

    NAME is a part of a function's name, or a pattern.
    """
    rows = (Row.of(*one) for one in _chosen(words, of_remote=of_remote, full=full))
    print_rows(rows, every_kind=every_kind, as_json=as_json)


def _chosen(words: tuple[str, ...], *, of_remote: bool, full: bool) -> Iterable[tiers.Described]:
    if len(words) > 2 - of_remote:
        raise click.UsageError(f"expected {'' if of_remote else 'one bundle and '}one name at most")
    first = words[0] if words else None
    if of_remote:
        from kernelcache._cli.remote_tier import connected

        with connected(to_write=False) as remote:
            return remote.survey(options.matcher(first), full=full)
    if first and (len(words) == 2 or os.path.isfile(first) or re.search(r"/|\.bundle$", first)):
        found, words = tiers.BundleTier(tiers.open_bundle(first)).listed(), words[1:]
    else:
        found = tiers.listed(tiers.local())
    matches = options.matcher(words[0] if words else None)
    return (one for one in tiers.described(found) if matches(one[1].op if one[1] else ""))


def print_rows(found: Iterable[Row], *, every_kind: bool, as_json: bool) -> None:
    wanted = (row for row in found if every_kind or row.kind == RESULT)
    rows = sorted(wanted, key=lambda row: row.used)
    if as_json:
        output.print_json_list(row._asdict() for row in rows)
        return
    if not rows:
        click.echo("No entries.", err=True)
    layers = {row.tier for row in rows} & {*settings().read_only}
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


def _open(key: str, among: list[Stored]) -> tuple[Stored, Entry]:
    stored = folder.with_key(key, among)
    try:
        data = stored.tier.get(stored.address) if stored else None
        if stored is not None and data is not None:
            return stored, Entry(data, stored.address)
    except BadEntry as error:
        raise output.Failure(
            f"the entry {key} is damaged: {error}. `kernelcache verify --repair` removes it."
        ) from None
    except OSError as error:
        raise output.Failure(f"cannot read the entry {key} ({cause(error)}).") from None
    raise output.Failure(
        f"no entry in {folder.current().path} has the key {key!r}. `kernelcache ls` lists the keys."
    )


def _sources(stored: Stored, header: Header) -> dict[str, str] | None:
    digest = header.inputs.get("sources")
    return reasons.stored_sources(stored.tier.get, digest) if digest else None


@click.command()
@click.argument("key")
@output.json_option
def show(key: str, as_json: bool) -> None:
    """Show an entry: the parts of its key, its sources and its payloads.

    KEY is a digest from `ls`, `why` or an event, an entry's file name, or the start of either.
    """
    stored, entry = _open(key, tiers.listed(tiers.local()))
    header, target = entry.header, entry.header.points_to
    row = Row.of(stored, header)
    details: dict[str, Any] = {
        "parts": header.parts,
        "notes": header.notes,
        "sources": _sources(stored, header) or {},
        "payloads": entry.sizes(),
    }
    path, points_to = stored.tier.path_of(stored.address), target.digest if target else None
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
    among = tiers.listed(tiers.local())
    opened = [_open(key, among) for key in keys]
    headers = [entry.header for _, entry in opened]
    old, new = ({"function": header.op, **header.inputs} for header in headers)
    earlier, later = (_sources(stored, entry.header) for stored, entry in opened)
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
