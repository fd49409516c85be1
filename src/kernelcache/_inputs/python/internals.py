"""Looks inside objects and modules, where one attribute does not tell.

A scan asks these through its guards, and so does the check of a scan's memo, which needs no more
of the scan than this.
"""

from __future__ import annotations

import abc
import contextvars
import copyreg
import gc
import re
import sys
import typing
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from kernelcache._host import imports, target
from kernelcache._inputs import files
from kernelcache._inputs.python.guards import in_order
from kernelcache._inputs.python.ownership import is_native
from kernelcache._model.encoding import fields_of
from kernelcache._model.fast_path import MISSING


def loaded(name: str) -> Any:
    return sys.modules.get(name, MISSING)


def names_in(owner: object) -> tuple[str, ...]:
    return tuple(vars(owner))


def size_of(owner: object) -> int:
    return len(vars(owner))


def search_path() -> list[str]:
    return list(sys.path)


def exists(module: str) -> bool:
    return imports.find_dotted(module) is not None


def files_of(module: str) -> tuple[Any, ...] | None:
    """An unimported module's origin and package, then the states of its source and bytecode."""
    spec = imports.find_dotted(module)
    if spec is None:
        return None
    states = [path and files.signature(path) for path in (spec.origin, spec.cached)]
    return (spec.origin, spec.parent, *(tuple(state or ()) for state in states))


def native_files(thing: Any) -> tuple[str, tuple[str, ...]] | None:
    """Of an extension's function or class: its module, and the files that may hold it."""
    if isinstance(thing, type) and not is_native(thing, inherited=False):
        return None
    owner = getattr(thing, "__self__", None)
    module = str(getattr(thing, "__module__", None) or getattr(owner, "__name__", None))
    own = getattr(sys.modules.get(module), "__file__", None)
    if isinstance(own, str) and own.endswith(".so"):
        return module, (own,)
    top = module.partition(".")[0].lstrip("_")
    paths = (
        str(getattr(other, "__dict__", {}).get("__file__"))
        for name, other in list(sys.modules.items())
        if name.partition(".")[0].lstrip("_") == top
    )
    return module, tuple(sorted(path for path in paths if path.endswith(".so")))


def reads_own_dict(kind: Any) -> bool:
    """Whether an instance's attributes are looked up in the usual way."""
    is_usual = kind is SimpleNamespace or kind.__getattribute__ is object.__getattribute__
    is_callable = any("__call__" in vars(base) for base in kind.__mro__)
    return bool(kind.__dictoffset__ and is_usual and not is_callable)


def is_data_descriptor(value: object) -> bool:
    return hasattr(type(value), "__set__") or hasattr(type(value), "__delete__")


def count_fields(value: object) -> int:
    return len(fields_of(value))


def plain_value(value: object) -> object:
    """Of an instance of a subclass of a built-in number or string."""
    base: Any = next(base for base in (int, float, str, bytes) if isinstance(value, base))
    return base.__getnewargs__(value)[0]


def value_of(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return MISSING


def registered(cls: type) -> tuple[type, ...]:
    """Its virtual subclasses, which `isinstance` goes by."""
    references: Iterable[Any] = abc._get_dump(cls)[0]  # type: ignore[attr-defined]
    return tuple(in_order([reference() for reference in references])) if references else ()


def annotation_parts(value: Any) -> tuple[Any, tuple[Any, ...]]:
    """Its origin and arguments, or else its name and what it stands for."""
    if (origin := typing.get_origin(value)) is not None:
        return origin, typing.get_args(value)
    name = getattr(value, "__forward_arg__", None) or getattr(value, "__name__", repr(value))
    fields = ("__bound__", "__constraints__", "__supertype__", "__value__")
    return str(name), tuple(filter(None, (getattr(value, field, None) for field in fields)))


def subclasses(cls: type) -> tuple[type, ...]:
    return tuple(type.__subclasses__(cls))


def reduced(value: Any) -> Any:
    """A native object's state, as it tells it to `copy`. Raises if it does not."""
    kind = type(value)
    reducer = copyreg.dispatch_table.get(kind)
    defined = {name for base in kind.__mro__[:-1] for name in vars(base)}
    # The default would say nothing of a state that it cannot see.
    if reducer is None and defined.isdisjoint(("__reduce__", "__reduce_ex__", "__setstate__")):
        raise TypeError
    state = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(state, str):
        return state
    return (*state[:3], *(tuple(items or ()) for items in state[3:5]))


def _inside(memo: Any) -> tuple[dict[Any, Any], list[Any]]:
    """No API shows a memo's table and its linked items, but the garbage collector sees them."""
    seen = [
        item
        for item in gc.get_referents(memo)
        if not (type(item) is type and item.__name__ == "_lru_list_elem")
    ]
    end = max(
        index for index, item in enumerate(seen) if type(item) is dict and item is not vars(memo)
    )
    return seen[end], [item for item in seen[:end] if item is not type(memo)]


def memo_table(memo: Any) -> dict[Any, Any]:
    """It changes whenever the items do."""
    return _inside(memo)[0]


def memo_items(memo: Any) -> tuple[tuple[Any, Any], ...]:
    table, linked = _inside(memo)
    if memo.cache_parameters()["maxsize"] is None:
        return tuple(table.items())
    return tuple(zip(linked[::2], linked[1::2], strict=True))


def other_targets(memo: Any, variable: str) -> tuple[str, ...]:
    """What a memo of a library's target holds, apart from what its variable now says."""
    held = {re.sub(r"\D", "", str(value)) for _, value in memo_items(memo)}
    return tuple(sorted(held - {re.sub(r"\D", "", target.resolved(variable))} if held else ()))
