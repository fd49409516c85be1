"""`gc`, `rm`, `clear` and `verify`. They delete only what `trim.scan` knows as ours."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable

import click

from kernelcache._cli import folder, options, output
from kernelcache._cli.entries import target_of
from kernelcache._cli.output import counted
from kernelcache._config import settings
from kernelcache._core.entry import Entry
from kernelcache._core.errors import BadEntry
from kernelcache._core.key import Address
from kernelcache._runtime.messages import cause
from kernelcache._store import trim
from kernelcache._store.directory import Directory

# A shorter word, such as "add", is a mistyped name sooner than a key.
_MIN_KEY = 4

_deleting: trim.Progress = functools.partial(output.progress, label="Deleting")


def _amount(usage: trim.Usage) -> str:
    return f"{counted(usage.files, 'file')} ({output.size(usage.bytes)})"


def _report(
    directory: Directory, removal: trim.Removal, as_json: bool, left: trim.Usage | None = None
) -> None:
    if as_json:
        removed = {"removed_files": removal.removed.files, "removed_bytes": removal.removed.bytes}
        output.print_json(removed | (left._asdict() if left else {}))
    else:
        output.line(
            f"Removed {_amount(removal.removed)}.", f" {_amount(left)} left." if left else ""
        )
    _require_deleted(directory, removal)


def _require_deleted(directory: Directory, removal: trim.Removal) -> None:
    if removal.error:
        raise output.Failure(
            f"cannot delete {_amount(removal.stuck)} in {directory.path} ({cause(removal.error)})."
        )


def _remove(directory: Directory, files: list[trim.File]) -> trim.Removal:
    return trim.remove(directory, files, _deleting, room=trim.evicted_room(settings().max_size))


@click.command()
@click.option("--max-size", type=options.SIZE, help="Such as 5G. Default: KERNELCACHE_MAX_SIZE.")
@click.option("--max-files", type=options.COUNT, help="Default: KERNELCACHE_MAX_FILES.")
@click.option("--older-than", type=options.AGE, help="Also delete what is unused so long, as 30d.")
@output.json_option
def gc(
    max_size: int | None, max_files: int | None, older_than: float | None, as_json: bool
) -> None:
    """Trim the cache to its limits, least recently used first."""
    directory = folder.current()
    removal, left = trim.trim(
        directory,
        settings().max_size if max_size is None else max_size,
        settings().max_files if max_files is None else max_files,
        older_than=older_than,
        files=folder.files(directory),
        progress=_deleting,
    )
    _report(directory, removal, as_json, left)


@click.command()
@click.argument("names", nargs=-1, required=True, metavar="NAME|KEY...")
@output.json_option
def rm(names: tuple[str, ...], as_json: bool) -> None:
    """Delete a function's entries, or one entry.

    NAME is a function's name, whole words of it, or a pattern.
    """
    directory = folder.current()
    _report(directory, _remove(directory, select(directory, names)), as_json)


def select(directory: Directory, names: Iterable[str]) -> list[trim.File]:
    """The entries that the names and keys mean, and the shortcuts that would then dangle."""
    files = folder.entry_files(directory)
    by_op: dict[str, list[str]] = {}
    targets: dict[str, str] = {}
    for file, header in folder.headers(directory, files):
        if header is not None:
            by_op.setdefault(header.op, []).append(file.name)
            if target := target_of(header):
                targets[file.name] = target.name
    chosen: set[str] = set()
    for name in names:
        ops = [name] if name in by_op else list(filter(options.matcher(name, strict=True), by_op))
        if ops:
            named = [entry for op in ops for entry in by_op[op]]
            # Another function may have compiled the same kernel first, and named it.
            chosen.update(named, (targets[entry] for entry in named if entry in targets))
        elif len(name) >= _MIN_KEY and (found := folder.with_key(name, files)):
            chosen.add(found.name)
        else:
            similar = sorted(filter(options.matcher(name), by_op))[:5]
            raise output.Failure(
                f"no function or key in {directory.path} matches {name!r}. Nothing was deleted.",
                *([f"Similar functions: {', '.join(similar)}"] if similar else []),
            )
    return [file for file in files if file.name in chosen or targets.get(file.name) in chosen]


@click.command()
@click.option("-y", "--yes", is_flag=True, help="Do not ask. Without a terminal it never does.")
@output.json_option
def clear(yes: bool, as_json: bool) -> None:
    """Delete every entry and event."""
    directory = folder.current()
    if not yes and sys.stdin and sys.stdin.isatty() and sys.stderr.isatty():
        found = trim.usage(list(folder.files(directory)))
        if found.files:
            question = f"Delete {_amount(found)} in {output.printable(directory.path)}?"
            click.confirm(question, abort=True, err=True)
    removal, _ = trim.trim(directory, 0, 0, files=folder.files(directory), progress=_deleting)
    _report(directory, removal, as_json)


def damage(read: Callable[[], bytes | None], address: Address) -> str | None:
    """What is wrong with an entry, checked as a hit would and with every payload inflated."""
    try:
        data = read()
        if data is not None:
            entry = Entry(data, address)
            for name in entry.sizes():
                entry.payload(name)
    except BadEntry as error:
        return str(error)
    return None


@click.command()
@click.option("--repair", is_flag=True, help="Delete damaged entries. They compile when next used.")
@output.json_option
def verify(repair: bool, as_json: bool) -> None:
    """Check every entry's checksum. The status is 1 if damage remains."""
    directory = folder.current()
    files = folder.entry_files(directory)
    damaged: dict[trim.File, str] = {}
    unreadable: dict[trim.File, str] = {}  # perhaps only to this user, so never deleted
    for file in output.progress(files, "Verifying"):
        read = functools.partial(directory.read, f"{file.folder}/{file.name}", touch=False)
        try:
            if problem := damage(read, folder.address_of(file)):
                damaged[file] = problem
        except OSError as error:
            unreadable[file] = f"it cannot be read ({cause(error)})"
    removal = _remove(directory, list(damaged)) if repair and damaged else None
    problems = {folder.address_of(f).digest: why for f, why in (damaged | unreadable).items()}
    print_verdict(len(files), problems, removal.removed.files if removal else 0, as_json)
    if removal:
        _require_deleted(directory, removal)
    elif damaged and not as_json:
        output.line("`kernelcache verify --repair` deletes them, and each compiles when next used.")
    if unreadable or (damaged and not repair):
        sys.exit(1)


def print_verdict(checked: int, problems: dict[str, str], removed: int, as_json: bool) -> None:
    """`problems` are by digest."""
    if as_json:
        listed = [{"entry": entry, "problem": problem} for entry, problem in problems.items()]
        output.print_json({"checked": checked, "damaged": listed, "removed_files": removed})
        return
    output.table((), [(entry, (problem, "red")) for entry, problem in problems.items()])
    ending = f", {removed:,} deleted" if removed else ""
    output.line(f"Checked {counted(checked, 'file')}: {len(problems):,} damaged{ending}.")
