"""Pickles Dynamo's records. No object of the user's is copied: it would lose its identity."""

from __future__ import annotations

import copyreg
import dataclasses
import enum
import inspect
import io
import marshal
import pickle
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

from torch._guards import Source

from kernelcache._adapters.dynamo.describer import PLAIN, is_at_its_path, refused
from kernelcache._adapters.inductor.beyond_key.owners import home, is_outside
from kernelcache.adapter import Miss

_RECORDS = {
    *("DuplicateInputs", "StorageOverlap", "ShapeCodeParts", "_ShapeGuardsHelper", "ReenterWith"),
    *("FrameStateSizeEntry", "InferStride"),
}
_OURS = "kernelcache._adapters.dynamo."


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, tokens: Mapping[Any, Any], named: dict[int, Any]) -> None:
        super().__init__(file, protocol=5)
        self._tokens, self._named = tokens, named
        self._sources: dict[Any, Any] = {}

    def persistent_id(self, thing: Any) -> Any:
        if type(thing) is str:
            return self._tokens.get(thing)
        return self._tokens.get(id(thing)) if type(thing) in (types.CodeType, dict) else None

    def reducer_override(self, thing: Any) -> Any:
        kind = type(thing)
        if issubclass(kind, Source):
            # Its constructor may install a guard, and its cached hash is this process's.
            fields = {one.name: getattr(thing, one.name) for one in dataclasses.fields(thing)}
            for name, value in fields.items():
                if issubclass(type(value), Source):
                    fields[name] = self._sources.setdefault(value, value)
            return copyreg.__newobj__, (kind,), fields  # type: ignore[attr-defined]
        if kind is types.CodeType:
            shell = marshal.dumps(thing.replace(co_consts=(), co_names=()))
            return _code, (shell, thing.co_consts, thing.co_names)
        if kind is types.MethodType and _is_class_method(thing):  # a named tuple's `_make`
            return getattr, (thing.__self__, thing.__name__)
        if kind is types.FunctionType or issubclass(kind, type | enum.Enum):
            named = kind if issubclass(kind, enum.Enum) else thing
            if not is_outside(home(named)):
                return NotImplemented
            if is_at_its_path(named):
                self._named[id(named)] = named
                return NotImplemented
        is_record = kind.__module__.startswith("torch.") and kind.__name__ in _RECORDS
        is_built_in = kind is types.BuiltinFunctionType and not is_outside(home(thing))
        if kind in PLAIN or kind is slice or is_record or is_built_in:
            return NotImplemented
        if kind.__module__.startswith(_OURS):
            return NotImplemented
        name = thing.__qualname__ if hasattr(kind, "__qualname__") and callable(thing) else ""
        raise refused(f"its trace holds {name or 'an object of the class ' + kind.__qualname__}")


def _is_class_method(method: Any) -> bool:
    owner = method.__self__
    found = inspect.getattr_static(owner, method.__name__, None)
    return (
        isinstance(owner, type) and type(found) is classmethod and found.__func__ is method.__func__
    )


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, resolve: Callable[[Any], Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._resolve = resolve

    def persistent_load(self, token: Any) -> Any:
        return self._resolve(token)

    def find_class(self, module: str, name: str) -> Any:
        imported(module)
        try:
            return super().find_class(module, name)
        except AttributeError:
            raise Miss(f"{module}.{name} is gone") from None


def imported(name: str) -> Any:
    """The user's modules are never imported on a guess, since that runs their code."""
    if sys.modules.get(name) is None:
        if is_outside(name):
            raise Miss(f"{name} is not imported yet")
        __import__(name)
    return sys.modules[name]


def _code(shell: bytes, constants: tuple[Any, ...], names: tuple[str, ...]) -> Any:
    return marshal.loads(shell).replace(co_consts=constants, co_names=names)


def dump(thing: Any, tokens: Mapping[Any, Any], named: dict[int, Any]) -> bytes:
    """A name in `tokens`, or code or a dict whose id is there, is stored as its token.

    `named` gets the user's classes and functions that are stored by name.
    """
    try:
        _Pickler(file := io.BytesIO(), tokens, named).dump(thing)
    except (pickle.PicklingError, AttributeError):
        raise refused("its trace holds a function or class of torch that has no name") from None
    return file.getvalue()


def load(data: bytes, resolve: Callable[[Any], Any]) -> Any:
    return _Unpickler(data, resolve).load()
