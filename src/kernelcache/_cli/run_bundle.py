"""The bundle of `run --bundle` and `precompile --bundle`: what their processes used or made."""

from __future__ import annotations

import os
from pathlib import Path

from kernelcache._cli import output
from kernelcache._host.environment import RUN_USES
from kernelcache._host.settings.config import settings
from kernelcache._model.key import Address
from kernelcache._reports.entries import tiers
from kernelcache._store import bundle
from kernelcache._store.local import uses
from kernelcache._store.local.directory import Directory
from kernelcache._store.transfer import Transfer


class Uses:
    """`folder` is new and private. Raises OSError."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        Path(folder, uses.COMPLETE).touch()
        # This may be a run inside another.
        self.variables = {RUN_USES: os.pathsep.join(filter(None, [os.getenv(RUN_USES), folder]))}

    def addresses(self) -> list[Address]:
        return sorted(one.address for one in tiers.FolderTier(Directory(self._folder)).listed())

    def is_complete(self) -> bool:
        return os.path.exists(f"{self._folder}/{uses.COMPLETE}")

    def pack(self, path: str) -> str:
        """Says what it wrote. Raises output.Failure."""
        if not self.is_complete():
            raise output.Failure(
                f"not writing {path}: some entries could not be kept in {self._folder}. "
                "Set TMPDIR to a folder that has room, and that the job leaves alone."
            )
        # The job has applied its own trusted keys to each of them.
        transfer = Transfer(settings()._replace(dir=self._folder, trusted_keys=()))
        try:
            count, size = transfer.pack(path, self.addresses()), os.path.getsize(path)
        except (bundle.BadBundle, OSError) as error:
            raise output.Failure(
                f"cannot write the bundle {path}: {bundle.why_not(error)}."
            ) from None
        for address, why in transfer.problems.items():
            raise output.Failure(f"{path} lacks the entry {address.digest}: {why}.")
        return (
            f"{output.counted(count, 'entry')} ({output.size(size)}) to {output.printable(path)}."
        )
