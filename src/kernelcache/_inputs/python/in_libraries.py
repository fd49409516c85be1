"""Looks for monkeypatches and changed tables in the packages that count by version.

A scan asks these through its guards, like the questions in `internals`.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import gc
import sys
import types
from collections.abc import Iterator
from typing import Any

from kernelcache._host import copies, functions
from kernelcache._host.tables import Tables
from kernelcache._inputs.files import packages
from kernelcache._inputs.python.internals import (
    class_dict,
    is_native,
    may_be_projects,
    registered,
    subclasses,
)
from kernelcache._model.key import digest

_FUNCTION_IN: dict[type, str] = {
    **dict.fromkeys((staticmethod, classmethod, types.MethodType), "__func__"),
    **dict.fromkeys((functools.partial, functools.partialmethod), "func"),
    property: "fget",
    functools._lru_cache_wrapper: "__wrapped__",
}
# How far into a library's tables and objects we look.
_MAX_DEPTH = 5
_IMMUTABLE_TYPE = 1 << 8
_CONSTANTS = {bool, int, float, str, bytes}
_FUNCTIONS = {types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType}
_NO_PYTHON_CODE = {
    *(*_CONSTANTS, type(None), tuple, dict, types.ModuleType, types.BuiltinFunctionType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.MethodDescriptorType),
}


def function_in(value: Any) -> Any:
    """What a wrapper calls, which may be one of our hooks. Anything else comes back as it is."""
    kind = type(value)
    if kind is types.FunctionType:
        is_hook = hasattr(value, "_kernelcache_hook") and not _outside_home(value)
        return value._kernelcache_hook if is_hook else value
    if kind.__name__ == "_ArrayFunctionDispatcher":
        return value.__wrapped__
    return getattr(value, _FUNCTION_IN[kind]) if kind in _FUNCTION_IN else value


@functools.cache
def _is_library(module: object) -> bool:
    """`typing_extensions` patches `typing`, and a named tuple's code has a module of its own."""
    name = str(module)
    return name.startswith(("namedtuple_", "typing_extensions")) or bool(packages.opaque(name))


def _outside_home(code: Any) -> str:
    """The module of Python code that is no library's. Empty for anything else."""
    kind = type(code)
    if Tables.is_mock(code):
        return "__main__"
    if kind is types.FunctionType:
        home = code.__globals__.get("__name__")
    elif issubclass(kind, type):
        home = code.__module__
    elif not callable(code) or kind.__flags__ & _IMMUTABLE_TYPE:
        return ""
    else:
        home = kind.__module__
    return "" if _is_library(home) else str(home)


def patches_in(places: str) -> tuple[tuple[tuple[str, object], ...], tuple[str, ...]]:
    """Looks into each "module=name,name", "module:Class" or "package.*".

    Returns the outside code there, by its name. An installed package's is given by its bytecode,
    since a scan would enter that package. Then come the constants, and the functions that lie under
    another's name, each as "owner name value". Only the source can tell if those are patches.
    """
    found: list[tuple[str, object]] = []
    others = []
    for owner, module, _, items in members(places.split()):
        for name, value in items:
            kind, code = type(value), value
            if kind in _CONSTANTS and (name[0] != "_" or name.isupper()):  # others are state
                # `tokenize` builds its patterns from sets, so each process has others.
                others += (
                    [] if (owner, kind) == ("tokenize", str) else [f"{owner} {name} {value!r}"]
                )
            elif kind in _FUNCTIONS and value.__name__ != name and name[0] != "_":
                others.append(f"{owner} {name} def {value.__qualname__}")
            if kind in _NO_PYTHON_CODE or (
                kind is types.FunctionType
                and _is_library(value.__globals__.get("__name__"))
                and not hasattr(value, "_kernelcache_hook")
            ):
                continue
            while (inner := function_in(code)) is not code:
                code = inner
            if not (home := _outside_home(code)):
                continue
            if may_be_projects(home):
                found.append((f"{owner}.{name}", value))
            elif not _imports(module, home.partition(".")[0]):
                body = digest(code.__code__.co_code) if type(code) is types.FunctionType else ""
                found.append((f"{owner}.{name}", f"{home} {body}"))
    return tuple(found), tuple(others)


@functools.lru_cache(maxsize=256)
def _registered_with(cls: Any, token: object) -> list[tuple[str, Any]]:
    """The project's classes that an abstract class of a library counts as its subclasses.

    Each registration changes the `token`.
    """
    own = [
        one for one in registered(cls) if one is not None and may_be_projects(str(one.__module__))
    ]
    inner = (one for one in subclasses(cls) if one.__module__ == cls.__module__)
    found = [(f"register({one.__qualname__})", one) for one in own]
    return found + [each for one in inner for each in _registered_with(one, token)]


def members(places: list[str]) -> Iterator[tuple[str, Any, Any, list[tuple[str, Any]]]]:
    """For each place: its owner's name, its module, its dict, and the items there."""
    for place in places:
        owner, _, words = place.removesuffix(".*").partition("=")
        name, _, qualname = owner.partition(":")
        if name[0] == "+":  # a standard module that a function imports, and a lazy import in it
            with contextlib.suppress(ImportError):
                __import__(name[1:])
                getattr(sys.modules[name[1:]], words, None)
            continue
        thing = module = sys.modules.get(name)
        for part in qualname.split(".") if qualname else ():
            thing = getattr(thing, "__dict__", {}).get(part)
        held = class_dict(thing) if isinstance(thing, type) else getattr(thing, "__dict__", {})
        if words:
            yield owner, module, held, [(word, held.get(word)) for word in words.split(",")]
        elif qualname:
            is_abstract = isinstance(thing, abc.ABCMeta)
            more = _registered_with(thing, abc.get_cache_token()) if is_abstract else ()
            yield owner, module, held, [*held.items(), *more]
        elif module is not None:  # it was not imported when the scan was made
            for label, inner in copies.namespaces(name).items():
                yield label, module, copies.fields_of(inner), list(vars(inner).items())


def state_at(
    places: str, homes: str = ""
) -> tuple[tuple[tuple[str, str], ...], tuple[tuple[str, object], ...]]:
    """The text of each "module=name" or "module:Class=name", and the project's code in them.

    With `homes`, they are registries: an entry counts if it has such code, or a class from there.
    A module with a dash in front is left out.
    """
    texts, found, wanted = [], [], set(homes.split())
    for owner, _, _, [(name, value)] in members(places.split()):
        held: list[Any] = []
        if homes and isinstance(value, dict | set | list | tuple):
            entries = []
            for entry in [*(value.items() if isinstance(value, dict) else zip(value))]:
                own: list[Any] = []
                text, home = _text(entry, own, 0), getattr(entry[0], "__module__", "")
                by_file = (f"-{getattr(one, '__module__', '')}" for one in (entry[0], *own))
                if (own or home in wanted) and wanted.isdisjoint(by_file):
                    entries.append((text, own))
            entries.sort(key=lambda entry: entry[0])
            text, held = " ".join(t for t, _ in entries), [c for _, own in entries for c in own]
        else:
            is_bound = type(value) is types.MethodType
            text = (not is_bound and definition_of(value)) or _text(value, held, 0)
        texts += [(f"{owner}={name}", text)] if text else []
        found += [(f"{owner}={name}", code) for code in held]
    return tuple(texts), tuple(found)


def definition_of(value: Any, depth: int = _MAX_DEPTH) -> str:
    """What a program can change in a library's function while that stays in its place.

    Other defaults than constants are markers, caches or streams.
    """
    while (inner := function_in(value)) is not value:
        value = inner
    if type(value) is not types.FunctionType or _outside_home(value):
        return ""
    given = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
    text, code = repr(_constants_in(given)) if given else "", value.__code__
    if functions.has_other_code(value):
        text += digest(functions.code_text(code))[:32]
    elif code.co_name != value.__name__:
        text += code.co_name
    return text + (definition_of(vars(value).get("__wrapped__"), depth - 1) if depth else "")


def _constants_in(value: Any) -> object:
    if type(value) is tuple:
        return list(map(_constants_in, value))
    return value if type(value) in _CONSTANTS else None


def _text(value: Any, held: list[Any], depth: int) -> str:
    """The same in every process. `held` gets the project's code and objects."""
    kind = type(value)
    if kind is str and value[:1] == "/":  # an installation may move
        return repr(value.rpartition("-packages/")[2].removeprefix(sys.base_prefix))
    if kind in _CONSTANTS or value is None or depth > _MAX_DEPTH:
        return repr(value) if depth <= _MAX_DEPTH else kind.__name__
    if isinstance(value, (dict, types.MappingProxyType)):
        pairs = (_text(pair, held, depth) for pair in [*value.items()])
        return f"{{{','.join(sorted(pairs))}}}"
    if isinstance(value, (tuple, list, set, frozenset)):
        items = [_text(item, held, depth + 1) for item in [*value]]
        return f"[{','.join(items if isinstance(value, tuple | list) else sorted(items))}]"
    code = value if callable(value) or kind in _FUNCTION_IN else kind
    while (inner := function_in(code)) is not code:
        code = inner
    name = f"{getattr(code, '__module__', '')}.{getattr(code, '__qualname__', kind.__name__)}"
    home = _outside_home(code)
    # A native class may name a module that does not exist, as those that scipy.fft registers do.
    is_nameless = isinstance(code, type) and is_native(code) and home not in sys.modules
    if home and may_be_projects(home) and not is_nameless:
        held.append(value)
        return str(getattr(code, "__qualname__", ""))
    name += definition_of(value)
    if kind is types.MethodType:
        return name + _text(value.__self__, held, depth + 1)
    if kind is functools.partial:
        return name + _text((value.args, value.keywords), held, depth + 1)
    if kind is types.FunctionType and value.__closure__ and not home:  # as for a dataclass's fields
        cells = gc.get_referents(*value.__closure__)
        return name + _text([one for one in cells if type(one) in (tuple, list)], held, depth + 1)
    if callable(value) or kind.__module__ == "logging" or isinstance(value, types.ModuleType):
        return name + (digest(code.__code__.co_code) if home and hasattr(code, "__code__") else "")
    if is_native(kind):
        text = str(value.pattern) if kind.__name__ == "Pattern" else repr(value)
        return name if " at 0x" in text else text
    return name + _text(getattr(value, "__dict__", None), held, depth + 2)


@functools.cache
def _imports(module: Any, package: str) -> bool:
    """Whether the library itself may have put that package's code there."""
    return any(f"{word} {package}" in source_of(module) for word in ("import", "from"))


@functools.lru_cache(maxsize=4)
def source_of(module: Any) -> str:
    path = str(getattr(module, "__dict__", {}).get("__file__"))
    with contextlib.suppress(OSError), open(path if path.endswith(".py") else "", "rb") as file:
        return file.read().decode(errors="replace")
    return ""
