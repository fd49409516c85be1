"""The cache folder.

    entries-v1/<ff>/<family>-<key>     entries; ff is the start of the family
    events-v1/<day>-<host>-<uid>.jsonl
    hashes-v1/<digest>                 memos of large files' hashes, of scans and of large folders
    bundles-v1/<digest>[.json]         copies of the layers that are URLs, and their versions
    evicted-v1                         the keys that were trimmed last
    lock                               the locks, and a running total of the folder's size

Any number of processes and hosts may use one folder at once. Files appear by rename, and
every read is verified, so readers take no lock and writers need no fsync. The methods
raise OSError; the caller decides what a failure costs.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import stat
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, BinaryIO, TypeVar

from kernelcache._host import environment
from kernelcache._model import entry as entries
from kernelcache._model.errors import BadEntry
from kernelcache._model.key import Address
from kernelcache._store.local.lock import FileLock

if TYPE_CHECKING:
    from kernelcache._model.blob import Data

ENTRIES = "entries-v1"
EVENTS = "events-v1"
HASHES = "hashes-v1"
BUNDLES = "bundles-v1"
EVICTED = "evicted-v1"
LOCK = "lock"
TEMPORARY = ".kernelcache-tmp-"

# Recency only has to order evictions, so a hit writes to the disk once an hour at most.
TOUCH_INTERVAL = 3600

_T = TypeVar("_T")

# The entry of each family that this process used last: often the nearest, and in a large
# family not among the few that we date.
last_used: dict[str, str] = {}


def event_step(max_size: int) -> int:
    """Hits take no lock, so the tally counts an event file in steps of this size, in advance."""
    return max(1, min(64 << 10, max_size // 100))


def default_path() -> str:
    """The user's own folder. Without a usable home, it is in the temporary folder."""
    variables = environment.snapshot()
    return _default_path(*map(variables.get, ("XDG_CACHE_HOME", "HOME", "TMPDIR")))


@functools.lru_cache(maxsize=4)
def _default_path(cache_home: str | None, _home: str | None, temporary: str | None) -> str:
    for base in (cache_home or "", os.path.expanduser("~/.cache")):
        if os.path.isabs(base):
            path = existing = os.path.join(base, "kernelcache")
            while not os.path.exists(existing):
                existing = os.path.dirname(existing)
            if existing == path or base == cache_home or os.access(existing, os.W_OK):
                return path
    return temporary_path(temporary)


def temporary_path(temporary: str | None) -> str:
    """This user's folder in the temporary one."""
    path = os.path.join(temporary or "/tmp", f"kernelcache-{os.geteuid()}")
    with contextlib.suppress(OSError):
        os.mkdir(path, 0o700)
    return path


def open_afresh(path: str, flags: int = os.O_RDONLY) -> int:
    """`os.open`, also for a file that another host has just made.

    NFS remembers "no such file" until it next asks the server about the folder, which may take a
    minute. Opening the folder makes it ask now.
    """
    try:
        return os.open(path, flags)
    except FileNotFoundError:
        parent, name = os.path.split(path)
        if not (parent and name):
            raise
        try:
            folder = open_afresh(parent, os.O_RDONLY | os.O_DIRECTORY)
        except PermissionError:  # a folder may let us in, and not let us list it
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path) from None
    try:
        return os.open(name, flags, dir_fd=folder)
    finally:
        os.close(folder)


class Directory:
    def __init__(self, path: str) -> None:
        self.path = path

    def distrust(self) -> str | None:
        """Why the code in this folder must not be loaded, if so."""
        try:
            status = os.stat(self.path)
        except OSError:
            return None
        if status.st_uid == os.geteuid() or not stat.S_ISDIR(status.st_mode):
            return None
        if status.st_mode & stat.S_IWOTH:
            return f"it belongs to another user (uid {status.st_uid}) and is world-writable"
        # Anyone can take this name in the temporary folder before we do.
        if os.path.basename(self.path) == f"kernelcache-{os.geteuid()}":
            return f"another user (uid {status.st_uid}) made it first"
        return None

    @staticmethod
    def relative(address: Address) -> str:
        return f"{ENTRIES}/{address.family[:2]}/{address.family}-{address.digest}"

    def get(self, address: Address, *, touch: bool = True) -> Data | None:
        """Not yet verified. A large entry stays in its file, which is kept open."""
        return self._load(self.relative(address), touch)

    def has(self, address: Address) -> bool:
        try:
            os.close(open_afresh(f"{self.path}/{self.relative(address)}", os.O_PATH))
        except OSError:
            return False
        return True

    def put(self, address: Address, data: Data) -> None:
        self.write(self.relative(address), data)

    def remove(self, address: Address) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{self.path}/{self.relative(address)}")

    def family(self, family: str) -> list[str]:
        """The file names of one family's entries."""
        try:
            folder = f"{self.path}/{ENTRIES}/{family[:2]}"
            os.close(open_afresh(folder, os.O_PATH))
            names = os.listdir(folder)
        except OSError:
            return []
        return [name for name in names if name.startswith(family)]

    def header(self, address: Address) -> entries.Header:
        """Unverified, and so only for display. It does not count as a use."""
        descriptor = os.open(f"{self.path}/{self.relative(address)}", os.O_RDONLY | os.O_NONBLOCK)
        try:
            data = os.read(descriptor, 4096)
            end = entries.header_end(data)
            if end > len(data):
                data += os.read(descriptor, end - len(data))
        finally:
            os.close(descriptor)
        return entries.parse_header(data)[0]

    def read(self, relative: str, *, touch: bool = True) -> bytes | None:
        data = self._load(relative, touch)
        return None if data is None else data[:]

    def _load(self, relative: str, touch: bool) -> Data | None:
        try:
            # Without O_NONBLOCK, a pipe in a file's place would hang the job.
            descriptor = open_afresh(f"{self.path}/{relative}", os.O_RDONLY | os.O_NONBLOCK)
        except (FileNotFoundError, NotADirectoryError):
            return None
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise BadEntry("it is not a regular file")
            entries.check_size(status.st_size)
            if touch and time.time() - status.st_mtime > TOUCH_INTERVAL:
                with contextlib.suppress(OSError):
                    os.utime(descriptor)
            if status.st_size > entries.MAX_IN_MEMORY:
                from kernelcache._model import blob

                return blob.of_file(blob.OpenFile(os.dup(descriptor)))
            data = os.read(descriptor, status.st_size)
            while len(data) < status.st_size and (more := os.read(descriptor, status.st_size)):
                data += more
            return data
        finally:
            os.close(descriptor)

    def write(self, relative: str, data: Data) -> None:
        with self.replacing(relative) as file:
            file.writelines(entries.chunks(data))

    @contextlib.contextmanager
    def replacing(self, relative: str) -> Iterator[BinaryIO]:
        """The file appears at the end of the block, and not at all if that raises."""
        folder = os.path.dirname(relative)
        temporary = os.path.join(folder, TEMPORARY + os.urandom(8).hex())
        try:
            with open(self.open(temporary, os.O_WRONLY | os.O_EXCL), "wb") as file:
                yield file
            os.replace(f"{self.path}/{temporary}", f"{self.path}/{relative}")
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(f"{self.path}/{temporary}")
            raise

    def lock(self, offset: int) -> FileLock:
        return FileLock(lambda: self.open(LOCK, os.O_RDWR), offset)

    def open(self, relative: str, flags: int) -> int:
        """Opens a file for writing, and makes it and its folders if need be."""
        return _patiently(lambda: self._open(relative, flags | os.O_NOFOLLOW | os.O_NONBLOCK))

    def _open(self, relative: str, flags: int) -> int:
        path = f"{self.path}/{relative}"
        if not flags & os.O_EXCL:
            with contextlib.suppress(FileNotFoundError):
                return os.open(path, flags)
        # Everything is as open as the folder itself, whatever this user's umask: that is how
        # a group shares it.
        try:
            mode = os.stat(self.path).st_mode
        except FileNotFoundError:
            os.makedirs(self.path, exist_ok=True)
            mode = os.stat(self.path).st_mode
        folder = self.path
        for name in relative.split("/")[:-1]:
            folder = f"{folder}/{name}"
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder, mode & 0o777)
                _widen(folder, mode & 0o2777)
        try:
            descriptor = os.open(path, flags | os.O_CREAT | os.O_EXCL, mode & 0o666)
        except FileExistsError:
            if flags & os.O_EXCL:
                raise
            return open_afresh(path, flags)
        _widen(descriptor, mode & 0o666)
        return descriptor


def _widen(path: str | int, mode: int) -> None:
    with contextlib.suppress(OSError):  # some file systems have no modes
        if stat.S_IMODE(os.stat(path).st_mode) != mode:
            os.chmod(path, mode)


_refused = False


def _patiently(attempt: Callable[[], _T]) -> _T:
    """Another member of the group may be between making a file and opening it up."""
    global _refused
    try:
        return attempt()
    except PermissionError:
        if _refused:
            raise
    _refused = True
    time.sleep(0.02)
    result = attempt()
    _refused = False
    return result
