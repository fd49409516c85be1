"""The process that talks to the remote for a job. `client` says why there is one."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
from collections.abc import Iterator
from typing import NoReturn

from kernelcache._host.settings import Settings, parse_remote, parse_token
from kernelcache._model.blob import Data
from kernelcache._model.errors import BadEntry
from kernelcache._model.key import Address
from kernelcache._store.network.failures import Unavailable
from kernelcache._store.network.watch import LAST_RESORT, in_background
from kernelcache._store.remote import wire
from kernelcache._store.remote.ahead import Ahead
from kernelcache._store.remote.lease import RENEW_EVERY, Lease
from kernelcache._store.remote.link import READ, WRITE, Link
from kernelcache._store.remote.reader import Reader
from kernelcache._store.remote.similar import Similar
from kernelcache._store.remote.uploads import Uploads

# How long its last try may take, for a job that has ended while the remote was paused.
MAX_LAST_TRY = 60.0
# So often it tells a waiting job that it is still at work.
BUSY_EVERY = 0.5


class Helper:
    def __init__(self, settings: Settings, control: socket.socket) -> None:
        self._control = control
        self._link = Link(settings)
        self._reader = Reader(self._link, settings)
        self._ahead = Ahead(self._reader, settings, self._announce)
        self._similar = Similar(self._reader)
        self._uploads = Uploads(self._link)
        self._held: set[Lease] = set()
        self._ending: set[Lease] = set()
        self._waiting: set[socket.socket] = set()
        self._guard = threading.Lock()
        in_background(self._tell_those_waiting)

    def _tell_those_waiting(self) -> None:
        while True:
            time.sleep(BUSY_EVERY)
            with self._guard:
                for connection in self._waiting:
                    with contextlib.suppress(OSError):
                        wire.send(connection, {"busy": True})

    @contextlib.contextmanager
    def _busy(self, connection: socket.socket) -> Iterator[None]:
        """A job takes a silent helper for frozen, and a download may be long."""
        with self._guard:
            self._waiting.add(connection)
        try:
            yield
        finally:
            with self._guard:
                self._waiting.remove(connection)

    def serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):  # the job has ended
            request, data = wire.receive(connection)
            if request["op"] == "flush":
                self._reply(connection, {"left": not self._flush(request["timeout"])})
                return
            address = Address(*request["address"].split("-"))
            if request["op"] == "lease":
                self._lease(connection, address, request["timeout"])
                return
            try:
                with self._busy(connection):
                    answer = self._answer(request, address, data)
            except (Unavailable, BadEntry):
                answer = {}, b""
            self._reply(connection, *answer)

    def _announce(self, addresses: list[Address]) -> None:
        """The job will find these in its folder, and should count them as remote hits."""
        if addresses:
            with contextlib.suppress(OSError):
                names = " ".join(address.name for address in addresses).encode()
                self._control.send(names, socket.MSG_DONTWAIT)

    def _reply(self, connection: socket.socket, reply: wire.Message, data: Data = b"") -> None:
        link = self._link
        state = {"warning": link.warning, "trouble": link.trouble, "failure": link.failure}
        wire.send(connection, reply | state, data)

    def _answer(
        self, request: wire.Message, address: Address, data: Data
    ) -> tuple[wire.Message, Data]:
        reader, link, entry = self._reader, self._link, None
        reply: wire.Message = {}
        match request["op"]:
            case "get":
                answer = reader.fetch(address)
                reply, entry = {"damage": answer.damage, "failed": answer.failure}, answer.entry
                if entry and answer.is_usable and answer.was_downloaded:
                    self._ahead.note_hit(entry)
            case "similar":
                found = self._similar.to(address)
                return {"sizes": list(map(len, found))}, b"".join(found)
            case "family":
                page = link.call(READ, lambda: next(link.backend.pages(address.family), []))
                page.sort(key=lambda item: -item.written)
                return reply, " ".join(item.address.name for item in page).encode()
            case "put":
                reader.forget(address)
                repairs = address in reader.downloaded  # and yet the job compiled it
                self._uploads.add(address, data, replace=request["replace"] or repairs)
            case "remove":
                reader.forget(address)
                link.call(WRITE, lambda: link.backend.remove(address))
        return reply, entry.data if entry else b""

    def _lease(self, connection: socket.socket, address: Address, timeout: float | None) -> None:
        """Held until the job says so or dies, and until what it stored is uploaded."""
        lease = Lease(self._reader, address)
        with self._busy(connection):
            lease.acquire(timeout)
        if lease.has_arrived:
            self._announce([address])
        reply = {"held": lease.is_held, "waited": lease.waited and lease.waited.name}
        if not lease.is_held:
            self._reply(connection, reply)
            return
        self._held.add(lease)
        try:
            with contextlib.suppress(OSError):
                self._reply(connection, reply)
                connection.settimeout(RENEW_EVERY)
                while not _has_spoken(connection):
                    lease.renew()
                self._ending.add(lease)
                wire.send(connection, {})
            while not self._uploads.wait(RENEW_EVERY, address):
                lease.renew()
            lease.release()
        finally:
            self._held.discard(lease)
            self._ending.discard(lease)

    def _flush(self, timeout: float) -> bool:
        """A remote that falls silent is paused, which ends the wait early."""
        end = time.monotonic() + timeout
        if not self._uploads.wait(timeout):
            return False
        end = min(end, time.monotonic() + 2 * self._link.timeout)
        while self._ending and self._link.allows(WRITE) and time.monotonic() < end:
            time.sleep(0.002)
        return True

    def finish(self) -> None:
        """Uploads that are moving go on, however long the job has been gone."""
        self._uploads.wait(LAST_RESORT)
        ending = threading.Thread(target=self._end, daemon=True)
        ending.start()
        ending.join(MAX_LAST_TRY)

    def _end(self) -> None:
        self._uploads.last_try()
        while self._held:
            time.sleep(0.01)


def _has_spoken(connection: socket.socket) -> bool:
    try:
        connection.recv(64)
    except TimeoutError:
        return False
    return True


def _accept(control: socket.socket) -> socket.socket | None:
    """None once the job and all its forks have ended."""
    while True:
        try:
            message, descriptors, _, _ = socket.recv_fds(control, 1, 1)
        except ConnectionResetError:  # it left an announcement unread
            continue
        if not message:
            return None
        if descriptors:  # there is none if we have too many open
            connection = socket.socket(fileno=descriptors[0])
            connection.setblocking(True)
            return connection


def _start(connection: socket.socket, control: socket.socket) -> Helper | None:
    given, _ = wire.receive(connection)
    given |= {"remote": parse_remote(given["remote"]), "trusted_keys": tuple(given["trusted_keys"])}
    given["http_token"] = given["http_token"] and parse_token(given["http_token"])
    try:
        helper, problem = Helper(Settings(**given), control), ""
    except Unavailable as error:
        helper, problem = None, str(error)
    wire.send(connection, {"problem": problem})
    connection.close()
    return helper


def main() -> NoReturn:
    try:
        control = socket.socket(fileno=0)
        control.setblocking(True)
        first = _accept(control)
        helper = _start(first, control) if first else None
        if helper is not None:
            while connection := _accept(control):
                in_background(helper.serve, connection)
            helper.finish()
    finally:
        os._exit(0)  # requests that hang must not keep it alive
