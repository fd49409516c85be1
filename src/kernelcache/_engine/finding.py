"""Finds a key's entry in the tiers, and loads it.

A compile that read inputs beyond its key is stored with its manifest, as a variant of that key.
The key's own entry then holds the latest manifest, and is a link to that variant.
"""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from kernelcache._engine.compile import MANIFEST, Artifact
from kernelcache._engine.frame import Frame
from kernelcache._host.settings.config import settings
from kernelcache._inputs.files import digests
from kernelcache._inputs.manifest import Manifest
from kernelcache._model import entry as entries
from kernelcache._model.errors import BadEntry, Miss, cause
from kernelcache._model.key import Address, Key
from kernelcache._model.reason import Cause, Reason
from kernelcache._store.local.directory import last_used
from kernelcache._store.opening import open_store
from kernelcache._store.tiers import Found, Refused, Store

_T = TypeVar("_T")
digests.open_memos = lambda: open_store(settings())


def find(frame: Frame, key: Key, load: Callable[[Artifact], _T]) -> _T:
    """Takes no lock. Raises Miss."""
    store, account = frame.store, frame.account
    if store is None:
        raise Miss(frame.why_no_store)
    if frame.settings.recompile:
        raise Miss(Reason(Cause.FORCED, "KERNELCACHE_RECOMPILE is set"))
    started, earlier = time.perf_counter(), account.entry
    whys: list[Reason] = []
    try:
        for found, manifest in _matching(store, key, whys):
            account.entry = found.entry.header.address.digest
            try:
                value = load(Artifact(found.entry, functools.partial(_linked, frame, store)))
            except Miss as miss:
                whys += filter(None, [miss.reason])
                continue
            frame.include(manifest)
            account.ms["load"] += (time.perf_counter() - started) * 1e3
            account.found_ms += found.entry.header.cost_ms
            account.made.append((found.entry.header.made_at, found.entry.header.cost_ms))
            account.reached(found.outcome)
            account.in_layer |= found.in_layer
            store.note_use(found.entry)
            if found.link:
                store.note_use(found.link)
            last_used[key.address.family] = key.address.digest
            return value
    except Refused as refusal:
        whys = [Reason(refusal.cause, str(refusal))]
    except BadEntry as error:
        place = store.directory.path
        store.warn(f"an entry of {frame.op} in {place} is damaged ({error}). Replacing it.")
        whys = [Reason(Cause.DAMAGED, str(error))]
    except Exception as error:
        store.warn(f"an entry of {frame.op} does not load ({cause(error)}). Replacing it.")
        whys = [Reason(Cause.UNLOADABLE, cause(error))]
    account.entry = earlier
    raise Miss(*whys[:1])


def _follow(store: Store, link: entries.Entry) -> Found | None:
    """The entry that a manifest or a shortcut leads to. None if that was evicted."""
    if link.header.points_to is None:
        raise BadEntry("it points nowhere")
    return store.get(link.header.points_to)


def _linked(frame: Frame, store: Store, link: entries.Entry) -> Artifact:
    if (found := _follow(store, link)) is None:
        raise Miss(Reason(Cause.EVICTED))
    frame.account.entry = found.entry.header.address.digest
    frame.account.reached(found.outcome)
    return Artifact(found.entry)


def _matching(store: Store, key: Key, whys: list[Reason]) -> Iterator[tuple[Found, Manifest]]:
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
        whys.append(changes)
    elif found := _follow(store, first.entry):
        yield found._replace(link=first.entry), manifest
    else:
        whys.append(Reason(Cause.EVICTED))
    for name in store.family(latest.family):
        with contextlib.suppress(BadEntry):  # a compile with its inputs will replace it
            if name not in seen and (other := Address.parse(name)) and (found := store.get(other)):
                seen.add(name)
                manifest = Manifest.decode(found.entry.payload(MANIFEST), key.places)
                if not manifest.changes():
                    yield found._replace(link=first.entry), manifest
