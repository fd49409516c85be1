"""The remote as a job sees it.

The job never talks to the remote itself. At its first local miss it starts a remote helper,
and asks that. So the job has no network library, and no thread of ours, to break when it forks;
uploads outlive `os._exit`; and a lease is renewed while a compiler holds the GIL.

Each request has a socket of its own, handed over through one control socket. Threads and forked
children therefore share a helper with no lock, and a lease ends when its socket closes.
"""

from __future__ import annotations

import atexit
import contextlib
import io
import os
import socket
import struct
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator

from kernelcache._host.messages import warn_once
from kernelcache._host.settings.config import Settings
from kernelcache._model.blob import Data
from kernelcache._model.errors import BadEntry, cause
from kernelcache._model.key import Address
from kernelcache._store import detached
from kernelcache._store.detached import START_TIMEOUT
from kernelcache._store.local import spool
from kernelcache._store.local.lock import Got
from kernelcache._store.remote import wire
from kernelcache._store.tiers import Refused

RESTART_AFTER = 60.0
# While the remote is paused, even asking the helper about it is a waste.
QUIET_FOR = 1.0
# The longest that uploads delay an exit. The helper then goes on by itself.
MAX_FLUSH = 10.0

_MAX_ANNOUNCED = 1 << 16
_PASSED = ("dir", "max_size", "max_files", "remote_mode", "remote_timeout", "trusted_keys")

_remotes: weakref.WeakValueDictionary[object, Remote] = weakref.WeakValueDictionary()
_connections: set[socket.socket] = set()
_starting = threading.RLock()
_flushes_for = 0  # the process whose multiprocessing knows of `_flush`


def remote_of(settings: Settings) -> Remote:
    """`settings.dir` and `settings.remote` are set."""
    key = (
        settings.remote,
        settings.lock_timeout,
        settings.http_token,
        *(getattr(settings, name) for name in _PASSED),
    )
    return _remotes.setdefault(key, Remote(settings))


class _Helper:
    """A running helper. It ends when the job and its forked children have all let go."""

    _inode: int | None = None

    def __init__(self, settings: Settings) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._control.settimeout(START_TIMEOUT)
        self._inode = os.fstat(self._control.fileno()).st_ino
        with theirs:
            detached.start(
                "kernelcache._store.remote.helper", "kernelcache-courier", theirs.fileno()
            )
        given = {name: getattr(settings, name) for name in _PASSED}
        secrets = {"remote": settings.remote, "http_token": settings.http_token}
        with self.connect(START_TIMEOUT) as connection:
            wire.send(connection, given | {name: s and s.text for name, s in secrets.items()})
            self.problem = str(wire.receive(connection)[0]["problem"])

    def _is_ours(self, fstat: Callable[[int], os.stat_result] = os.fstat) -> bool:
        """A daemon closes all descriptors, and their numbers are then used again."""
        try:
            return fstat(self._control.fileno()).st_ino == self._inode
        except OSError:
            return False

    def connect(self, timeout: float) -> socket.socket:
        if not self._is_ours():
            raise ConnectionError("its socket was closed")
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                handed = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", theirs.fileno()))
                self._control.sendmsg([b"."], [handed], socket.MSG_NOSIGNAL)
            except BaseException:
                ours.close()
                raise
        ours.settimeout(timeout)
        return ours

    def announced(self) -> Iterator[str]:
        """The names of entries that it has fetched unasked, or is about to."""
        with contextlib.suppress(OSError):  # there is nothing more to read
            while self._is_ours() and (names := os.read(self._control.fileno(), _MAX_ANNOUNCED)):
                yield from names.decode().split()

    def __del__(self) -> None:
        if self._inode is None:
            return
        if self._is_ours():
            self._control.close()
        else:
            self._control.detach()


class Remote:
    """No method fails or blocks for long: a remote in trouble is one that has no entries."""

    def __init__(self, settings: Settings) -> None:
        self.name = str(settings.remote)
        self.trouble = self.failure = ""
        self._settings = settings
        self._helper: _Helper | None = None
        self._start_after = self._quiet_until = 0.0
        self._brought: set[str] = set()
        self._too_slow: set[str] = set()
        self._is_flushed = False

    def get(self, address: Address) -> Data | None:
        """Not yet verified. The helper has left a copy in the cache folder. Raises Refused."""
        reply, data = self._ask("get", address)
        self.has_brought(address)  # this is its first use
        if reply.get("damage"):
            self.warn(f"an entry in {self.name} is damaged ({reply['damage']}). It is not used.")
            raise Refused(f"the entry in {self.name} is damaged ({reply['damage']})")
        if failed := reply.get("failed"):
            self.warn(f"an entry in {self.name} could not be read ({failed}). It is compiled.")
            raise Refused(f"the entry in {self.name} could not be read ({failed})")
        return data or None

    def has_brought(self, address: Address) -> bool:
        """Whether this is the first use of a local entry that the helper fetched unasked."""
        if (helper := self._helper) is not None:
            self._brought.update(helper.announced())
        is_first = address.name in self._brought
        self._brought.discard(address.name)
        return is_first

    def similar(self, address: Address) -> list[bytes]:
        """Entries of the same function: whole with trusted keys, and otherwise their headers."""
        reply, data = self._ask("similar", address)
        return list(map(io.BytesIO(data[:]).read, reply.get("sizes", ())))

    def family(self, family: str) -> list[str]:
        """The names of its newest entries."""
        return self._ask("family", Address(family, ""))[1][:].decode().split()

    def put(self, address: Address, data: Data, *, replace: bool) -> None:
        """Returns once the helper has the bytes."""
        global _flushes_for
        self._is_flushed = False
        workers = sys.modules.get("multiprocessing.util")
        if workers is not None and _flushes_for != os.getpid():  # its workers skip atexit
            _flushes_for = os.getpid()
            workers.Finalize(None, _flush, exitpriority=0)
        if not isinstance(data, bytes) and data.file is None:
            try:
                data = spool.to_file(data.chunks(), self._settings.dir or "")
            except (OSError, BadEntry) as error:
                self.warn(f"a large entry is not uploaded to {self.name} ({cause(error)}).")
                return
        self._ask("put", address, data, replace=replace)

    def remove(self, address: Address) -> None:
        self._ask("remove", address)

    @contextlib.contextmanager
    def lease(self, address: Address, timeout: float | None) -> Iterator[Got | None]:
        """Yields how a wait for another host ended, if there was one. None never waits."""
        request = {"op": "lease", "address": address.name, "timeout": timeout}
        with self._exchange(request, b"", timeout or 0) as (connection, reply, _):
            try:
                yield Got[reply["waited"]] if reply.get("waited") else None
            finally:
                if connection is not None and reply.get("held"):
                    # Once this is answered, a flush knows that the lease is to be released.
                    with contextlib.suppress(OSError):
                        wire.send(connection, {})
                        wire.receive(connection)

    def flush(self) -> None:
        if self._helper is not None and not self._is_flushed:
            self._is_flushed = True
            with self._exchange({"op": "flush", "timeout": MAX_FLUSH}, b"", MAX_FLUSH) as answer:
                if answer[1].get("left"):
                    self.warn(
                        f"not waiting any longer for {self.name}. Uploads go on in the "
                        "background for a while; `kernelcache push` makes up for lost ones."
                    )

    def warn(self, message: str) -> None:
        warn_once(("remote", self.name), message)

    def _ask(
        self, op: str, address: Address, data: Data = b"", **more: object
    ) -> tuple[wire.Message, Data]:
        with self._exchange({"op": op, "address": address.name, **more}, data, 0) as answer:
            return answer[1:]

    @contextlib.contextmanager
    def _exchange(
        self, request: wire.Message, data: Data, wait: float
    ) -> Iterator[tuple[socket.socket | None, wire.Message, Data]]:
        """The helper keeps the time limits. Ours only guards against a helper that has frozen."""
        connection = None
        answer: Data = b""
        is_wanted = request.get("address") not in self._too_slow
        reply: wire.Message = {}
        try:
            try:
                if request["op"] in ("put", "flush") or (
                    is_wanted and time.monotonic() >= self._quiet_until
                ):
                    patience = min(wait, 1e8) + 4 * self._settings.remote_timeout + 2
                    connection = self._connect(patience)
                if connection is not None:
                    _connections.add(connection)
                    wire.send(connection, request, data)
                    reply, answer = self._await(connection, request, patience)
                if reply:
                    self.trouble, self.failure = reply["trouble"], reply["failure"]
                    self._quiet_until = time.monotonic() + QUIET_FOR if self.trouble else 0.0
            except OSError as error:
                self._give_up(f"its helper process failed ({cause(error)})", RESTART_AFTER)
            if reply.get("warning"):
                self.warn(reply["warning"])
            yield connection, reply, answer
        finally:
            if connection is not None:
                _connections.discard(connection)
                connection.close()

    def _await(
        self, connection: socket.socket, request: wire.Message, patience: float
    ) -> tuple[wire.Message, Data]:
        """A download that trickles gets as long as another process's compile would."""
        end = time.monotonic() + patience + self._settings.lock_timeout
        while (answer := wire.receive(connection))[0].get("busy"):
            if time.monotonic() > end:
                self._too_slow.add(request["address"])
                self.warn(
                    f"not waiting any longer for an entry from {self.name} "
                    "(KERNELCACHE_LOCK_TIMEOUT). It is compiled instead."
                )
                return {}, b""
        return answer

    def _connect(self, timeout: float) -> socket.socket | None:
        helper = self._helper
        if helper is not None:
            with contextlib.suppress(ConnectionError):  # it was killed while idle
                return helper.connect(timeout)
        with _starting:
            if self._helper is helper:
                self._helper = None
                if time.monotonic() >= self._start_after:
                    started = _Helper(self._settings)
                    if started.problem:
                        self._give_up(started.problem, float("inf"))
                    else:
                        self._helper = started
            helper = self._helper
        return helper.connect(timeout) if helper else None

    def _give_up(self, why: str, pause: float) -> None:
        self._helper, self._start_after = None, time.monotonic() + pause
        self.trouble, self.failure = f"{self.name} was not asked", f"cannot use {self.name} ({why})"
        self.warn(f"not using the remote {self.name}: {why}. Kernels are compiled instead.")


@atexit.register
def _flush() -> None:
    for remote in list(_remotes.values()):
        remote.flush()


def _forget_in_child() -> None:
    global _starting
    _starting = threading.RLock()
    while _connections:  # or a child would keep the lease of a parent that was killed
        _connections.pop().close()


os.register_at_fork(after_in_child=_forget_in_child)
