"""Why a key has no entry."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from kernelcache._engine.compile import Compile, Policy
from kernelcache._engine.frame import Frame
from kernelcache._host import environment
from kernelcache._host.messages import warn_once
from kernelcache._model import entry as entries
from kernelcache._model import explain
from kernelcache._model.entry import sources_address
from kernelcache._model.errors import BadEntry, cause
from kernelcache._model.key import ARGUMENTS_LENGTH, Address, Key, digest, to_json
from kernelcache._model.reason import Cause, Reason
from kernelcache._model.redact import shortened
from kernelcache._store.local import evicted, neighbours
from kernelcache._store.tiers import Store

if TYPE_CHECKING:
    from kernelcache._model.blob import Data

_LIST = "list"


def readable(key: Key) -> dict[str, str]:
    """The key's parts as they may be stored and shown."""
    return _shown(key.readable())


def _shown(named: Mapping[str, str]) -> dict[str, str]:
    redactor = environment.redactor()
    return {name: shortened(redactor.text(value)) for name, value in named.items()}


def explain_miss(
    frame: Frame, key: Key, known: Reason | None, compile: Compile[Any], policy: Policy
) -> None:
    """Gives the frame its reason. `known` is what the look itself found wrong, if anything."""
    store, account = frame.store, frame.account
    try:
        notes = _shown(compile.describe())
        # A graph has too many nodes for an entry's header, which every hit reads.
        if nodes := {name: notes.pop(name) for name in [*notes] if name.startswith(explain.NODE)}:
            frame.sources, notes["sources"] = nodes, digest(nodes)
        frame.notes = notes or frame.notes
    except Exception as error:
        warn_once(("describe", frame.dsl), f"{frame.op} has a poorer reason ({cause(error)}).")
    if known or store is None:
        account.reason = known
    # A shortcut's reason, found earlier on the way, is in the user's terms and beats this one.
    elif account.reason is None or account.reason.cause is Cause.FIRST:
        # A function that never gets a shortcut has its earlier versions only under this key.
        inputs, op = {**frame.notes, **readable(key)}, frame.op if account.reason else None
        account.reason = why_missing(store, key.address, inputs, frame.sources, op=op)
    if known and known.cause is Cause.NO_TOOLCHAIN:  # the library's own error may not say so
        warn_once(known.cause, f"{frame.op} is not taken from the cache: {known}.")
    if store is not None and policy.work == "compile":
        account.trouble = store.trouble()


def _readable(sources: Mapping[str, str]) -> dict[str, str]:
    redactor = environment.redactor()
    return {
        name: redactor.constant(value)
        if name.startswith("constant ")
        else value[:16]
        if len(value) == 64
        else redactor.constant(value)
        for name, value in sources.items()
    }


def keep_sources(store: Store, name: str, sources: Mapping[str, str], op: str) -> None:
    address = sources_address(name)
    try:
        # Only the cache folder is asked: the list is as quickly written as fetched.
        entries.Entry(store.directory.get(address) or b"", address)
        return
    except (BadEntry, OSError):
        pass
    header = entries.Header(address, kind=entries.SOURCES, op=op)
    store.put(address, entries.pack(header, {_LIST: to_json(_readable(sources)).encode()}, [_LIST]))


def stored_sources(get: Callable[[Address], Data | None], name: str) -> dict[str, str] | None:
    address = sources_address(name)
    try:
        found = json.loads(entries.Entry(get(address) or b"", address).payload(_LIST))
        return {str(name): str(value) for name, value in found.items()}
    except (OSError, BadEntry, ValueError, AttributeError, RecursionError):
        return None


def _nearest(store: Store, address: Address, inputs: Mapping[str, str]) -> entries.Header | None:
    """On a new host, the entry that explains a miss is in a layer or in the remote."""

    def distance(header: entries.Header) -> tuple[bool, int]:
        is_alike = header.address.digest.startswith(address.digest[:ARGUMENTS_LENGTH])
        return not is_alike, len(explain.differences(header.inputs, inputs))

    here = neighbours.nearest(store.directory, address, inputs)
    others = store.neighbours(address, ask_remote=here is None or distance(here)[0])
    return min(filter(None, (here, *others)), key=distance, default=None)


def why_missing(
    store: Store,
    address: Address,
    inputs: Mapping[str, str],
    sources: Mapping[str, str],
    *,
    op: str | None = None,
) -> Reason:
    """`inputs` are the readable parts and notes, and `sources` the list behind one of them.

    With `op`, an entry that another function made explains nothing.
    """
    if evicted.has(store.directory, address):
        return Reason(Cause.EVICTED)
    nearest = _nearest(store, address, inputs)
    if nearest is None or op not in (None, nearest.op):
        return Reason(Cause.FIRST)
    old, new = nearest.inputs, dict(inputs)
    if "sources" not in new:  # a direct call knows nothing of a shortcut's parts
        old = {name: value for name, value in old.items() if name in new or name in nearest.parts}
    if sources and old.get("sources") not in (None, new.get("sources")):
        earlier = stored_sources(lambda a: (f := store.get(a)) and f.entry.data, old["sources"])
        if earlier is not None:
            old |= earlier
            new |= _readable(sources)
            if len(explain.differences(old, new)) > 1:
                del old["sources"], new["sources"]
    return Reason.between(old, new) or Reason(Cause.FIRST)
