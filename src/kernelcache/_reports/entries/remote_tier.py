"""The remote as commands see it. Commands never fork, so they need no helper."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from kernelcache._host.settings import config
from kernelcache._model.blob import Data
from kernelcache._model.entry import Header
from kernelcache._model.errors import BadEntry
from kernelcache._model.key import Address
from kernelcache._reports import terminal, words
from kernelcache._reports.entries.tiers import Described, Stored
from kernelcache._reports.failure import Failure, refuse_bad_variables
from kernelcache._store.network.failures import Unavailable
from kernelcache._store.remote import headers
from kernelcache._store.remote.backend import PARALLEL, Listed, NoListing
from kernelcache._store.remote.link import READ, EntryFailed, Link

_T = TypeVar("_T")
_R = TypeVar("_R")

# No job waits for a command, so it gives a request this many times as long.
_PATIENCE = 3
# Headers that are asked for together.
_BATCH = 8 * PARALLEL
# A bucket takes one request for each header, and answers this many in a few seconds.
MAX_HEADERS = 2000


class RemoteTier:
    """Its methods raise Unavailable. An entry's `used` is 0 where the store does not say."""

    def __init__(self, link: Link) -> None:
        self.link, self.name = link, link.name
        self.notes_use = link.name.startswith(("file:", "redis"))

    def listed(self) -> list[Stored]:
        found = {item.address: Stored(self, *item) for item in self.link.listing()}
        return list(found.values())  # SCAN may repeat

    def headers(self, among: Sequence[Stored]) -> Iterator[Described]:
        link = self.link
        batches = [among[start : start + _BATCH] for start in range(0, len(among), _BATCH)]
        for batch in terminal.progress(batches, "Reading the remote's headers"):
            items = [Listed(stored.address, stored.size, stored.used) for stored in batch]
            starts = link.once(
                lambda items=items: headers.read_starts(link.backend, items),  # type: ignore[misc]
                link.timeout * _BATCH / PARALLEL,
            )
            for stored, start in zip(batch, starts, strict=True):
                if start or not stored.size:
                    yield stored, headers.parsed(start)

    def get(
        self,
        address: Address,
    ) -> Data | None:
        try:
            return self.link.transfer(READ, lambda: self.link.get(address))
        except EntryFailed as error:
            raise BadEntry(f"the remote did not send it ({error})") from None

    def present(self, among: Sequence[Address]) -> set[Address]:
        link = self.link
        try:
            return {stored.address for stored in self.listed()}
        except NoListing:
            has = in_parallel(lambda a: link.once(lambda: link.backend.has(a)), among, "Asking")
            return set(itertools.compress(among, has))

    def path_of(self, address: Address) -> str:
        return self.name

    def remove(self, among: Sequence[Stored]) -> None:
        link = self.link
        in_parallel(
            lambda one: link.once(lambda: link.backend.remove(one.address)), among, "Deleting"
        )

    def survey(self, matches: Callable[[str], bool], *, full: bool) -> list[Described]:
        """The entries of the functions that match, for a number of requests that is bounded.

        In a large remote, an older entry gets the function and kind of the newest in its family.
        """
        found = sorted(self.listed(), key=lambda stored: -stored.used)
        if full or len(found) <= MAX_HEADERS:
            return [one for one in self.headers(found) if matches(one[1].op if one[1] else "")]
        newest = {stored.address.family: stored for stored in reversed(found)}
        first = [stored for stored in found if newest[stored.address.family] is stored]
        read = dict(self.headers(first[:MAX_HEADERS]))

        def guess(stored: Stored) -> Header:
            like = read.get(newest[stored.address.family]) or Header(stored.address)
            return Header(stored.address, like.kind, like.op, like.dsl)

        found = [stored for stored in found if matches(guess(stored).op)]
        read.update(self.headers([stored for stored in found[:MAX_HEADERS] if stored not in read]))
        if unread := sum(stored not in read for stored in found) or len(first[MAX_HEADERS:]):
            terminal.note(
                f"kernelcache: the headers of {words.counted(unread, 'older entry')} were not "
                "read, so their details are missing. --full reads them all.",
            )
        return [(stored, read[stored] if stored in read else guess(stored)) for stored in found]


@contextlib.contextmanager
def connected(*, to_write: bool) -> Iterator[RemoteTier]:
    """Any failure of the remote ends the command."""
    refuse_bad_variables("remote", "remote_mode", "remote_timeout", "http_token")
    settings = config.settings()
    if settings.remote is None:
        raise Failure("there is no remote. Set KERNELCACHE_REMOTE, as to s3://bucket/path.")
    if to_write and settings.remote_mode == "read":
        raise Failure(f"not writing to {settings.remote}: KERNELCACHE_REMOTE_MODE is read.")
    try:
        yield RemoteTier(
            Link(settings._replace(remote_timeout=_PATIENCE * settings.remote_timeout))
        )
    except Unavailable as error:
        raise Failure(f"cannot use the remote {settings.remote}: {error}.") from None


def in_parallel(
    work: Callable[[_T], _R], items: Sequence[_T], label: str, jobs: int = PARALLEL
) -> list[_R]:
    """The first error ends it."""
    pool = ThreadPoolExecutor(jobs)
    try:
        futures = [pool.submit(work, item) for item in items]
        return [future.result() for future in terminal.progress(futures, label)]
    finally:
        pool.shutdown(cancel_futures=True)
