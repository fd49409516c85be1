"""From a key to a result: look, lock, look again, compile, store.

A compile that read inputs beyond its key is stored with its manifest, as a variant of that key.
The key's own entry then holds the latest manifest, and leads to that variant.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeVar

from kernelcache._engine import progress, reasons, waiting
from kernelcache._engine.artifact import MANIFEST, Artifact, Output
from kernelcache._engine.lookup import Lookup
from kernelcache._host import environment
from kernelcache._host.messages import warn_once
from kernelcache._host.settings.config import settings
from kernelcache._inputs.files import digests, packages
from kernelcache._inputs.inputs import Inputs
from kernelcache._inputs.kinds import HOST, PROGRAM
from kernelcache._inputs.manifest import Manifest
from kernelcache._model import entry as entries
from kernelcache._model.errors import BadEntry, Miss, Uncacheable, cause
from kernelcache._model.event import Outcome
from kernelcache._model.explain import ABSENT, EVICTED, FIRST
from kernelcache._model.key import Address, Key
from kernelcache._model.redact import shortened
from kernelcache._store.local import neighbours
from kernelcache._store.local.lock import Got
from kernelcache._store.opening import open_store
from kernelcache._store.tiers import Found, Refused, Store

if TYPE_CHECKING:
    from kernelcache._engine.compiles import Compile

_T = TypeVar("_T")
digests.open_memos = lambda: open_store(settings())


def fetch(
    lookup: Lookup, key: Key, compile: Compile[_T], *, compiles: bool = True, may_wait: bool = True
) -> _T:
    """The result for `key`, loaded or built once across threads and processes.

    Without `compiles`, building only traces, and a `fetch` inside it decides on the compile.
    Without `may_wait`, a held lock is ignored, since waiting for it could deadlock.
    """
    with contextlib.ExitStack() as held:
        try:
            return find_or_lock(held, lookup, key, compile.load, may_wait=may_wait)
        except Miss as miss:
            explain(lookup, key, str(miss), with_trouble=compiles)

        started, waited, found = time.perf_counter(), lookup.ms["wait"], lookup.found_ms
        out, inputs = Output(is_wanted=lookup.store is not None), Inputs()
        with lookup.compiling() if compiles else lookup.timing("trace"):
            result = compile.build(out, inputs)
        cost_ms = (time.perf_counter() - started) * 1e3 - (lookup.ms["wait"] - waited)
        keep(lookup, key, out, inputs, cost_ms + lookup.found_ms - found)
        return result


def find_or_lock(
    held: contextlib.ExitStack,
    lookup: Lookup,
    key: Key,
    load: Callable[[Artifact], _T],
    *,
    may_wait: bool = True,
) -> _T:
    """Raises Miss, and `held` then has the key's lock."""
    with contextlib.suppress(Miss):
        return find(lookup, key, load)
    store, got = lookup.store, _lock(held, lookup, key, may_wait)
    if got is Got.AFTER_WAITING and store is not None and store.directory.has(key.address):
        held.close()  # or the waiters would load one after another
        with contextlib.suppress(Miss):
            result = find(lookup, key, load)
            lookup.reached(Outcome.WAITED)
            return result
        got = _lock(held, lookup, key, may_wait)
    result = find(lookup, key, load)
    if got is Got.AFTER_WAITING:
        lookup.reached(Outcome.WAITED)
    return result


def find(lookup: Lookup, key: Key, load: Callable[[Artifact], _T]) -> _T:
    """Takes no lock. Raises Miss."""
    store = lookup.store
    if store is None:
        raise Miss(lookup.why_no_store)
    if lookup.settings.recompile:
        raise Miss("KERNELCACHE_RECOMPILE is set")
    started, earlier = time.perf_counter(), lookup.entry
    whys: list[str] = []
    try:
        for found, manifest in _matching(store, key, whys):
            lookup.entry = found.entry.header.address.digest
            try:
                result = load(Artifact(found.entry))
            except Miss as miss:
                whys.append(str(miss))
                continue
            lookup.manifest.include(manifest)
            lookup.ms["load"] += (time.perf_counter() - started) * 1e3
            lookup.found_ms += found.entry.header.cost_ms
            lookup.reached(found.outcome)
            lookup.in_layer |= found.in_layer
            store.note_use(found.entry)
            if found.link:
                store.note_use(found.link)
            neighbours.last_used[key.address.family] = key.address.digest
            return result
    except Refused as refusal:
        whys = [str(refusal)]
    except BadEntry as error:
        place = store.directory.path
        store.warn(f"an entry of {lookup.op} in {place} is damaged ({error}). Replacing it.")
        whys = [f"the entry was damaged ({error})"]
    except Exception as error:
        store.warn(f"an entry of {lookup.op} does not load ({cause(error)}). Replacing it.")
        whys = [f"the entry did not load ({cause(error)})"]
    lookup.entry = earlier
    raise Miss(*whys[:1])


def _matching(store: Store, key: Key, whys: list[str]) -> Iterator[tuple[Found, Manifest]]:
    """The key's entries whose manifests still hold. `whys` gets what is wrong with the others."""
    first = store.get(key.address)
    if first is None:
        return
    latest = first.entry.header.points_to
    if first.entry.header.kind != entries.MANIFEST or latest is None:
        yield first, Manifest()
        return
    manifest, seen = Manifest.decode(first.entry.payload(MANIFEST), key.places), {latest.name}
    if changes := manifest.changes():
        whys.append(str(changes))
    elif found := store.get(latest):
        yield found._replace(link=first.entry), manifest
    else:
        whys.append(EVICTED)
    for name in store.family(latest.family):
        with contextlib.suppress(BadEntry):  # a compile with its inputs will replace it
            if name not in seen and (other := Address.parse(name)) and (found := store.get(other)):
                seen.add(name)
                manifest = Manifest.decode(found.entry.payload(MANIFEST), key.places)
                if not manifest.changes():
                    yield found._replace(link=first.entry), manifest


def _lock(held: contextlib.ExitStack, lookup: Lookup, key: Key, may_wait: bool) -> Got:
    held.enter_context(progress.shown(f"waiting for {lookup.op}"))
    if lookup.store is None:
        return Got.NOTHING
    timeout = lookup.settings.lock_timeout if may_wait else None
    with lookup.timing("wait"):
        # One timeout for the whole call, however many locks a stopped process holds.
        timeout = 0 if lookup.timed_out else timeout
        got = held.enter_context(waiting.lock(lookup.store, key.address, timeout))
    lookup.note_wait(got)
    return got


def readable(key: Key) -> dict[str, str]:
    """The key's parts as they may be stored and shown."""
    redactor = environment.redactor()
    return {name: shortened(redactor.text(value)) for name, value in key.readable().items()}


def explain(lookup: Lookup, key: Key, known: str, *, with_trouble: bool = True) -> None:
    """A reason in the caller's terms, found earlier on the way, beats one in the compiler's."""
    store = lookup.store
    if known or store is None:
        lookup.reason = known
    elif lookup.reason in ("", FIRST):
        # A function that never gets a shortcut has its earlier versions only under this key.
        inputs, op = {**lookup.notes, **readable(key)}, lookup.op if lookup.reason else None
        lookup.reason = reasons.why_missing(store, key.address, inputs, lookup.sources, op=op)
    if ABSENT in lookup.reason:  # the library's own error may not say so
        warn_once(ABSENT, f"{lookup.op} is not taken from the cache: {lookup.reason}.")
    if store is not None and with_trouble and store.trouble() not in lookup.reason:
        lookup.reason += f"; {store.trouble()}"


def keep(lookup: Lookup, key: Key, out: Output, inputs: Inputs, cost_ms: float) -> None:
    """Stores the artifact, unless the compile left none or its inputs are not certain."""
    store, manifest, parts = lookup.store, inputs.as_manifest(), readable(key)
    notes = {name: value for name, value in lookup.notes.items() if name not in parts}
    about = entries.Header(key.address, op=lookup.op, dsl=lookup.dsl, parts=parts, notes=notes)
    lookup.manifest.include(manifest)
    of_programs = [name for place in key.places for name in ((PROGRAM, place), (HOST, "CPU"))]
    for name in lookup.manifest.inputs.keys() & of_programs:
        manifest.inputs[name] = lookup.manifest.inputs[name]
    try:
        payloads = out.payloads()
        if out.why_discarded:
            raise BadEntry(out.why_discarded)
        if store is None or not payloads:
            return
        if manifest.untracked:
            raise BadEntry(manifest.untracked[0])
        packages.check_counted()
        if changes := lookup.manifest.changes():
            lookup.cannot_store(f"not stored: during the compile, {changes}", quiet=True)
            return
        listed = {MANIFEST: manifest.encode(key.places)} if manifest.inputs else {}
        address = key.address.variant(listed[MANIFEST]) if listed else key.address
        header = about._replace(address=address, kind=out.kind, codec=out.codec or lookup.dsl)
        header = header._replace(cost_ms=round(cost_ms, 1), meta=out.meta)
        packed = {address: entries.pack(header, payloads | listed, {*out.compressed, MANIFEST})}
        if len(packed[address]) > lookup.settings.max_size:
            raise BadEntry("it is larger than KERNELCACHE_MAX_SIZE")
        if listed:
            link = about._replace(kind=entries.MANIFEST, meta={"entry": address.name})
            packed[key.address] = entries.pack(link, listed, [MANIFEST])
        if out.stages:
            beside = entries.Header(entries.stages_address(address), entries.SOURCES, lookup.op)
            packed[beside.address] = entries.pack(beside, out.stages, out.stages)
        if lookup.sources:
            reasons.keep_sources(store, lookup.notes["sources"], lookup.sources, lookup.op)
    except Exception as error:
        lookup.cannot_store(
            str(error) if isinstance(error, BadEntry | Uncacheable) else cause(error)
        )
        return
    if out.kind == entries.RESULT:
        lookup.entry = address.digest
    # Each is tried, since the remote takes what the folder cannot.
    stored = [store.put(*item) for item in packed.items()]
    if all(stored):
        neighbours.last_used[key.address.family] = key.address.digest
