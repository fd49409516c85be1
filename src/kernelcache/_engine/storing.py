"""Turns what a compile left into entries, in the form that `finding.py` reads."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from kernelcache._engine import reasons
from kernelcache._engine.compile import MANIFEST, Output
from kernelcache._engine.frame import Frame
from kernelcache._inputs.files import packages
from kernelcache._inputs.inputs import Inputs
from kernelcache._inputs.kinds import HOST, PROGRAM
from kernelcache._inputs.manifest import Manifest
from kernelcache._model import entry as entries
from kernelcache._model.errors import BadEntry, Uncacheable, cause
from kernelcache._model.key import Address, Key
from kernelcache._model.reason import Cause, Reason
from kernelcache._store.local.directory import last_used

if TYPE_CHECKING:
    from kernelcache._model.blob import Data


def keep(
    frame: Frame, key: Key, out: Output, inputs: Inputs, cost_ms: float, ended: float = 0.0
) -> None:
    """Stores the artifact, unless the compile left none or its inputs are not certain.

    `ended` is when the work ended, if that was not just now.
    """
    store, manifest = frame.store, inputs.as_manifest()
    frame.include(manifest)
    # The key's programs are checked by the manifest, which can trust one that is absent.
    of_programs = [name for place in key.places for name in ((PROGRAM, place), (HOST, "CPU"))]
    for name in frame.inputs.inputs.keys() & of_programs:
        manifest.inputs[name] = frame.inputs.inputs[name]
    try:
        if store is None or not out.contents():
            return
        if manifest.untracked:
            raise Uncacheable(manifest.untracked[0])
        packages.check_counted()
        if changes := frame.inputs.changes():
            frame.refuse(Reason(Cause.NOT_STORED, f"during the compile, {changes}"), quiet=True)
            return
        packed = _pack(frame, key, out, manifest, cost_ms, ended or time.time())
        if frame.sources:
            reasons.keep_sources(store, frame.notes["sources"], frame.sources, frame.op)
    except Exception as error:
        frame.refuse(str(error) if isinstance(error, BadEntry | Uncacheable) else cause(error))
        return
    if out.kind == entries.RESULT:
        frame.account.entry = next(iter(packed)).digest
    # Each is tried, since the remote takes what the folder cannot.
    stored = [store.put(*item) for item in packed.items()]
    if all(stored):
        last_used[key.address.family] = key.address.digest


def _pack(
    frame: Frame, key: Key, out: Output, manifest: Manifest, cost_ms: float, ended: float
) -> dict[Address, Data]:
    """The result's entry first, so that no link is stored before what it leads to."""
    parts = reasons.readable(key)
    notes = {name: value for name, value in frame.notes.items() if name not in parts}
    about = entries.Header(key.address, op=frame.op, dsl=frame.dsl, parts=parts, notes=notes)
    listed = {MANIFEST: manifest.encode(key.places)} if manifest.inputs else {}
    address = key.address.variant(listed[MANIFEST]) if listed else key.address
    header = about._replace(address=address, kind=out.kind, codec=out.codec or frame.dsl)
    counted = {name: found for name in parts if (found := packages.selections.get(parts[name]))}
    header = header._replace(cost_ms=round(cost_ms, 1), meta=out.meta, packages=counted)
    header = header._replace(made_at=round(ended, 3))
    packed = {address: entries.pack(header, out.contents() | listed, {*out.compressed, MANIFEST})}
    if len(packed[address]) > frame.settings.max_size:
        raise BadEntry("it is larger than KERNELCACHE_MAX_SIZE")
    if listed:
        link = about._replace(kind=entries.MANIFEST, meta={"entry": address.name})
        packed[key.address] = entries.pack(link, listed, [MANIFEST])
    if out.stages:
        beside = entries.Header(entries.stages_address(address), entries.SOURCES, frame.op)
        packed[beside.address] = entries.pack(beside, out.stages, out.stages)
    return packed
