"""`gc`, `rm`, `clear` and `verify`. They delete only what `listing.files_in` knows as ours."""

from __future__ import annotations

import collections
import functools
import os
import re
import sys

import click

from kernelcache._cli import options, output
from kernelcache._cli.output import counted
from kernelcache._cli.shipping import remote_trim, transfers
from kernelcache._host.settings.config import settings
from kernelcache._model.entry import Entry
from kernelcache._model.errors import BadEntry, cause
from kernelcache._reports.entries import folder, remote_tier, tiers
from kernelcache._reports.entries.removal import named
from kernelcache._reports.failure import refuse_bad_variables
from kernelcache._store.local import evicted, listing, trim
from kernelcache._store.local.directory import ENTRIES, Directory

# So many digits are no function's name.
_KEY = re.compile("[0-9a-f-]{13,}")

_deleting: trim.Progress = functools.partial(output.progress, label="Deleting")
_dry_run_option = click.option(
    "-n", "--dry-run", is_flag=True, help="Say what would be deleted, and delete nothing."
)


def _report(
    directory: Directory,
    removal: trim.Removal,
    as_json: bool,
    dry_run: bool,
    left: listing.Usage | None = None,
    more: dict[str, int] | None = None,
) -> None:
    if as_json:
        figures: dict[str, object] = {
            "removed_files": removal.removed.files,
            "removed_bytes": removal.removed.bytes,
        }
        if dry_run:
            paths = [folder.path_of(directory, file) for file in removal.files]
            figures |= {"dry_run": True, "paths": paths}
        output.print_json(figures | (left._asdict() if left else {}) | (more or {}))
    else:
        if dry_run:
            _print_functions(directory, removal.files)
        output.line(
            f"{'Would remove' if dry_run else 'Removed'} {output.amount(removal.removed)}.",
            f" {output.amount(left)} {'would be ' if dry_run else ''}left." if left else "",
        )
    _require_deleted(directory, removal)


def _print_functions(directory: Directory, files: list[listing.File]) -> None:
    by_op = collections.defaultdict(list)
    for file, header in folder.headers(directory, [f for f in files if f.kind == ENTRIES]):
        by_op[header.op if header else "(damaged)"].append(file)
    output.table((), [(op, output.amount(listing.usage(by_op[op]))) for op in sorted(by_op)])


def _require_deleted(directory: Directory, removal: trim.Removal) -> None:
    if removal.error:
        stuck = output.amount(removal.stuck)
        raise output.Failure(f"cannot delete {stuck} in {directory.path} ({cause(removal.error)}).")


def _remove(directory: Directory, files: list[listing.File], dry_run: bool = False) -> trim.Removal:
    room = evicted.room(settings().max_size)
    return trim.remove(directory, files, _deleting, room=room, dry_run=dry_run)


@click.command()
@click.option("--max-size", type=options.SIZE, help="Such as 5G. Default: KERNELCACHE_MAX_SIZE.")
@click.option("--max-files", type=options.COUNT, help="Default: KERNELCACHE_MAX_FILES.")
@click.option("--older-than", type=options.AGE, help="Also delete what is unused so long, as 30d.")
@options.remote_option
@_dry_run_option
@output.json_option
def gc(
    max_size: int | None,
    max_files: int | None,
    older_than: float | None,
    of_remote: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Trim the cache to its limits, least recently used first.

    The JSON has `removed_files` and `removed_bytes`, and `paths` in a dry run.
    """
    if of_remote:
        remote_trim.gc(max_size, max_files, older_than, dry_run=dry_run, as_json=as_json)
        return
    refuse_bad_variables("max_size", "max_files")
    directory = folder.current()
    try:
        removal, left = trim.trim(
            directory,
            max_size or settings().max_size,
            max_files or settings().max_files,
            older_than=older_than,
            files=folder.files(directory),
            progress=_deleting,
            dry_run=dry_run,
        )
    except trim.TooSmall as error:
        raise output.Failure(
            f"{error}. Nothing was deleted. Give a size such as 10G, or use `kernelcache clear`."
        ) from None
    _report(directory, removal, as_json, dry_run, left)


@click.command()
@click.argument("names", nargs=-1, required=True, metavar="NAME|KEY...")
@click.option("--remote", "withdraws", is_flag=True, help="Delete them from the remote too.")
@_dry_run_option
@output.json_option
def rm(names: tuple[str, ...], withdraws: bool, dry_run: bool, as_json: bool) -> None:
    """Delete a function's entries, or one entry.

    NAME is a function's name, whole words of it, or a pattern.

    The JSON has `removed_files` and `removed_bytes`, and `paths` in a dry run.
    """
    directory = folder.current()
    files = folder.entry_files(directory)
    headers = [header for _, header in folder.headers(directory, files) if header]
    if not withdraws:
        chosen = named(directory.path, files, headers, names)
        _report(directory, _remove(directory, chosen, dry_run), as_json, dry_run)
        return
    with remote_tier.connected(to_write=not dry_run) as remote:
        listed = {item.name: item for item in remote.listed()}
        here = {file.name for file in files}
        only_there = [item for name, item in listed.items() if name not in here]
        # A name is in the entries themselves, but a key is in the listing.
        if not all(_KEY.fullmatch(os.path.basename(name)) for name in names):
            headers += [header for _, header in remote.headers(only_there) if header]
        files += [listing.File(0, item.size, "", item.address.name) for item in only_there]
        chosen = named(f"{directory.path} or {remote.name}", files, headers, names)
        there = [listed[file.name] for file in chosen if file.name in listed]
        if not dry_run:
            remote.remove(there)
    if not as_json:
        verb = "Would withdraw" if dry_run else "Withdrew"
        output.line(f"{verb} {counted(len(there), 'entry')} from {remote.name}.")
    removal = _remove(directory, [file for file in chosen if file.name in here], dry_run)
    _report(directory, removal, as_json, dry_run, more={"withdrawn": len(there)})


@click.command()
@click.option("-y", "--yes", is_flag=True, help="Do not ask. Without a terminal it never does.")
@_dry_run_option
@output.json_option
def clear(yes: bool, dry_run: bool, as_json: bool) -> None:
    """Delete every entry and event.

    The JSON has `removed_files` and `removed_bytes`, and `paths` in a dry run.
    """
    directory = folder.current()
    if not (yes or dry_run) and sys.stdin and sys.stdin.isatty() and sys.stderr.isatty():
        found = listing.usage(list(folder.files(directory)))
        if found.files:
            question = f"Delete {output.amount(found)} in {output.printable(directory.path)}?"
            click.confirm(question, abort=True, err=True)
    files = folder.files(directory)
    removal, _ = trim.trim(directory, 0, 0, files=files, progress=_deleting, dry_run=dry_run)
    _report(directory, removal, as_json, dry_run)


@click.command()
@click.argument("bundle", required=False)
@click.option("--repair", is_flag=True, help="Delete damaged entries. They compile when next used.")
@output.json_option
def verify(bundle: str | None, repair: bool, as_json: bool) -> None:
    """Check every entry of the cache, or of a BUNDLE or URL. The status is 1 if damage remains.

    Jobs never load a damaged entry, so this is for finding a bad disk or copy. With trusted keys,
    it also checks a bundle's signatures. The JSON has `checked`, `damaged` and `removed_files`.
    """
    if bundle is not None:
        if repair:
            raise click.UsageError("a bundle is never changed, so --repair does not apply")
        _verify_bundle(bundle, as_json)
        return
    directory = folder.current()
    files = folder.entry_files(directory)
    damaged: dict[listing.File, str] = {}
    unreadable: dict[listing.File, str] = {}  # perhaps only to this user, so never deleted
    for file in output.progress(files, "Verifying"):
        address = folder.address_of(file)
        try:
            if (data := directory.get(address, touch=False)) is not None:
                Entry(data, address).check_payloads()
        except BadEntry as error:
            damaged[file] = str(error)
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


def _verify_bundle(path: str, as_json: bool) -> None:
    """With trusted keys set, it checks signatures too."""
    bundle = tiers.open_bundle(path, afresh=True)
    problems = tiers.BundleTier(bundle).problems(transfers.checked_keys())
    print_verdict(len(bundle), problems, 0, as_json)
    if problems:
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
