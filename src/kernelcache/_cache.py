"""The path from a key to a result: look, lock, look again, compile, store.

The decorator and every adapter come through `fetch`. None locks, stores or reports by itself.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeVar

from kernelcache import _reasons
from kernelcache._core import entry as entries
from kernelcache._core import explain
from kernelcache._core.entry import Entry
from kernelcache._core.errors import BadEntry
from kernelcache._core.event import Outcome
from kernelcache._core.key import Key
from kernelcache._core.redact import shortened
from kernelcache._lookup import Lookup
from kernelcache._runtime import environment
from kernelcache._runtime.messages import cause, warn_once
from kernelcache._store import evicted, neighbours
from kernelcache._store.lock import Got
from kernelcache._store.tiers import Refused, Store

_T = TypeVar("_T")

DISABLED = "the disk cache is off"


class Record(NamedTuple):
    """What to store for a result. `deflate` names the payloads that a hit seldom reads."""

    codec: str
    payloads: Mapping[str, bytes]
    meta: Mapping[str, Any] = {}
    deflate: Collection[str] = ()
    kind: str = entries.RESULT


class Miss(Exception):
    """No entry serves the key. The text says why, if that is already known."""


def find(lookup: Lookup, key: Key, load: Callable[[Entry], _T]) -> _T:
    """Takes no lock. Raises Miss."""
    store = lookup.store
    if store is None:
        raise Miss(DISABLED if lookup.settings.disable else "the cache folder is not trusted")
    if lookup.settings.recompile:
        raise Miss("KERNELCACHE_RECOMPILE is set")
    started, earlier = time.perf_counter(), lookup.entry
    try:
        found = store.get(key.address)
        if found is None:
            raise Miss
        lookup.entry = key.address.digest
        result = load(found.entry)
    except Miss:
        lookup.entry = earlier
        raise
    except Refused as refusal:
        raise Miss(str(refusal)) from None
    except BadEntry as error:
        store.warn(
            f"an entry of {lookup.op} in {store.directory.path} is damaged ({error}). Replacing it."
        )
        raise Miss(f"the entry was damaged ({error})") from None
    except Exception as error:
        store.warn(f"an entry of {lookup.op} does not load ({cause(error)}). Replacing it.")
        raise Miss(f"the entry did not load ({cause(error)})") from None
    lookup.ms["load"] += (time.perf_counter() - started) * 1e3
    lookup.found_ms += found.entry.header.cost_ms
    lookup.reached(found.outcome)
    neighbours.last_used[key.address.family] = key.address.digest
    return result


def fetch(
    lookup: Lookup,
    key: Key,
    load: Callable[[Entry], _T],
    build: Callable[[], tuple[_T, Record | None]],
    *,
    compiles: bool = True,
    may_wait: bool = True,
) -> _T:
    """The result for `key`, loaded or built once across threads and processes.

    Without `compiles`, `build` only traces, and a `fetch` inside it decides on the compile.
    Without `may_wait`, a held lock is ignored, since waiting for it could deadlock.
    """
    with contextlib.suppress(Miss):
        return find(lookup, key, load)
    store = lookup.store
    with contextlib.ExitStack() as held:
        got = _lock(held, lookup, key, may_wait)
        if got is Got.AFTER_WAITING and store is not None and store.directory.has(key.address):
            held.close()  # or the waiters would load one after another
            with contextlib.suppress(Miss):
                result = find(lookup, key, load)
                lookup.reached(Outcome.WAITED)
                return result
            got = _lock(held, lookup, key, may_wait)
        try:
            result = find(lookup, key, load)
        except Miss as miss:
            _explain(lookup, key, str(miss))
            trouble = store.trouble() if store is not None and compiles else ""
            if trouble not in lookup.reason:
                lookup.reason += f"; {trouble}"
        else:
            if got is Got.AFTER_WAITING:
                lookup.reached(Outcome.WAITED)
            return result
        started, waited, found = time.perf_counter(), lookup.ms["wait"], lookup.found_ms
        with lookup.compiling() if compiles else lookup.timing("trace"):
            result, record = build()
        cost_ms = (time.perf_counter() - started) * 1e3 - (lookup.ms["wait"] - waited)
        if record is not None:
            if record.kind == entries.RESULT:
                lookup.entry = key.address.digest
            if store is not None:
                _store(lookup, store, key, record, cost_ms + lookup.found_ms - found)
        return result


def _lock(held: contextlib.ExitStack, lookup: Lookup, key: Key, may_wait: bool) -> Got:
    if lookup.store is None:
        return Got.NOTHING
    timeout = lookup.settings.lock_timeout if may_wait else None
    with lookup.timing("wait"):
        # One timeout for the whole call, however many locks a stopped process holds.
        got = held.enter_context(lookup.store.lock(key.address, 0 if lookup.timed_out else timeout))
    note_wait(lookup, got)
    return got


def note_wait(lookup: Lookup, got: Got) -> None:
    if got is Got.TIMED_OUT and not lookup.timed_out:
        lookup.timed_out = True
        warn_once(
            "lock timeout",
            f"gave up waiting for another compile of {lookup.op} after "
            f"{lookup.settings.lock_timeout:g} s (KERNELCACHE_LOCK_TIMEOUT). Compiling it here.",
        )


def readable(key: Key) -> dict[str, str]:
    """The key's parts as they may be stored and shown."""
    redactor = environment.redactor()
    return {name: shortened(redactor.text(value)) for name, value in key.readable().items()}


def _explain(lookup: Lookup, key: Key, known: str) -> None:
    """A reason in the caller's terms, found earlier on the way, beats one in the compiler's."""
    store = lookup.store
    if known or store is None:
        lookup.reason = known
    elif not lookup.reason:
        facts = {**lookup.notes, **readable(key)}
        lookup.reason = _reasons.why_missing(store, key.address, facts, lookup.sources)
    elif lookup.reason == explain.FIRST and evicted.has(store.directory, key.address):
        lookup.reason = explain.EVICTED


def _store(lookup: Lookup, store: Store, key: Key, record: Record, cost_ms: float) -> None:
    parts = readable(key)
    header = entries.Header(
        key.address,
        kind=record.kind,
        op=lookup.op,
        dsl=lookup.dsl,
        codec=record.codec,
        cost_ms=round(cost_ms, 1),
        parts=parts,
        notes={name: value for name, value in lookup.notes.items() if name not in parts},
        meta=record.meta,
    )
    try:
        data = entries.pack(header, record.payloads, record.deflate)
        if len(data) > lookup.settings.max_size:
            raise BadEntry("it is larger than KERNELCACHE_MAX_SIZE")
        if lookup.sources:
            _reasons.keep_sources(store, lookup.notes["sources"], lookup.sources, lookup.op)
    except BadEntry as error:
        cannot_store(lookup, str(error))
        return
    if store.put(key.address, data):
        neighbours.last_used[key.address.family] = key.address.digest


def cannot_store(lookup: Lookup, why: str) -> None:
    """The result is returned all the same, and stays in memory."""
    lookup.uncacheable = f"not stored: {why}"
    if lookup.compiled:
        lookup.reached(Outcome.UNCACHEABLE)
    warn_once(
        ("unstorable", lookup.op), f"the result of {lookup.op} is kept in memory only: {why}."
    )
