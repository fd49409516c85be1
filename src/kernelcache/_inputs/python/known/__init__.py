"""Sorts what scanned code can call outside itself: pure, a question, or unknown."""

from __future__ import annotations

import builtins
import enum
import os
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from kernelcache._inputs import questions
from kernelcache._inputs.files import packages
from kernelcache._inputs.python import internals
from kernelcache._inputs.python.known import names
from kernelcache._model import MISSING


class Sort(enum.Enum):
    PURE = enum.auto()
    SETTING = enum.auto()  # a question whose answer is in the key
    QUESTION = enum.auto()  # one whose answer is in the manifest
    NATIVE = enum.auto()  # `libraries` says whether its content and the files that it is given tell
    TYPE = enum.auto()  # pure unless it is called
    UNKNOWN = enum.auto()


class Verdict(NamedTuple):
    sort: Sort
    name: str
    # For a question, its name in `questions`. For a pure call, the package whose modes it obeys.
    asks: str = ""


_Meaning = tuple[Sort, str]
_HOMES = {"posix": "os", "nt": "os", "posixpath": "os.path", "genericpath": "os.path"}
_HOMES |= {"_collections_abc": "collections", "_pydatetime": "datetime"}
_DATA = (
    type(None),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    range,
    tuple,
    list,
    dict,
    set,
    frozenset,
)
_NATIVE_FUNCTIONS = (
    *("builtin_function_or_method", "cython_function_or_method", "fused_cython_function"),
    *("nb_func", "nb_method", "nb_bound_method", "instancemethod"),
)
_ARRAY_TYPES = ("ufunc", "_ArrayFunctionDispatcher", "dtype", "layout", "memory_format")
_WITH_UFUNCS = ("numpy", "numpy._core._multiarray_umath", "numpy.core._multiarray_umath")
_OPERATOR_MODULES = (
    *("torch", "torch.functional", "torch.nn.functional", "torch._C._nn", "torch._C._linalg"),
    *("torch._C._special", "torch._C._fft"),
)


def _tables() -> Iterator[tuple[str, str, _Meaning]]:
    """A later one overrides an earlier one."""
    yield from ((m, words, (Sort.PURE, "")) for m, words in names.PURE.items())
    for module, words in names.WITH_MODES.items():
        yield module, words, (Sort.PURE, module.partition(".")[0])
    yield from ((m, words, (Sort.SETTING, "")) for m, words in names.SETTINGS.items())
    yield from ((m, words, (Sort.NATIVE, "")) for m, words in names.NATIVE.items())
    for question in questions.PLAIN:
        module, _, word = question.rpartition(".")
        yield module, word, (Sort.QUESTION, question)
    for question, table in names.QUESTIONS.items():
        yield from ((m, words, (Sort.QUESTION, question)) for m, words in table.items())
    yield "torch", "Tensor", (Sort.TYPE, "")  # calling it fills in the default dtype


# By dotted name. A whole module ends in ".*".
_LISTED: dict[str, _Meaning] = {
    f"{module}.{word.lstrip('-')}": (Sort.UNKNOWN, "") if word[0] == "-" else meaning
    for module, words, meaning in _tables()
    for word in words.split()
}
_WITH_EXCEPTIONS = {name.rpartition(".")[0] for name in _LISTED if name[-1] != "*"}
# How many modules there were, and the listed objects in them by id, each with its dotted name.
_index: tuple[int, dict[int, tuple[str, object]]] = (0, {})


def _listed_name(thing: object) -> str:
    """Goes by identity, since a function's own name is often not its public one."""
    global _index
    if _index[0] != (count := len(sys.modules)):
        found = {}
        for name in _LISTED:
            module, _, word = name.rpartition(".")
            if callable(value := getattr(sys.modules.get(module), "__dict__", {}).get(word)):
                found[id(value)] = name, value
        _index = count, found
    return _index[1].get(id(thing), ("",))[0]


def _of_whole(module: str) -> _Meaning | None:
    module = _HOMES.get(module, module).lstrip("_")  # `_json` is a part of `json`
    if is_compiler(module):
        return Sort.PURE, ""
    while module and f"{module}.*" not in _LISTED:
        module = module.rpartition(".")[0]
    return _LISTED.get(f"{module}.*")


def is_compiler(module: str) -> bool:
    """A DSL's own operations are pure. Its adapter's key has the settings that they obey."""
    package = packages.opaque(module)
    return package not in (None, packages.STANDARD, *packages.BY_VERSION, *names.RUNTIMES)


def is_listed(module: str) -> bool:
    return _of_whole(module) is not None


def is_all_pure(module: str) -> bool:
    return _of_whole(module) == (Sort.PURE, "") and module not in _WITH_EXCEPTIONS


def holds_settings(value: object) -> bool:
    """An object of torch or JAX whose plain attributes a scan counts."""
    return _is_for_settings(type(value))


def _is_for_settings(kind: type) -> bool:
    is_theirs = str(kind.__module__).startswith(("torch.", "jax."))
    is_named = kind.__name__.endswith(("Module", "Config", "ModuleInstance", "Precision"))
    return is_theirs and is_named and not any("__call__" in vars(base) for base in kind.__mro__)


def owner_of(function: Any) -> Any:
    """The object that a method is bound to. None for anything else."""
    kind = type(function)
    is_bound = kind is types.MethodType or kind.__name__ in _NATIVE_FUNCTIONS
    owner = getattr(function, "__self__", None) if is_bound else None
    # pybind11 keeps a function's record there.
    is_record = type(owner).__name__.startswith(("PyCapsule", "pybind11_detail_function_record"))
    return None if is_record or isinstance(owner, types.ModuleType) else owner


def of(thing: Any, path: str = "") -> Verdict | None:
    """None for scanned code and for data. `path` is its name in a module that is not scanned."""
    kind = type(thing)
    if thing is MISSING:
        return None
    if path in _LISTED and not (callable(thing) and _is_scanned(thing)):
        return Verdict(_LISTED[path][0], path, _LISTED[path][1])
    if kind in _DATA or issubclass(kind, types.ModuleType):
        return None
    if _is_generator(kind):  # a hit would not advance it
        return Verdict(Sort.UNKNOWN, path or f"a {kind.__module__}.{kind.__name__} made earlier")
    if kind.__module__ == "ctypes" and hasattr(kind, "_func_flags_"):
        return _of_library(os.path.basename(thing._name or "") or "the C library")
    if (owner := owner_of(thing)) is not None and not _listed_name(thing):
        return _of_method(thing, owner, path)
    if issubclass(kind, type) or callable(thing):
        return _of_code(thing, path)
    if not path or _is_scanned(kind):
        return None
    is_value = issubclass(kind, (enum.Enum, *_DATA[2:7])) or kind.__name__ in _ARRAY_TYPES
    sort, asks = _of_whole(path.rpartition(".")[0]) or (Sort.UNKNOWN, "")
    return Verdict(Sort.PURE if is_value else sort, path, asks)


def of_method_named(word: str) -> Verdict | None:
    """Where the object is not known."""
    if word in names.METHODS_THAT_ASK:
        return Verdict(Sort.QUESTION, f"Path.{word}", names.METHODS_THAT_ASK[word])
    if word == "__context__":  # it may be the error that the caller is handling
        return Verdict(Sort.UNKNOWN, "an exception's __context__")
    if word in names.RANDOM_METHODS and "torch" in sys.modules:
        return Verdict(Sort.UNKNOWN, f"torch.Tensor.{word}")
    return None


def _of_library(file: str) -> Verdict | None:
    """One that ctypes has loaded. The system's own would tell what Python's `os` does."""
    is_systems = file.startswith(("the C", "libc.", "libdl.", "librt.", "libpthread.", "libpython"))
    return Verdict(Sort.UNKNOWN, f"a function of {file}") if is_systems else None


def _of_method(method: Any, owner: Any, path: str) -> Verdict | None:
    word, cls = str(getattr(method, "__name__", "")), type(owner)
    if _is_generator(cls) or holds_settings(owner):
        return Verdict(Sort.UNKNOWN, path or f"{_home(cls).lstrip('_')}.{word}")
    verdict = _of_code(owner if issubclass(cls, type) else cls, "")
    if verdict is None:
        return None
    return of_method_named(word) or verdict._replace(name=path or f"{verdict.name}.{word}")


def _is_generator(kind: type) -> bool:
    homes = [str(base.__module__) for base in kind.__mro__]
    is_numpys = any(home.startswith("numpy.random") for home in homes)
    return is_numpys or ("_random" in homes and kind.__name__ != "SystemRandom")


def _home(thing: Any) -> str:
    """The module of a function or a class. A wrapper takes the name of what it wraps."""
    if type(thing) is types.FunctionType:
        code_home, named = str(thing.__globals__.get("__name__")), str(thing.__module__)
        return named if packages.opaque(code_home) and packages.opaque(named) else code_home
    if type(thing) in (types.MethodDescriptorType, types.WrapperDescriptorType):
        thing = thing.__objclass__
    if isinstance(thing, type):
        return internals.home_of(thing)
    home = getattr(thing, "__module__", None) or _module_of_builtin(thing)
    return home if isinstance(home, str) else str(type(thing).__module__)


def _module_of_builtin(thing: Any) -> str | None:
    if type(thing) is not types.BuiltinFunctionType:
        return None
    is_static = hasattr(builtins, thing.__qualname__.partition(".")[0])  # as `str.maketrans` is
    return getattr(thing.__self__, "__name__", "builtins" if is_static else "?")


def _is_native(thing: Any) -> bool:
    if isinstance(thing, type):
        return internals.is_native(thing, inherited=False)
    return type(thing).__name__ in _NATIVE_FUNCTIONS


def _is_scanned(thing: Any) -> bool:
    return packages.opaque(_home(thing)) is None and not _is_native(thing)


def _of_code(thing: Any, path: str) -> Verdict | None:
    kind, home = type(thing), _home(thing)
    if kind.__name__ in _ARRAY_TYPES and kind.__module__ == "numpy":
        if kind.__name__ == "ufunc" and not _is_numpys(thing):
            return Verdict(Sort.UNKNOWN, f"the ufunc {thing.__name__}")
        name = _listed_name(thing)
        return Verdict(_LISTED[name][0] if name else Sort.PURE, name or path)
    if _is_scanned(thing):
        return None
    word, listed = str(getattr(thing, "__name__", kind.__name__)), _listed_name(thing)
    name = listed or path or f"{_HOMES.get(home, home)}.{word}"
    if home == "posix" and word in names.OBSERVED_IN_OS:
        return Verdict(Sort.UNKNOWN, f"{word} after `from os import {word}`")
    meaning = _LISTED.get(listed) or _of_whole(home) or _by_nature(thing, home, word)
    if meaning is None:
        meaning = (Sort.UNKNOWN if packages.opaque(home) else Sort.NATIVE), ""
    return Verdict(meaning[0], name, meaning[1])


def _is_numpys(ufunc: Any) -> bool:
    """Any extension can make a ufunc, and it does not tell which one did."""
    homes = (getattr(sys.modules.get(name), "__dict__", {}) for name in _WITH_UFUNCS)
    return any(one is ufunc for home in homes for one in home.values())


def _by_nature(thing: Any, home: str, word: str) -> _Meaning | None:
    if isinstance(thing, type):
        bases = {f"{base.__module__}.{base.__name__}" for base in thing.__mro__}
        is_value = not bases.isdisjoint(("builtins.BaseException", "enum.Enum", "numpy.generic"))
        is_handle = home.startswith("cuda.bindings.") or (home == "_ctypes" and "Func" not in word)
        return (Sort.PURE, "") if is_value or is_handle or _is_for_settings(thing) else None
    if home.startswith("numpy.") and word in ("_reconstruct", "_frombuffer", "scalar"):
        return Sort.PURE, ""  # what an array reduces to
    return (Sort.PURE, "torch") if home in _OPERATOR_MODULES and is_fixed_operator(word) else None


def is_fixed_operator(name: str) -> bool:
    """Whether torch's dispatcher has an operator of this name, which draws no random numbers."""
    torch = sys.modules["torch"]
    packet = None if name.startswith("_") else getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, each) for each in getattr(packet, "overloads", list)()]
    real = [each for each in overloads if torch._C._dispatch_has_kernel(each.name())]
    return bool(real) and not any(torch.Tag.nondeterministic_seeded in each.tags for each in real)
