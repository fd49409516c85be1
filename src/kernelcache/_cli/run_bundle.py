"""The bundle of `run --bundle` and `precompile --bundle`: what their processes used or made."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Container
from pathlib import Path

import click

from kernelcache._cli import output
from kernelcache._host.environment import RUN_USES
from kernelcache._host.settings.config import Settings, settings
from kernelcache._host.settings.quantities import NO_LIMIT
from kernelcache._jobs.bundle_tasks import BundleTask, Turn
from kernelcache._model.entry import SOURCES
from kernelcache._model.errors import cause
from kernelcache._model.key import Address
from kernelcache._reports.entries import tiers
from kernelcache._store import bundle
from kernelcache._store.local import uses
from kernelcache._store.local.directory import Directory
from kernelcache._store.transfer import Transfer


class Uses:
    """Collects entries in `folder`, which is new and private, for a bundle. Raises OSError."""

    def __init__(self, folder: str, path: str) -> None:
        self._folder, self._path = folder, path
        Path(folder, uses.COMPLETE).touch()
        # This may be a run inside another.
        self.variables = {RUN_USES: os.pathsep.join(filter(None, [os.getenv(RUN_USES), folder]))}
        self._task: BundleTask | None = None
        try:
            self._task = BundleTask(path, settings().job)
        except OSError as error:
            said = (
                f"cannot lock a file beside {path} ({cause(error)}), so unused entries stay in it. "
                "If several tasks run at once, give each its own bundle."
            )
            click.echo(f"kernelcache: {output.printable(said)}", err=True)

    def pack(self, succeeded: bool) -> str:
        """Updates the bundle, and says how. Raises output.Failure."""
        # Bytecode alone, as after `train.py --help`, must not replace a bundle's kernels.
        folder = tiers.FolderTier(Directory(self._folder))
        kinds = (header and header.kind for _, header in folder.headers(folder.listed()))
        has_kernel = any(kind != SOURCES for kind in kinds)
        own = {address.name for address in self._addresses()}
        try:
            with (
                self._task.turn(own, succeeded) if self._task else contextlib.nullcontext(Turn())
            ) as turn:
                may_drop = turn.may_drop and bool(has_kernel or turn.used_by_others)
                return self._pack(own, succeeded, turn._replace(may_drop=may_drop))
        except (bundle.BadBundle, OSError) as error:
            raise output.Failure(
                f"cannot write the bundle {self._path}: {bundle.why_not(error)}."
            ) from None

    def forget_bytecode(self) -> None:
        folder = tiers.FolderTier(Directory(self._folder))
        for stored, header in folder.headers(folder.listed()):
            if header and header.dsl == "bytecode":
                os.unlink(folder.path_of(stored.address))

    def give_up(self) -> None:
        """Ends this task as a failed one, and leaves the bundle as it is."""
        if self._task:
            with contextlib.suppress(OSError), self._task.turn(set(), succeeded=False):
                pass

    def _addresses(self) -> list[Address]:
        return sorted(one.address for one in tiers.FolderTier(Directory(self._folder)).listed())

    def _pack(self, own: set[str], succeeded: bool, turn: Turn) -> str:
        path = self._path
        exists = os.path.isfile(path) and os.path.getsize(path) > 0
        if not (own or succeeded or turn.former):
            raise output.Failure(f"not writing {path}: the command failed before it used a kernel.")
        if not os.path.exists(f"{self._folder}/{uses.COMPLETE}"):
            raise output.Failure(
                f"not writing {path}: some entries could not be kept in {self._folder}. "
                "Set TMPDIR to a folder that has room, and that the job leaves alone."
            )
        if exists and succeeded and not own and not turn.used_by_others:
            return f"leaving {path} as it is: the command used no kernel."
        # Most ranks end here, so that a thousand of them do not each rewrite the file.
        if exists and succeeded and not turn.may_drop and own <= turn.used_by_others:
            return f"leaving {path} as it is: other tasks have added the same entries."
        # The job has applied its own trusted keys to its entries, and later jobs will to all.
        transfer = Transfer(Settings(dir=self._folder, max_size=NO_LIMIT, max_files=NO_LIMIT))
        if exists and (turn.used_by_others or not turn.may_drop):
            try:
                _take(transfer, path, own, turn.used_by_others if turn.may_drop else None)
            except bundle.BadBundle:
                if not succeeded:  # another release may be able to read it
                    raise
        if turn.former:
            with contextlib.suppress(bundle.BadBundle):
                _take(transfer, str(turn.former), {one.name for one in self._addresses()}, None)
        count = transfer.pack(path, self._addresses())
        for address, why in transfer.problems.items():
            raise output.Failure(f"{path} lacks the entry {address.digest}: {why}.")
        size, kept = output.size(os.path.getsize(path)), count - len(own)
        earlier = f", {kept:,} of which it held before" if kept else ""
        entries = output.counted(count, "entry")
        return f"wrote {entries} ({size}, shortcuts included) to {path}{earlier}."


def _take(
    transfer: Transfer, path: str, present: Container[str], only: Container[str] | None
) -> None:
    """Copies a bundle's entries to the transfer's folder. A damaged one is no loss."""
    source = bundle.Bundle(path)
    for address in source:
        if address.name not in present and (only is None or address.name in only):
            transfer.merge(address, functools.partial(source.get, address), source.size(address))
            transfer.problems.pop(address, None)
