"""The inverse of `encoding`. It imports the modules that the data names."""

from __future__ import annotations

import enum
import functools
import importlib
import struct
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from kernelcache._model.encoding import Encoder, module_name
from kernelcache._model.errors import Malformed, Unencodable, cause

Tags = Mapping[str, Callable[..., Any]]


def resolve(reference: str) -> Any:
    """The class or function that "module:name" stands for."""
    module, _, qualname = reference.partition(":")
    if reference == "builtins:NoneType":
        return type(None)
    # Importing the running script by its name would run it again.
    module = "__main__" if module == module_name("__main__") else module
    return functools.reduce(getattr, qualname.split("."), importlib.import_module(module))


def decode(encoded: Any, more: Tags | None = None) -> Any:
    """Raises Unencodable for what has no way back: lambdas, local classes, stated keys.
    Raises Malformed for data that is no encoding at all.

    `more` are an adapter's own tags, each with a function of the data that follows it.
    """
    try:
        return _Decoder(more or {}).value(encoded)
    except Unencodable:
        raise
    except (ValueError, TypeError, IndexError, RecursionError) as error:
        raise Malformed(f"a value is not well formed ({cause(error)})") from error
    except Exception as error:
        raise Unencodable(f"it cannot be rebuilt ({type(error).__name__}: {error})") from error


def _class(reference: str, base: str) -> Any:
    """Only a class of the expected kind may be called."""
    cls = resolve(reference)
    if not (isinstance(cls, type) and any(parent.__name__ == base for parent in cls.__mro__)):
        raise Unencodable(f"{reference} is no kind of {base}")
    return cls


class _Decoder:
    def __init__(self, more: Tags) -> None:
        self._more = more

    def value(self, encoded: Any) -> Any:
        if not isinstance(encoded, list):
            return encoded
        tag, *rest = encoded
        if tag in _FROM_VALUES:
            return _FROM_VALUES[tag](*map(self.value, rest))
        build = self._more.get(tag) or _FROM_DATA.get(tag) or getattr(self, f"_from_{tag}", None)
        if build is None:
            if tag == "keyed":
                raise Unencodable("a value that is known only by its own key cannot be rebuilt")
            raise Malformed(f"{tag!r:.40} is no kind of value")
        return build(*rest)

    def _filled(self, instance: Any, fields: tuple[Any, ...]) -> Any:
        for name, value in fields:
            object.__setattr__(instance, name, self.value(value))
        return instance

    def _from_dict(self, *items: Any) -> Any:
        return {self.value(key): self.value(value) for key, value in items}

    def _from_ordered(self, *items: Any) -> Any:
        return OrderedDict(self._from_dict(*items))

    def _from_dataclass(self, reference: str, *fields: Any) -> Any:
        return self._filled(object.__new__(resolve(reference)), fields)

    def _from_subclass(self, reference: str, plain: Any, *fields: Any) -> Any:
        value = self.value(plain)
        cls = _class(reference, type(value).__name__)
        try:
            return self._filled(type(value).__new__(cls, value), fields)
        except TypeError:  # a native subclass, such as torch.Size
            return cls(value)

    def _from_enum(self, reference: str, member: Any) -> Any:
        cls = _class(reference, enum.Enum.__name__)
        return cls[member] if isinstance(member, str) else cls(self.value(member[1]))

    def _from_number(self, reference: str, value: Any) -> Any:
        return _class(reference, "Numeric")(self.value(value))


def _float(text: str) -> float:
    is_nan = len(text) == 16 and text[1:3] == "ff"
    return float(struct.unpack(">d", bytes.fromhex(text))[0] if is_nan else text)


def _partial(function: Any, args: Any, keywords: Any) -> Any:
    if type(args) is not tuple:  # a range would be spelled out, however long
        raise Unencodable("the arguments of a partial are no tuple")
    return functools.partial(function, *args, **keywords)


def _torch(kind: str, text: str) -> Any:
    torch = importlib.import_module("torch")
    return torch.device(text) if kind == "device" else getattr(torch, text.removeprefix("torch."))


def _numpy_scalar(dtype: str, data: str) -> Any:
    return importlib.import_module("numpy").frombuffer(bytes.fromhex(data), dtype)[0]


_FROM_VALUES: Tags = {
    "tuple": lambda *items: items,
    "list": lambda *items: list(items),
    "set": lambda *items: set(items),
    "frozenset": lambda *items: frozenset(items),
    "complex": complex,
    "range": range,
    "slice": slice,
    "ellipsis": lambda: Ellipsis,
    "method": getattr,
    "partial": _partial,
}
_FROM_DATA: Tags = {
    "int": lambda text: int(text, 16),
    "float": _float,
    "bytes": bytes.fromhex,
    "class": resolve,
    "function": resolve,
    "module": importlib.import_module,
    "path": lambda reference, text: _class(reference, "PurePath")(text),
    "torch": _torch,
    "numpy.dtype": lambda name: importlib.import_module("numpy").dtype(name),
    "numpy.scalar": _numpy_scalar,
}


def storable(value: object) -> Any:
    """Its encoding, if that decodes to the same. Raises Unencodable."""
    encoder, again = Encoder(), Encoder()
    encoded = encoder.encode(value)
    if again.encode(decode(encoded)) != encoded or again.roots != encoder.roots:
        raise Unencodable("it does not come back the same")
    return encoded
