"""`bundle` and `import`, and what all commands that move entries have in common."""

from __future__ import annotations

import functools
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import click

from kernelcache import _config, _settings
from kernelcache._cli import folder, options, output
from kernelcache._cli.output import counted
from kernelcache._core.entry import SOURCES, Entry, Header
from kernelcache._core.errors import BadEntry
from kernelcache._core.key import Address
from kernelcache._runtime import libraries
from kernelcache._runtime.messages import cause
from kernelcache._store import signing
from kernelcache._store.bundle import BadBundle, Bundle, why_not
from kernelcache._store.transfer import Transfer, with_companions

_F = TypeVar("_F", bound=Callable[..., Any])
_MAX_PROBLEMS_SHOWN = 10


def _dsl(name: str) -> str:
    name = name.lower().replace("-", "_")
    return libraries.ALIASES.get(name, name)


def _architecture(target: str) -> str:
    """Each DSL has its own spelling, and sm_90a runs where sm_90 does."""
    try:
        target = _settings.parse_target(target)
    except ValueError:
        return target
    return target.rstrip("af") if target.startswith("sm_") else target


class Selection(NamedTuple):
    """An entry must meet each option that is given, by any of its values."""

    names: tuple[str, ...]
    dsls: tuple[str, ...]
    targets: tuple[str, ...]
    used_within: float | None

    def addresses(self, transfer: Transfer) -> list[Address]:
        files = folder.entry_files(transfer.directory)
        matchers = list(map(options.matcher, self.names))
        dsls, targets = set(map(_dsl, self.dsls)), set(map(_architecture, self.targets))
        is_everything = self == ((), (), (), None)
        headers, chosen = {}, []
        for file, header in folder.headers(transfer.directory, files):
            address = folder.address_of(file)
            if header is None:
                if is_everything:
                    transfer.problems[address] = "it is damaged: its header cannot be read"
                continue
            headers[address] = header
            target = {**header.notes, **header.parts}.get("target")
            if (
                # A list of sources has no DSL, and goes where its entries go.
                (header.kind != SOURCES or header.dsl)
                and (not matchers or any(matches(header.op) for matches in matchers))
                and (not dsls or _dsl(header.dsl) in dsls)
                # A tuning result may name only the GPU's model.
                and (not targets or target is None or _architecture(target) in targets)
                and (self.used_within is None or time.time() - file.used <= self.used_within)
            ):
                chosen.append(address)
        if not chosen and not is_everything:
            present = {header.dsl for header in headers.values()}
            present |= {header.parts.get("target", "") for header in headers.values()}
            raise output.Failure(
                f"no entry in {transfer.directory.path} matches. `kernelcache ls` lists them. "
                f"Their DSLs and targets: {', '.join(sorted(filter(None, present))) or 'none'}."
            )
        return with_companions(chosen, headers)


def selection_options(command: _F) -> _F:
    """Adds the fields of Selection as parameters."""
    for add in (
        click.option("--used-within", type=options.AGE, help="Only what was used lately, as 7d."),
        click.option("--target", "targets", multiple=True, help="Only for this GPU, as sm_90a."),
        click.option("--dsl", "dsls", multiple=True, help="Only of this DSL, as triton."),
        click.argument("names", nargs=-1, metavar="[NAME]..."),
    ):
        command = add(command)
    return command


def checked_keys() -> signing.Keys:
    """Fails where a job would only warn: a command has nothing else to do."""
    settings = _config.settings()
    if problem := _config.bad_variables().get("KERNELCACHE_TRUSTED_KEYS"):
        raise output.Failure(problem)
    try:
        if settings.trusted_keys:
            signing.verifiers(settings.trusted_keys)
    except signing.KeyProblem as error:
        raise output.Failure(f"{error}.") from None
    return signing.Keys(settings)


def start_transfer() -> Transfer:
    checked_keys()
    directory = folder.current()
    if distrust := directory.distrust():
        raise output.Failure(f"not using {directory.path}: {distrust}. Set KERNELCACHE_DIR.")
    return Transfer(_config.settings())


def finish(transfer: Transfer, said: str, figures: dict[str, int], as_json: bool) -> None:
    """The status is 1 if an entry was left out."""
    problems = {address.digest: why for address, why in sorted(transfer.problems.items())}
    if as_json:
        left_out = [{"entry": entry, "problem": why} for entry, why in problems.items()]
        output.print_json({**figures, "left_out": left_out})
    else:
        output.line(said)
        if problems:
            output.line((f"Left out {counted(len(problems), 'entry')}:", "red"))
            output.table((), list(problems.items())[:_MAX_PROBLEMS_SHOWN])
    if problems:
        sys.exit(1)


def warn_if_too_much(size: int, count: int) -> None:
    settings = _config.settings()
    if size > settings.max_size or count > settings.max_files:
        click.echo(
            f"kernelcache: {counted(count, 'entry')} ({output.size(size)}) exceed the cache's "
            "limits, so some are trimmed. Raise KERNELCACHE_MAX_SIZE or KERNELCACHE_MAX_FILES.",
            err=True,
        )


def opened(path: str) -> Bundle:
    try:
        return Bundle(path)
    except (BadBundle, OSError) as error:
        raise output.Failure(f"cannot read the bundle {path}: {why_not(error)}.") from None


def headers_in(source: Bundle) -> Iterator[tuple[Address, Header | None]]:
    """None for an entry that is damaged."""
    for address in output.progress(list(source), "Reading entries"):
        try:
            yield address, Entry(source.get(address) or b"", address).header
        except (BadEntry, OSError):
            yield address, None


@click.command()
@click.argument("file", type=click.Path(dir_okay=False))
@selection_options
@output.json_option
def bundle(file: str, as_json: bool, **selection: Any) -> None:
    """Write the cache, or a part of it, to one file.

    NAME is a part of a function's name, or a pattern. Shortcuts go with their entries.
    """
    transfer = start_transfer()
    addresses = Selection(**selection).addresses(transfer)
    try:
        count = transfer.pack(file, output.progress(addresses, "Packing"))
        size = os.path.getsize(file)
    except (BadBundle, OSError) as error:
        raise output.Failure(f"cannot write the bundle {file}: {why_not(error)}.") from None
    said = f"Wrote {counted(count, 'entry')} ({output.size(size)}) to {file}."
    finish(transfer, said, {"entries": count, "bytes": size}, as_json)


@click.command("import")
@click.argument("file", type=click.Path())
@output.json_option
def import_(file: str, as_json: bool) -> None:
    """Merge a bundle into the cache. The status is 1 if an entry is left out."""
    transfer, source = start_transfer(), opened(file)
    warn_if_too_much(source.status.st_size, len(source))
    added = 0
    try:
        for address in output.progress(list(source), "Importing"):
            read = functools.partial(source.get, address)
            added += transfer.merge(address, read, source.size(address))
    except OSError as error:
        raise output.Failure(
            f"cannot copy from {file} to {transfer.directory.path} ({cause(error)})."
        ) from None
    present = len(source) - added - len(transfer.problems)
    said = f"Imported {counted(added, 'entry')} from {file}; {present:,} already here."
    finish(transfer, said, {"imported": added, "present": present}, as_json)
