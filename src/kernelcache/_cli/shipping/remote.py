"""`push`, `pull` and `keygen`."""

from __future__ import annotations

import os
from typing import Any

import click

from kernelcache._cli import output
from kernelcache._cli.output import counted
from kernelcache._cli.shipping import transfers
from kernelcache._host.settings import config
from kernelcache._model.errors import BadEntry, cause
from kernelcache._model.key import Address
from kernelcache._reports.entries.remote_tier import RemoteTier, connected, in_parallel
from kernelcache._reports.entries.selection import Selection
from kernelcache._reports.entries.tiers import Stored
from kernelcache._store import signing
from kernelcache._store.remote.backend import PARALLEL
from kernelcache._store.remote.link import WRITE, EntryFailed

_jobs_option = click.option(
    "-j", "--jobs", type=click.IntRange(1, 256), default=PARALLEL, help="Requests at a time."
)


@click.command()
@transfers.selection_options
@click.option("--force", is_flag=True, help="Also replace the entries that the remote has.")
@_jobs_option
@output.json_option
def push(force: bool, jobs: int, as_json: bool, **selection: Any) -> None:
    """Upload what the remote lacks of the cache and its layers. It signs nothing.

    NAME is a part of a function's name, or a pattern. Shortcuts go with their entries.

    The filters work as in `bundle`. The JSON has `pushed`, `bytes`, `present`, `unsigned` and
    `left_out`, a list of `entry` and `problem`. The counts include shortcuts.
    """
    with connected(to_write=True) as remote:
        transfer, link = transfers.start(with_layers=not selection["used_within"]), remote.link
        addresses = Selection(**selection).addresses(transfer)
        there = set() if force else remote.present(addresses)
        unsigned = []

        def upload(address: Address) -> int:
            entry = transfer.outgoing(address)
            if entry is None:
                return 0
            data = signing.as_original(entry)
            try:
                limit = link.limit_for_upload(len(data))
                link.transfer(WRITE, lambda: link.backend.put(address, data), limit)
            except (EntryFailed, BadEntry) as error:
                transfer.problems[address] = f"the remote did not take it ({error})"
                return 0
            if not signing.is_signed(entry):
                unsigned.append(address)
            return len(data)

        missing = [address for address in addresses if address not in there]
        sizes = list(filter(None, in_parallel(upload, missing, "Pushing", jobs)))
    settings, present = config.settings(), len(addresses) - len(missing)
    said = (
        f"Pushed {counted(len(sizes), 'entry')} ({output.size(sum(sizes))}) to {link.name}; "
        f"{present:,} already there."
    )
    if unsigned and (settings.signing_key or settings.trusted_keys):
        said += f" {len(unsigned):,} not signed: only a compile signs an entry."
    figures = {"pushed": len(sizes), "bytes": sum(sizes), "present": present}
    transfers.finish(transfer, said, figures | {"unsigned": len(unsigned)}, as_json)


@click.command()
@transfers.selection_options
@_jobs_option
@output.json_option
def pull(jobs: int, as_json: bool, **selection: Any) -> None:
    """Download the entries that the cache lacks. The status is 1 if one is left out.

    NAME is a part of a function's name, or a pattern. Shortcuts go with their entries.

    The filters work as in `bundle`. The JSON has `pulled`, `bytes`, `present` and `left_out`, a
    list of `entry` and `problem`. The counts include shortcuts.
    """
    with connected(to_write=False) as remote:
        transfer, listed = transfers.start(), _selected(remote, Selection(**selection))
        transfers.warn_if_too_much(sum(item.size for item in listed), len(listed))

        def download(item: Stored) -> int:
            is_added = not transfer.here(item.address) and transfer.merge(
                item.address, lambda: remote.get(item.address), item.size
            )
            return item.size if is_added else 0

        try:
            sizes = list(filter(None, in_parallel(download, listed, "Pulling", jobs)))
        except OSError as error:
            path = transfer.directory.path
            raise output.Failure(f"cannot write to {path} ({cause(error)}).") from None
    present = len(listed) - len(sizes) - len(transfer.problems)
    said = (
        f"Pulled {counted(len(sizes), 'entry')} ({output.size(sum(sizes))}) from {remote.name}; "
        f"{present:,} already here."
    )
    figures = {"pulled": len(sizes), "bytes": sum(sizes), "present": present}
    transfers.finish(transfer, said, figures, as_json)


def _selected(remote: RemoteTier, selection: Selection) -> list[Stored]:
    listed = remote.listed()
    if selection.is_everything:
        return listed
    if selection.used_within and not remote.notes_use:
        click.echo("kernelcache: a bucket does not note use, so uploads count as that.", err=True)
    chosen = set(selection.among(remote.headers(listed), remote.name, "kernelcache ls --remote"))
    return [stored for stored in listed if stored.address in chosen]


@click.command()
@click.argument("file", type=click.Path(dir_okay=False), default="kernelcache.key")
@output.json_option
def keygen(file: str, as_json: bool) -> None:
    """Make a signing key in FILE (kernelcache.key), and its public key in FILE.pub.

    The JSON has `signing_key_file` and `public_key`.
    """
    try:
        secret, public = signing.generate()
    except signing.KeyProblem as problem:
        raise output.Failure(f"{problem}.") from None
    path = os.path.abspath(file)
    files = {path: (secret, 0o600), f"{path}.pub": (public, 0o644)}
    for name in filter(os.path.lexists, files):
        raise output.Failure(f"{name} exists, and a key is never overwritten. Name another file.")
    for name, (text, mode) in files.items():
        try:
            with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w") as written:
                written.write(f"{text}\n")
        except OSError as error:
            raise output.Failure(f"cannot write {name} ({cause(error)}).") from None
    if as_json:
        output.print_json({"signing_key_file": path, "public_key": public})
        return
    output.line("Where kernels are compiled (keep this file secret):")
    output.line(f"  KERNELCACHE_SIGNING_KEY={path}")
    output.line("Wherever they are used:")
    output.line(f"  KERNELCACHE_TRUSTED_KEYS={public}")
