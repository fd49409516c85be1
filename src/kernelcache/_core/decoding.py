"""The inverse of `encoding`. It imports the modules that the data names."""

from __future__ import annotations

import functools
import importlib
import struct
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from kernelcache._core.encoding import module_name
from kernelcache._core.errors import Unencodable


def resolve(reference: str) -> Any:
    module, _, qualname = reference.partition(":")
    if reference == "builtins:NoneType":
        return type(None)
    # Importing the running script by its name would run it again.
    module = "__main__" if module == module_name("__main__") else module
    return functools.reduce(getattr, qualname.split("."), importlib.import_module(module))


def decode(encoded: Any) -> Any:
    """Raises Unencodable for what has no way back: lambdas, local classes, stated keys."""
    try:
        return _decode(encoded)
    except Unencodable:
        raise
    except Exception as error:
        raise Unencodable(f"it cannot be rebuilt ({type(error).__name__}: {error})") from error


def _decode(encoded: Any) -> Any:
    if not isinstance(encoded, list):
        return encoded
    tag, *rest = encoded
    if tag in _FROM_VALUES:
        return _FROM_VALUES[tag](*map(_decode, rest))
    if tag in _FROM_DATA:
        return _FROM_DATA[tag](*rest)
    raise Unencodable(f"a value of the kind {tag!r} cannot be rebuilt")


def _float(text: str) -> float:
    is_nan = len(text) == 16 and text[1:3] == "ff"
    return float(struct.unpack(">d", bytes.fromhex(text))[0] if is_nan else text)


def _filled(instance: Any, fields: tuple[Any, ...]) -> Any:
    for name, value in fields:
        object.__setattr__(instance, name, _decode(value))
    return instance


def _subclass(reference: str, plain: Any, *fields: Any) -> Any:
    cls, value = resolve(reference), _decode(plain)
    try:
        return _filled(type(value).__new__(cls, value), fields)
    except TypeError:  # a native subclass, such as torch.Size
        return cls(value)


def _enum(reference: str, member: Any) -> Any:
    cls = resolve(reference)
    return cls[member] if isinstance(member, str) else cls(_decode(member[1]))


def _torch(kind: str, text: str) -> Any:
    torch = importlib.import_module("torch")
    return torch.device(text) if kind == "device" else getattr(torch, text.removeprefix("torch."))


def _numpy_scalar(dtype: str, data: str) -> Any:
    return importlib.import_module("numpy").frombuffer(bytes.fromhex(data), dtype)[0]


_FROM_VALUES: dict[str, Callable[..., Any]] = {
    "tuple": lambda *items: items,
    "list": lambda *items: list(items),
    "set": lambda *items: set(items),
    "frozenset": lambda *items: frozenset(items),
    "complex": complex,
    "range": range,
    "slice": slice,
    "ellipsis": lambda: Ellipsis,
    "method": getattr,
    "partial": lambda function, args, keywords: functools.partial(function, *args, **keywords),
}
_FROM_DATA: dict[str, Callable[..., Any]] = {
    "int": lambda text: int(text, 16),
    "float": _float,
    "bytes": bytes.fromhex,
    "dict": lambda *items: {_decode(key): _decode(value) for key, value in items},
    "ordered": lambda *items: OrderedDict((_decode(k), _decode(v)) for k, v in items),
    "class": resolve,
    "function": resolve,
    "module": importlib.import_module,
    "enum": _enum,
    "dataclass": lambda reference, *fields: _filled(object.__new__(resolve(reference)), fields),
    "subclass": _subclass,
    "path": lambda reference, text: resolve(reference)(text),
    "number": lambda reference, value: resolve(reference)(_decode(value)),
    "torch": _torch,
    "numpy.dtype": lambda name: importlib.import_module("numpy").dtype(name),
    "numpy.scalar": _numpy_scalar,
}
