"""How the result of a cached function is stored: as plain data, by a codec, or as a shortcut."""

from __future__ import annotations

import json
import os
from typing import TYPE_CHECKING, Any

from kernelcache._engine import dsls
from kernelcache._engine.compile import Artifact, Output
from kernelcache._model import entry as entries
from kernelcache._model import pattern
from kernelcache._model.errors import Uncacheable, cause
from kernelcache._model.key import to_json

if TYPE_CHECKING:
    from kernelcache._model.codec import Codec

BYTES, CODEC = "bytes", "codec"
_DATA, _VALUE = "data", "value"
_MAX_TEXT = 4096
_WORD = pattern(r"[\w+@~-]*[./][\w./+@~-]+")


def pack(result: Any, codec: Codec | None, out: Output) -> dsls.TracingDsl | None:
    """Returns the DSL whose kernel it is, if any. Raises Uncacheable."""
    if codec is not None:
        try:
            data = codec.encode(result)
            out.add(_DATA, data if type(data) is bytes else bytes(memoryview(data)))
        except Exception as error:
            raise Uncacheable(f"its codec raised {cause(error)}") from None
        out.codec = CODEC
    elif type(result) is bytes:
        out.add(_DATA, result)
        out.codec = BYTES
    elif type(result) in (str, tuple) and _is_plain(result):
        out.add(_DATA, to_json(_without_data(result, out)).encode())
        out.codec = _VALUE
    else:
        for dsl in dsls.imported():
            if dsl.shortcut_to(result, out):
                out.kind, out.codec = entries.SHORTCUT, dsl.NAME
                return dsl
        raise Uncacheable(f"a {type(result).__qualname__} cannot be stored without codec=")
    return None


def load(artifact: Artifact, codec: Codec | None) -> Any:
    header = artifact.header
    if header.codec == _VALUE:
        return _with_data(json.loads(artifact[_DATA]), artifact)
    if header.kind == entries.RESULT:
        return codec.decode(artifact[_DATA]) if codec else artifact[_DATA]
    return dsls.named(header.codec).follow(artifact, artifact.linked())


def texts_in(result: Any, out: Output) -> list[str]:
    """Those that could be paths. What a codec has made of a result counts if it is short."""
    if out.codec in (CODEC, BYTES):
        data = out.payloads()[_DATA]
        return _WORD.findall(os.fsdecode(data)) if len(data) <= _MAX_TEXT else []
    if type(result) is tuple:
        return [text for item in result for text in texts_in(item, out)]
    return (
        [os.fsdecode(result)] if type(result) in (str, bytes) and len(result) <= _MAX_TEXT else []
    )


def _is_plain(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return type(value) in (str, bytes, int, float, bool, type(None))


def _without_data(value: Any, out: Output) -> Any:
    """JSON data, in which each `bytes` is the name of a payload."""
    if type(value) is bytes:
        out.add(name := f"{_DATA} {len(out.payloads())}", value)
        return {_DATA: name}
    return [_without_data(item, out) for item in value] if type(value) is tuple else value


def _with_data(value: Any, artifact: Artifact) -> Any:
    if type(value) is list:
        return tuple(_with_data(item, artifact) for item in value)
    return artifact[value[_DATA]] if type(value) is dict else value


def are_same(out: Output, earlier: Artifact) -> bool:
    payloads = out.payloads()
    is_same_link = all(out.meta.get(name) == earlier.meta.get(name) for name in ("entry", "call"))
    is_same_data = _DATA not in earlier or payloads == {n: earlier[n] for n in earlier.names()}
    return bool(payloads) and is_same_link and is_same_data
