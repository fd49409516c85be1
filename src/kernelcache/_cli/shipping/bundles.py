"""`bundle`, `import` and `publish`."""

from __future__ import annotations

import functools
import os
import time
from typing import Any

import click

from kernelcache._cli import output
from kernelcache._cli.output import counted
from kernelcache._cli.shipping import transfers
from kernelcache._host.settings import urls
from kernelcache._host.settings.config import settings
from kernelcache._model.errors import cause
from kernelcache._reports import events
from kernelcache._reports.entries import tiers
from kernelcache._reports.entries.selection import EXACTLY, Selection
from kernelcache._reports.failure import refuse_bad_variables
from kernelcache._store.bundle import BadBundle, why_not
from kernelcache._store.local.directory import Directory


@click.command()
@click.argument("file", type=click.Path(dir_okay=False))
@transfers.selection_options
@output.json_option
def bundle(file: str, as_json: bool, **selection: Any) -> None:
    """Write the cache and its layers, or a part of them, to one file.

    NAME is a part of a function's name, or a pattern. Shortcuts go with their entries.

    An entry must match all the filters given. --target treats sm_90 as sm_90a, and includes entries
    with no target. --used-within takes 1h or more, and leaves out the layers.

    The JSON has `entries`, `bytes` and `left_out`, a list of `entry` and `problem`. The counts
    include shortcuts.
    """
    if "://" in file:
        raise click.UsageError("FILE is a path. `kernelcache publish` then uploads it to a URL.")
    # A layer does not note use.
    transfer = transfers.start(with_layers=not selection["used_within"])
    if age := selection["used_within"]:
        _refuse_if_layers_served(transfer.directory, time.time() - age)
    addresses = Selection(**selection).addresses(transfer)
    try:
        count = transfer.pack(file, output.progress(addresses, "Packing"))
        size = os.path.getsize(file)
    except (BadBundle, OSError) as error:
        raise output.Failure(f"cannot write the bundle {file}: {why_not(error)}.") from None
    said = f"Wrote {counted(count, 'entry')} ({output.size(size)}) to {file}."
    transfers.finish(transfer, said, {"entries": count, "bytes": size}, as_json)


def _refuse_if_layers_served(directory: Directory, since: float) -> None:
    if count := sum(event.in_layer for event in events.read(directory, since)):
        raise output.Failure(
            f"read-only layers served {counted(count, 'hit')} in that time, and --used-within "
            f"would leave their entries out. {EXACTLY}"
        )


@click.command("import")
@click.argument("file", metavar="BUNDLE")
@output.json_option
def import_(file: str, as_json: bool) -> None:
    """Merge a bundle or its URL into the cache. The status is 1 if an entry is left out.

    Entries that the cache has are kept, unless they are damaged. The JSON has `imported`, `present`
    and `left_out`, a list of `entry` and `problem`. The counts include shortcuts.
    """
    transfer, source = transfers.start(), tiers.open_bundle(file)
    transfers.warn_if_too_much(source.status.st_size, len(source))
    added = 0
    try:
        for address in output.progress(list(source), "Importing"):
            read = functools.partial(source.get, address)
            added += transfer.merge(address, read, source.size(address))
    except OSError as error:
        raise output.Failure(
            f"cannot copy from {source.name} to {transfer.directory.path} ({cause(error)})."
        ) from None
    present = len(source) - added - len(transfer.problems)
    said = f"Imported {counted(added, 'entry')} from {source.name}; {present:,} already here."
    transfers.finish(transfer, said, {"imported": added, "present": present}, as_json)


@click.command()
@click.argument("file", metavar="BUNDLE")
@click.argument("url")
@output.json_option
def publish(file: str, url: str, as_json: bool) -> None:
    """Upload a bundle to a bucket, an HTTP server or a container registry.

    URL starts with s3://, gs://, az:// or https://, or is oci://registry/repository:tag.

    The JSON has `url`, `entries`, `bytes` and `digest`.
    """
    from kernelcache._reports.forecast.label import label_of
    from kernelcache._store.network.failures import Unavailable
    from kernelcache._store.urls import upload

    if "://" not in (url := tiers.parse_source(url)):
        raise click.UsageError(f"URL must start with one of {'://, '.join(urls.SCHEMES)}://.")
    refuse_bad_variables("http_token", "remote_timeout")
    source, name = tiers.BundleTier(tiers.open_bundle(file)), urls.shown(url)
    for entry, problem in source.problems(transfers.checked_keys()).items():
        raise output.Failure(f"not publishing {source.name}: in its entry {entry}, {problem}.")
    label = label_of(header for _, header in source.headers(source.listed()) if header)
    try:
        digest = upload.publish(source.bundle, url, label, settings())
    except Unavailable as error:
        raise output.Failure(f"cannot publish to {name}: {error}.") from None
    count, size = len(source.bundle), source.bundle.status.st_size
    if as_json:
        output.print_json({"url": name, "entries": count, "bytes": size, "digest": digest})
    else:
        output.line(f"Published {counted(count, 'entry')} ({output.size(size)}) to {name}.")
        if digest:
            output.line(f"Digest: {digest}")
