"""This host's copies of the layers that are URLs, as a job sees them.

The job downloads nothing itself. It starts `download` in a process of its own, as early as it can,
and waits for the copy only when a lookup needs it. A note beside the copy says what the server
last answered, so that one request serves all the ranks of a host.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import socket
import time
from typing import NamedTuple

from kernelcache._host import environment
from kernelcache._host.messages import warn_once
from kernelcache._host.settings import Settings, config, urls
from kernelcache._model.errors import BadEntry
from kernelcache._model.key import digest, to_json
from kernelcache._store import detached
from kernelcache._store.bundle import BadBundle, Bundle, why_not
from kernelcache._store.local.directory import BUNDLES, Directory, default_path, temporary_path

# A rank that comes this many seconds after a failed download tries again.
RETRY_AFTER = 60.0

_opened: dict[tuple[object, ...], Bundle | str] = {}
_begun: set[str] = set()


class WantedCopy(NamedTuple):
    """What the server has said since the time `since` need not be asked again."""

    url: str
    folder: str
    since: float
    token: str | None
    checks_signatures: bool
    timeout: float
    max_size: int
    max_files: int
    pid: int

    @classmethod
    def of(cls, url: str, now: Settings, since: float) -> WantedCopy:
        """Raises BadBundle."""
        token = now.http_token.text if now.http_token else None
        limits = (now.remote_timeout, now.max_size, now.max_files)
        return cls(url, _folder(now), since, token, bool(now.trusted_keys), *limits, os.getpid())

    @property
    def relative(self) -> str:
        """With trusted keys a copy may have come over plain HTTP, so it serves only such jobs."""
        return f"{BUNDLES}/{digest(to_json([self.url, self.checks_signatures]))}"

    @property
    def path(self) -> str:
        return f"{self.folder}/{self.relative}"

    @property
    def asker(self) -> str:
        """Another user, token or limit may succeed where this one has failed."""
        return digest(to_json([self.url, os.geteuid(), self.token, self.max_size, self.timeout]))


class Note(NamedTuple):
    """`version` is the server's name for the copy that has this `inode`."""

    checked: float = 0.0
    version: str = ""
    inode: int = 0
    is_usable: bool = False
    problem: str = ""
    asker: str = ""


def _folder(now: Settings) -> str:
    """A job that only reads layers needs no writable cache folder, but a download needs room."""
    path = existing = now.dir or default_path()
    while not os.path.exists(existing):
        existing = os.path.dirname(existing)
    if not (os.path.isdir(existing) and os.access(existing, os.W_OK)):
        path = temporary_path(environment.snapshot().get("TMPDIR"))
    if distrust := Directory(path).distrust():
        raise BadBundle(f"its copy would go in {path}, but {distrust}")
    return path


def read_note(request: WantedCopy) -> Note:
    with contextlib.suppress(OSError, BadEntry, ValueError, TypeError, RecursionError):
        note = Note(*json.loads(Directory(request.folder).read(f"{request.relative}.json") or b""))
        if list(map(type, note)) == list(map(type, Note())):
            return note
    return Note()


def is_current(note: Note, request: WantedCopy) -> bool:
    age = time.time() - note.checked
    if note.checked < request.since or age < 0:
        return False
    if note.problem and (age > RETRY_AFTER or note.asker != request.asker):
        return False
    return not note.is_usable or os.path.exists(request.path)


def forget(copy: Bundle) -> None:
    """The next job downloads it again, since it may have been damaged on the way or on our disk."""
    with contextlib.suppress(OSError):
        os.unlink(f"{copy.path}.json")


def opened(request: WantedCopy, note: Note) -> Bundle:
    """Raises BadBundle or OSError."""
    name = urls.shown(request.url)
    if not note.is_usable:
        raise BadBundle(note.problem)
    copy = Bundle(request.path, name)
    if note.problem:
        warn_once(("layer", name), f"cannot update {name}: {note.problem}. Using this host's copy.")
    return copy


@functools.cache
def _job_started() -> float:
    """The ranks of a job start together, and an answer that came later is new enough for all."""
    with contextlib.suppress(KeyError, ValueError):
        return float(os.environ[environment.RUN_STARTED])
    with contextlib.suppress(OSError, LookupError, ValueError):
        age = environment.process_age() - 1 / os.sysconf("SC_CLK_TCK")
        return time.time() - max(age, 0)
    return time.time()


def _start(request: WantedCopy) -> socket.socket:
    """The download answers on this socket, and goes on if it is closed. Raises OSError."""
    ours, theirs = socket.socketpair()
    try:
        with theirs:
            ours.sendall(f"{json.dumps(request)}\n".encode(), socket.MSG_NOSIGNAL)
            # It may outlive the job, and must not keep a pipe of the job's open.
            terminal = 2 if os.isatty(2) else None
            module = "kernelcache._store.urls.download"
            detached.start(module, "kernelcache-download", theirs.fileno(), terminal)
    except BaseException:
        ours.close()
        raise
    return ours


def begin(now: Settings) -> dict[str, str]:
    """Starts the downloads. Returns variables that tell the job's other processes so."""
    for url in (one for one in now.read_only if "://" in one and one not in _begun):
        _begun.add(url)
        with contextlib.suppress(BadBundle, OSError):  # the first lookup tries again, and warns
            request = WantedCopy.of(url, now, _job_started())
            if not (now.disable or is_current(read_note(request), request)):
                _start(request).close()
    return {environment.RUN_STARTED: repr(_job_started())}


def begin_unless_run_has() -> None:
    """For a job that turns the cache on by itself, and goes on to import its libraries."""
    if environment.RUN_STARTED not in os.environ:
        begin(config.settings())


def _awaited(request: WantedCopy, patience: float) -> Note:
    with _start(request) as connection, connection.makefile("rb") as answers:
        connection.settimeout(min(patience, 1e8))
        try:
            return Note(*json.loads(answers.readline()))
        except TimeoutError:
            problem = f"it has not arrived in {patience:.0f} s (KERNELCACHE_LOCK_TIMEOUT)"
        except (ValueError, ConnectionError):
            problem = "the process that downloads it has ended"
    return Note(is_usable=os.path.exists(request.path), problem=problem)


def for_job(url: str, now: Settings) -> Bundle:
    """A process keeps what it first got. Raises BadBundle."""
    key = (url, now.dir, now.http_token, bool(now.trusted_keys))
    if key not in _opened:
        try:
            request = WantedCopy.of(url, now, _job_started())
            note = read_note(request)
            if not is_current(note, request):
                note = _awaited(request, now.lock_timeout + detached.START_TIMEOUT)
            _opened[key] = opened(request, note)
        except (BadBundle, OSError) as error:
            _opened[key] = why_not(error)
    if isinstance(copy := _opened[key], str):
        raise BadBundle(copy)
    return copy
