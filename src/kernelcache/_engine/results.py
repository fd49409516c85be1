"""How the result of a cached function is stored: as bytes, by a codec, or as a shortcut."""

from __future__ import annotations

from typing import Any

from kernelcache._base import entry as entries
from kernelcache._base.codec import Codec
from kernelcache._base.errors import BadEntry, Miss, Uncacheable
from kernelcache._base.explain import EVICTED
from kernelcache._base.messages import cause
from kernelcache._engine import tracers
from kernelcache._engine.artifact import Artifact, Output
from kernelcache._engine.lookup import Lookup

BYTES, CODEC = "bytes", "codec"
_DATA = "data"


def pack(result: Any, codec: Codec | None, out: Output) -> tracers.Tracer | None:
    """Returns the DSL whose kernel it is, if any. Raises Uncacheable."""
    if codec is not None:
        try:
            out.add(_DATA, bytes(memoryview(codec.encode(result))))
        except Exception as error:
            raise Uncacheable(f"its codec raised {cause(error)}") from None
        out.codec = CODEC
    elif type(result) is bytes:
        out.add(_DATA, result)
        out.codec = BYTES
    else:
        for tracer in tracers.imported():
            if tracer.shortcut_to(result, out):
                out.kind, out.codec = entries.SHORTCUT, tracer.NAME
                return tracer
        raise Uncacheable(f"a {type(result).__qualname__} cannot be stored without codec=")
    return None


def load(artifact: Artifact, codec: Codec | None, lookup: Lookup) -> Any:
    header = artifact.header
    if header.kind == entries.RESULT:
        return codec.decode(artifact[_DATA]) if codec else artifact[_DATA]
    if header.points_to is None or lookup.store is None:
        raise BadEntry("it points nowhere")
    found = lookup.store.get(header.points_to)
    if found is None:
        raise Miss(EVICTED)
    lookup.entry = header.points_to.digest
    result = tracers.named(header.codec).follow(artifact, Artifact(found.entry))
    lookup.reached(found.outcome)
    return result


def are_same(out: Output, earlier: Artifact) -> bool:
    payloads = out.payloads()
    is_same_link = all(out.meta.get(name) == earlier.meta.get(name) for name in ("entry", "call"))
    is_same_data = _DATA not in earlier or payloads.get(_DATA) == earlier[_DATA]
    return bool(payloads) and is_same_link and is_same_data
