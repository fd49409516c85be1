"""Lets one host compile while the others wait for its entry.

A lease only saves work. Two hosts may both think that they hold one, and then both compile.
Its text is "<holder> <renewals>". Waiters watch that change, so clocks need not agree.
"""

from __future__ import annotations

import contextlib
import os
import random
import time

from kernelcache._model.key import Address
from kernelcache._store.local.lock import Got
from kernelcache._store.network.failures import Unavailable
from kernelcache._store.remote.backend import LEASE_EXPIRY, HeldLease
from kernelcache._store.remote.link import LEASE, READ, WRITE
from kernelcache._store.remote.reader import Reader

RENEW_EVERY = LEASE_EXPIRY / 4
# A holder may die. But if its successor leaves no entry either, the result is one that is not
# shared, and a fleet must not compile that one host at a time.
MAX_HOLDERS = 2
# A waiter polls less and less often: a thousand hosts may be watching one object.
FIRST_POLL, SLOWEST_POLL = 0.1, 2.0
# A lease that is this old by our clock has expired, even if the clocks disagree somewhat.
SURELY_EXPIRED = 120.0
# What a holder writes in a lease that the store will not delete.
RELEASED = "released"


class Lease:
    def __init__(self, reader: Reader, address: Address) -> None:
        self._reader, self._link, self._address = reader, reader.link, address
        self._holder, self._renewals = os.urandom(8).hex(), 0
        self.is_held = self.has_arrived = False
        self.waited: Got | None = None

    def acquire(self, timeout: float | None) -> None:
        """Returns once we hold it, the entry has arrived, or there is no point in waiting."""
        deadline, expired = time.monotonic() + (timeout or 0), None
        with contextlib.suppress(Unavailable):
            for _ in range(MAX_HOLDERS):
                if self._claim(expired) or timeout is None:
                    break
                held = self._read()
                # A claim that the library repeated has failed on its own first attempt.
                self.is_held = held is not None and held.text == self._text()
                if self.is_held or ((held is None or expired) and not self._link.allows(LEASE)):
                    break
                expired = self._watch(held, deadline) if held else None
                if self._look() or self.waited is Got.TIMED_OUT:
                    return
            # The last holder may have finished since the job looked.
            self._look()

    def _look(self) -> bool:
        self.has_arrived = self._reader.fetch(self._address, afresh=True).is_usable
        if self.has_arrived and self.waited:
            self.waited = Got.AFTER_WAITING
        return self.has_arrived

    def _claim(self, expired: HeldLease | None) -> bool:
        link, name = self._link, self._address.name
        with contextlib.suppress(Unavailable):
            self.is_held = link.call(LEASE, lambda: link.backend.claim(name, self._text(), expired))
        return self.is_held

    def _read(self) -> HeldLease | None:
        return self._link.call(READ, lambda: self._link.backend.lease(self._address.name))

    def _watch(self, held: HeldLease, deadline: float) -> HeldLease | None:
        """Until this holder is done. Returns the lease if it has expired instead."""
        holder, changed, pause = held.text.partition(" ")[0], time.monotonic(), FIRST_POLL
        while (now := time.monotonic()) - changed < LEASE_EXPIRY:
            if held.text == RELEASED or time.time() - held.written > SURELY_EXPIRED:
                break
            if now >= deadline:
                self.waited = Got.TIMED_OUT
                return None
            self.waited = Got.AFTER_WAITING
            time.sleep(min(pause * random.uniform(0.75, 1.25), deadline - now))
            pause = min(1.5 * pause, SLOWEST_POLL)
            latest = self._read()
            # A file is empty for a moment after it is made.
            holder = holder or (latest.text.partition(" ")[0] if latest else "")
            if latest is None or not latest.text.startswith(holder):
                return None
            if latest.text != held.text:
                changed = time.monotonic()
            held = latest
        return held

    def _text(self) -> str:
        return f"{self._holder} {self._renewals}"

    def renew(self) -> None:
        link = self._link
        self._renewals += 1
        with contextlib.suppress(Unavailable):
            link.call(WRITE, lambda: link.backend.renew(self._address.name, self._text()))

    def release(self) -> None:
        """Tried even during a pause, since others are waiting."""
        link, name = self._link, self._address.name
        try:
            link.once(lambda: link.backend.release(name))
        except Unavailable as error:
            outcome = "Other hosts wait until it expires."
            with contextlib.suppress(Unavailable):
                link.once(lambda: link.backend.renew(name, RELEASED))
                outcome = "Allow deleting, or old leases pile up there."
            link.warn(f"cannot delete a lease in the remote {link.name} ({error}). {outcome}")
