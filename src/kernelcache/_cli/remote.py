"""`push`, `pull` and `keygen`. Commands never fork, so they need no helper."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import click

from kernelcache._base import config
from kernelcache._base.entry import Entry, Header
from kernelcache._base.errors import BadEntry
from kernelcache._base.key import Address
from kernelcache._base.messages import cause
from kernelcache._cli import options, output, transfers
from kernelcache._cli.output import counted
from kernelcache._cli.selection import Selection, selection_options
from kernelcache._store import signing
from kernelcache._store.remote.backend import PARALLEL, Listed, Unavailable
from kernelcache._store.remote.link import Link

_T = TypeVar("_T")
_R = TypeVar("_R")

# No job waits for a command, so it gives a request this many times as long.
_PATIENCE = 3

_jobs_option = click.option(
    "-j", "--jobs", type=click.IntRange(1, 256), default=PARALLEL, help="Requests at a time."
)


@contextlib.contextmanager
def connected(*, to_write: bool) -> Iterator[Link]:
    """Any failure of the remote ends the command."""
    options.refuse_bad_variables("remote", "remote_mode", "remote_timeout")
    settings = config.settings()
    if settings.remote is None:
        raise output.Failure("there is no remote. Set KERNELCACHE_REMOTE, as to s3://bucket/path.")
    if to_write and settings.remote_mode == "read":
        raise output.Failure(f"not writing to {settings.remote}: KERNELCACHE_REMOTE_MODE is read.")
    try:
        yield Link(settings._replace(remote_timeout=_PATIENCE * settings.remote_timeout))
    except Unavailable as error:
        raise output.Failure(f"cannot use the remote {settings.remote}: {error}.") from None


def in_parallel(
    work: Callable[[_T], _R], items: Sequence[_T], label: str, jobs: int = PARALLEL
) -> list[_R]:
    """The first error ends it."""
    pool = ThreadPoolExecutor(jobs)
    try:
        futures = [pool.submit(work, item) for item in items]
        return [future.result() for future in output.progress(futures, label)]
    finally:
        pool.shutdown(cancel_futures=True)


def everything(link: Link) -> list[Listed]:
    return list({item.address: item for item in link.listing()}.values())  # SCAN may repeat


def _download(link: Link, item: Listed) -> bytes | None:
    return link.once(lambda: link.backend.get(item.address), link.deadline_for(item.size))


def header_of(link: Link, item: Listed) -> Header | None:
    try:
        return Entry(_download(link, item) or b"", item.address).header
    except BadEntry:
        return None


@click.command()
@selection_options
@click.option("--force", is_flag=True, help="Also replace the entries that the remote has.")
@_jobs_option
@output.json_option
def push(force: bool, jobs: int, as_json: bool, **selection: Any) -> None:
    """Upload the entries that the remote lacks. It signs none of them.

    NAME is a part of a function's name, or a pattern. Shortcuts go with their entries.
    """
    with connected(to_write=True) as link:
        transfer = transfers.start()
        addresses = Selection(**selection).addresses(transfer)
        there = set() if force else {item.address for item in everything(link)}
        unsigned = []

        def upload(address: Address) -> int:
            entry = transfer.outgoing(address)
            if entry is None:
                return 0
            data = signing.as_original(entry)
            link.once(lambda: link.backend.put(address, data), link.deadline_for(len(data)))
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
@_jobs_option
@output.json_option
def pull(jobs: int, as_json: bool) -> None:
    """Download the entries that the cache lacks. The status is 1 if one is left out."""
    with connected(to_write=False) as link:
        transfer, listed = transfers.start(), everything(link)
        transfers.warn_if_too_much(sum(item.size for item in listed), len(listed))

        def download(item: Listed) -> int:
            is_added = not transfer.here(item.address) and transfer.merge(
                item.address, lambda: _download(link, item), item.size
            )
            return item.size if is_added else 0

        try:
            sizes = list(filter(None, in_parallel(download, listed, "Pulling", jobs)))
        except OSError as error:
            path = transfer.directory.path
            raise output.Failure(f"cannot write to {path} ({cause(error)}).") from None
    present = len(listed) - len(sizes) - len(transfer.problems)
    said = (
        f"Pulled {counted(len(sizes), 'entry')} ({output.size(sum(sizes))}) from {link.name}; "
        f"{present:,} already here."
    )
    figures = {"pulled": len(sizes), "bytes": sum(sizes), "present": present}
    transfers.finish(transfer, said, figures, as_json)


@click.command()
@click.argument("file", type=click.Path(dir_okay=False), default="kernelcache.key")
@output.json_option
def keygen(file: str, as_json: bool) -> None:
    """Make a signing key in FILE (kernelcache.key), and its public key in FILE.pub."""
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
