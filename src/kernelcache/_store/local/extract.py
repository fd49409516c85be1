"""Writes an artifact's files, for code that wants them by path.

The copies are never trusted: each is compared with the verified bytes, and replaced if it
differs. In another program's cache folder, a ledger names what is ours, and only that is trimmed.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from kernelcache._host.memory_file import memory_file
from kernelcache._host.settings.config import Settings
from kernelcache._model import pattern
from kernelcache._model.entry import chunks
from kernelcache._model.errors import BadEntry
from kernelcache._store.local.directory import TEMPORARY

if TYPE_CHECKING:
    from kernelcache._model.blob import Data

LEDGER = "kernelcache-unpacked"
# Any copy can be made again in a millisecond, so a few large models' worth is plenty.
MAX_FOLDERS = 2048
MAX_SIZE = 256 << 20
# Whoever asked for a copy opens it some time later: Inductor, once its graph is compiled.
IN_USE_FOR = 900
# A trim looks at every folder, so it follows a process's first new one and then every 64th.
_TRIM_EVERY = 64

_NAME = pattern(r"\w+")
_made = itertools.count()


def unpack(root: str, name: str, files: Mapping[str, bytes], settings: Settings) -> None:
    """Makes `root/name` hold these files. Raises OSError."""
    if not root:
        raise FileNotFoundError("it has no name")
    is_known = _note_use(root, name)  # first, so that no trim takes what we are about to check
    for file, data in files.items():
        write(f"{root}/{name}", os.path.basename(file), data)
    if is_known:
        return
    os.makedirs(f"{root}/{LEDGER}", exist_ok=True)
    os.close(os.open(f"{root}/{LEDGER}/{name}", os.O_RDONLY | os.O_CREAT, 0o666))
    if next(_made) % _TRIM_EVERY == 0:
        _trim(root, min(MAX_FOLDERS, settings.max_files), min(MAX_SIZE, settings.max_size))


def _note_use(root: str, name: str) -> bool:
    try:
        os.utime(f"{root}/{LEDGER}/{name}")
    except OSError:
        return False
    return True


def write_file(path: str | os.PathLike[str], data: bytes, mode: int = 0o666) -> None:
    """`write`, for a path that the caller trusts."""
    write(os.path.dirname(path) or ".", os.path.basename(path), data, mode)


def write(folder: str, name: str, data: Data, mode: int = 0o666) -> None:
    """Makes the file hold `data`. It appears by rename, so no reader sees half of it."""
    if name.startswith("/") or ".." in name.split("/"):
        raise BadEntry(f"the file name {name!r} leads out of its folder")
    path = f"{folder}/{name}"
    with contextlib.suppress(OSError):
        if os.stat(path).st_size == len(data):
            with open(path, "rb") as file:
                if all(file.read(len(chunk)) == chunk for chunk in chunks(data)):
                    return
    os.makedirs(os.path.dirname(path), exist_ok=True)
    temporary = f"{folder}/{TEMPORARY}{os.urandom(8).hex()}"
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as new:
            new.writelines(chunks(data))
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise


class Scratch:
    """A private folder that lasts as long as this object."""

    def __init__(self) -> None:
        import tempfile
        from multiprocessing.util import Finalize

        self.path = tempfile.mkdtemp(prefix="kernelcache-files-")
        self._descriptors: list[int] = []
        # Unlike weakref's, this one also runs in a pool's workers, and never in a forked child.
        self.remove = Finalize(self, _remove, (self.path, self._descriptors), exitpriority=0)

    def blob(self, name: str) -> Data:
        """A file in it, which is read when needed and keeps the folder alive until then."""
        from kernelcache._model.blob import Blob

        def read(at: int, size: int) -> bytes:
            with open(f"{self.path}/{name}", "rb") as file:
                file.seek(at)
                return file.read(size)

        return Blob(os.path.getsize(f"{self.path}/{name}"), read)

    def write(self, name: str, data: Data, mode: int) -> None:
        write(self.path, name, data, mode)
        if name.endswith(".so") and os.statvfs(self.path).f_flag & os.ST_NOEXEC:
            self._descriptors.append(descriptor := memory_file(data[:]))
            os.unlink(f"{self.path}/{name}")
            os.symlink(f"/proc/self/fd/{descriptor}", f"{self.path}/{name}")


def _remove(folder: str, descriptors: list[int]) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    for descriptor in descriptors:
        os.close(descriptor)


def _trim(root: str, max_folders: int, max_size: int) -> None:
    dated = []
    for name in filter(_NAME.fullmatch, os.listdir(f"{root}/{LEDGER}")):
        with contextlib.suppress(OSError):
            dated.append((os.stat(f"{root}/{LEDGER}/{name}").st_mtime, name))
    size, now = 0, time.time()
    for count, (used, name) in enumerate(sorted(dated, reverse=True), 1):
        with contextlib.suppress(OSError), os.scandir(f"{root}/{name}") as items:
            size += sum(item.stat().st_size for item in items)
        if (count > max_folders or size > max_size) and now - used > IN_USE_FOR:
            shutil.rmtree(f"{root}/{name}", ignore_errors=True)
            with contextlib.suppress(OSError):
                os.unlink(f"{root}/{LEDGER}/{name}")
