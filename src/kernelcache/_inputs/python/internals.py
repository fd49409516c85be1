"""Looks inside objects and modules, where one attribute does not tell.

A scan asks these through its guards, and so does the check of a scan's memo, which needs no more
of the scan than this.
"""

from __future__ import annotations

import abc
import builtins
import codecs
import contextlib
import contextvars
import copyreg
import functools
import gc
import sys
import types
import typing
import warnings
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from kernelcache._host import copies, functions, imports, target
from kernelcache._host.tables import Tables
from kernelcache._inputs import files
from kernelcache._inputs.files import packages
from kernelcache._inputs.python.guards import in_order
from kernelcache._model import MISSING, pattern
from kernelcache._model.encoding import module_name
from kernelcache._model.key import digest

MAX_ARRAY_BYTES = 64 << 20
# NumPy's defaults for turning an array into text. The others are None.
_PRINTING = {"edgeitems": 3, "threshold": 1000, "floatmode": "maxprec", "precision": 8, "sign": "-"}
_PRINTING |= {"suppress": False, "linewidth": 75, "nanstr": "nan", "infstr": "inf", "legacy": False}
_FORMATTERS = ("formatter", "override_repr")
_BUFFER_SIZE = 8192
# Options for caches, logs and the cluster change no value. Pallas defines its own when imported.
_NOT_JAXS_INPUTS = pattern(
    "cache|_log|traceback|dump|pprint|source|cross_host|timeout|visible_devices|share_binary|proxy"
    "|recoverability|preemption|distributed|pallas|mosaic"
)
_TYPE_ALIASES = {"float": "float64", "complex": "complex128", "int": "int64", "object": "object_"}
_TYPE_ALIASES |= {"a": "bytes_", "bytes": "bytes_", "str": "str_", "unicode": "str_"}
_BUILT_IN = set(map(id, (*vars(builtins).values(), *vars(types).values())))
_MATCHED = 1 << 5 | 1 << 6  # Py_TPFLAGS_SEQUENCE and Py_TPFLAGS_MAPPING
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


# Whose code a function or class is


def class_dict(cls: type) -> dict[str, Any]:
    """The dict behind the read-only view."""
    return copies.fields_of(cls)  # type: ignore[no-any-return]


def home_of(cls: type) -> str:
    """Its module. An extension's class that names none, as Rust's often do, claims `builtins`."""
    if (home := str(cls.__module__)) != "builtins" or id(cls) in _BUILT_IN:
        return home
    for name, module in list(sys.modules.items()):
        held = vars(module) if type(module) is types.ModuleType else {}
        if held.get(cls.__name__) is cls and str(held.get("__file__")).endswith(".so"):
            return name
    return home


def known_by_name(thing: Any, module: object) -> str | None:
    """The opaque package that defines `thing` once and for all, under its own name."""
    if module == "builtins" and isinstance(thing, type):
        module = home_of(thing)
    package = packages.opaque(module) if isinstance(module, str) else None
    if package is None or "<locals>" in thing.__qualname__:
        return None
    if isinstance(thing, type):
        found: Any = sys.modules.get(str(module))
        for name in thing.__qualname__.split("."):
            found = getattr(found, "__dict__", {}).get(name)
        return package if found is thing or is_native(thing, inherited=False) else None
    # A wrapper takes the name of what it wraps, so its own code must be opaque too.
    home = getattr(thing, "__globals__", {"__name__": module}).get("__name__")
    return package if packages.opaque(str(home)) else None


def opaque_package_of(thing: Any) -> str | None:
    """Of a class or function whose name says all about it."""
    if isinstance(thing, (type, types.FunctionType)):
        return known_by_name(thing, thing.__module__)
    return None


def is_plain_object(value: object) -> bool:
    """Whether its class and its fields say all about it."""
    return value is not None and not isinstance(value, type) and not is_native(type(value))


def is_inert(thing: Any) -> bool:
    """Whether it is a DSL's, or a type such as `int` or a dtype. Calling those asks nothing."""
    home = str(getattr(thing, "__module__", ""))
    is_value_type = isinstance(thing, type) and home in ("builtins", "numpy", "jax.numpy")
    return is_value_type or packages.opaque(home) in packages.COMPILERS


def is_native(cls: type, *, inherited: bool = True) -> bool:
    """Whether instances may hold state that Python cannot see."""
    return any(
        base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE
        or type(vars(base).get("__new__")) is types.BuiltinFunctionType
        for base in (cls.__mro__ if inherited else (cls,))
        if not inherited or (base not in (object, types.SimpleNamespace, typing.Generic))
    )


def is_foreign_native(cls: type) -> bool:
    """Whether it is, or inherits from, an extension's class."""
    natives = (base for base in cls.__mro__ if is_native(base, inherited=False))
    return any(packages.opaque(home_of(base)) != packages.STANDARD for base in natives)


def name_of(cls: type) -> tuple[str | None, ...]:
    """All that a scan takes from a class that it does not enter."""
    return opaque_package_of(cls), module_name(str(cls.__module__)), cls.__qualname__, cls.__name__


# Modules


def loaded(name: str) -> Any:
    return sys.modules.get(name, MISSING)


def is_lazy(value: object) -> bool:
    """Whether it is a module of `importlib.util.LazyLoader`'s, which any look at it would run."""
    return type(value).__name__ == "_LazyModule" and type(value).__module__ == "importlib.util"


def is_projects(namespace: dict[str, Any]) -> bool:
    """Whether a module's dict is that of a script, a notebook or a module that is not installed."""
    name, path = str(namespace.get("__name__")), namespace.get("__file__")
    if name == "__main__":
        return True
    if path is None and "__builtins__" in namespace:  # its code came from `exec`
        return may_be_projects(name) and not name.startswith("namedtuple_")
    return isinstance(path, str) and "-packages/" not in path and not packages.opaque(name)


def belongs_to_project(thing: Any) -> bool | None:
    """None for data, which belongs to whoever holds it."""
    kind = type(thing)
    if is_lazy(thing):
        return False
    if kind is types.FunctionType:  # a library's wrapper takes the module of what it wraps
        return _is_at_home(thing) or belongs_to_project(thing.__globals__)
    if issubclass(kind, type):
        return _is_at_home(thing)
    namespace = vars(thing) if issubclass(kind, types.ModuleType) else thing
    if type(namespace) is not dict:
        return None
    if namespace.get("__spec__") or namespace.get("__name__") == "__main__":
        return is_projects(namespace)
    return ("__builtins__" in namespace and is_projects(namespace)) or None


def _is_at_home(thing: Any) -> bool:
    module = sys.modules.get(str(getattr(thing, "__module__", "__main__")))
    return is_projects(getattr(module, "__dict__", {}))


def may_be_projects(module: str) -> bool:
    """Of a module that may not be imported."""
    top = sys.modules.get(module.partition(".")[0])
    return not packages.opaque(module) and "-packages/" not in str(getattr(top, "__file__", ""))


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
    module = home_of(thing) if isinstance(thing, type) else module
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


# Monkeypatches of the packages that count by version

_FUNCTION_IN: dict[type, str] = {
    **dict.fromkeys((staticmethod, classmethod, types.MethodType), "__func__"),
    **dict.fromkeys((functools.partial, functools.partialmethod), "func"),
    property: "fget",
    functools._lru_cache_wrapper: "__wrapped__",
}
# How far into a library's tables and objects we look.
_MAX_DEPTH = 5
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
    path, is_renamed = code.co_filename, code.co_name != value.__name__
    if path != value.__globals__.get("__file__") and not path.startswith("<frozen"):
        text += digest(functions.code_text(code))[:32]
    elif is_renamed:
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


# Objects


def reads_own_dict(kind: Any) -> bool:
    """Whether an instance's attributes are looked up in the usual way."""
    is_usual = kind is types.SimpleNamespace or kind.__getattribute__ is object.__getattribute__
    is_callable = any("__call__" in vars(base) for base in kind.__mro__)
    return bool(kind.__dictoffset__ and is_usual and not is_callable)


def is_data_descriptor(value: object) -> bool:
    return hasattr(type(value), "__set__") or hasattr(type(value), "__delete__")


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


def matches_as(cls: type) -> int:
    """Whether `match` takes it for a sequence or a mapping, where its bases do not tell."""
    inherited = (base.__flags__ & _MATCHED for base in cls.__bases__)
    return 0 if (own := cls.__flags__ & _MATCHED) in inherited else own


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


def array_digest(value: Any) -> str:
    """Empty if a key cannot hold it: it is too large, or holds objects or metadata."""
    if value.dtype.hasobject or not dtype_text(value.dtype) or value.nbytes > MAX_ARRAY_BYTES:
        return ""
    layout = dtype_text(value.dtype), value.shape, value.strides, value.flags.num
    return digest(str(layout).encode() + value.tobytes())


def layout_of(value: Any) -> tuple[object, ...]:
    """Of an array or a tensor."""
    return value.shape, value.dtype, getattr(value, "strides", None) or value.stride()


def edits_of(value: Any) -> tuple[object, ...]:
    """Changes when the program edits an array or a tensor in place."""
    if not hasattr(value, "is_inference"):
        total, options = 0, ["external_loop", "buffered", "refs_ok", "zerosize_ok"]
        # A mapped file may be far larger than memory.
        is_read = value.flags.writeable and not hasattr(value, "filename")
        for part in sys.modules["numpy"].nditer(value, options) if is_read else ():
            total = zlib.crc32(part.tobytes(), total)
        return layout_of(value), total
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunction():
        # torch counts edits, which is all that can be asked of a GPU's tensor without a wait.
        count = None if value.is_inference() else value._version
        if not torch._C._has_storage(value) or value.is_nested:
            return (count,)
        storage, data = value.untyped_storage(), b""
        # It does not count those through `.data` or NumPy.
        if storage.device.type == "cpu" and storage.data_ptr():
            data = (sys.modules["ctypes"].c_char * storage.nbytes()).from_address(
                storage.data_ptr()
            )
        place = value.storage_offset(), storage._cdata
        for_autograd = value.requires_grad, value.is_leaf and id(value.grad)
        return count, layout_of(value), place, for_autograd, zlib.crc32(data)


def dtype_text(dtype: Any) -> str:
    """Empty if it holds metadata, which its text leaves out."""
    parts = [field[0] for field in (dtype.fields or {}).values()]
    parts += dtype.subdtype[:1] if dtype.subdtype else ()
    return f"{dtype} {dtype.char}" if dtype.metadata is None and all(map(dtype_text, parts)) else ""


def tree_parts(tree: Any) -> tuple[Any, ...]:
    node = tree.node_data()
    # A registered type brings the functions that take it apart and put it together.
    registered = getattr(sys.modules.get("jax._src.tree_util"), "_registry", {})
    is_users = node is not None and opaque_package_of(node[0]) is None
    return (node, registered.get(node[0]) if is_users else None, *tree.children())


def is_output(file: Any) -> bool:
    return not (file.closed or file.readable())


def annotations_of(owner: Any) -> Any:
    """From Python 3.14 on they are evaluated when asked for, and may name what is not imported."""
    if sys.version_info < (3, 14):
        return vars(owner).get("__annotations__")
    annotationlib = __import__("annotationlib")

    with contextlib.suppress(Exception):  # from the user's expressions
        return annotationlib.get_annotations(owner)
    return annotationlib.get_annotations(owner, format=annotationlib.Format.STRING)


# `functools.lru_cache`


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
        # `equal_arguments` puts keys of its own in the place of some.
        return tuple((getattr(key, "original", key), value) for key, value in [*table.items()])
    return tuple(zip(linked[::2], linked[1::2], strict=True))


def other_targets(memo: Any, variable: str) -> tuple[str, ...]:
    """What a memo of a library's target holds, apart from what its variable now says."""
    held = {_digits(value) for _, value in memo_items(memo)}
    return tuple(sorted(held - {_digits(target.resolved(variable))} if held else ()))


def _digits(value: object) -> str:
    return "".join(filter(str.isdecimal, str(value)))


# The settings of torch, NumPy and JAX


def modes(package: str) -> tuple[tuple[str, str], ...]:
    """The modes that its arithmetic obeys. For torch and NumPy, only those that are set."""
    module: Any = sys.modules.get(package)
    if module is None:
        return ()
    if package == "jax":
        context = map(repr, sys.modules["jax._src.config"].trace_context())  # such as the mesh
        options = sorted(one for one in module.config.values.items() if _is_jaxs_input(one[0]))
        text = str([options, *(one for one in context if " at 0x" not in one)])
        return (("JAX's settings", digest(text)[:32]),)
    if package == "numpy":
        printing = (one for one in module.get_printoptions().items() if one[0] not in _FORMATTERS)
        found = {f"NumPy's {name}": one for name, one in printing if one != _PRINTING.get(name)}
        if (size := module.getbufsize()) != _BUFFER_SIZE:  # a sum rounds after each buffer
            found["NumPy's buffer size"] = size
        errors = module.geterr().items()
        found |= {f"NumPy's {name} error": how for name, how in errors if how in ("raise", "call")}
    else:
        found = _torch_modes(module)
    return tuple((name, str(value)) for name, value in found.items())


@functools.cache
def _is_jaxs_input(option: str) -> bool:
    return not _NOT_JAXS_INPUTS.search(option)


def numpys_callbacks() -> tuple[object, ...]:
    """The code that a program has given it, to format numbers and to handle errors."""
    numpy = sys.modules["numpy"]
    by_type, whole = map(numpy.get_printoptions().get, _FORMATTERS)
    given = (*(by_type or {}).items(), ("repr", whole), ("error", numpy.geterrcall()))
    return tuple(one for one in given if one[1] is not None)


def numpys_type_names() -> str:
    """Those in `sctypeDict`, where `dtype` looks, that are not the type's own."""
    numpy = vars(sys.modules["numpy"])
    held = ((name, cls, getattr(cls, "__name__", cls)) for name, cls in numpy["sctypeDict"].items())
    others = ((name, own) for name, cls, own in held if numpy.get(name) is not cls and own != name)
    return " ".join(f"{name}={own}" for name, own in others if _TYPE_ALIASES.get(name) != own)


def _torch_modes(torch: Any) -> dict[str, object]:
    found: dict[str, object] = {}
    if (dtype := torch.get_default_dtype()) is not torch.float32:
        found["torch's default dtype"] = dtype
    # `get_default_device` would start CUDA.
    for mode in torch.overrides._get_current_function_mode_stack():
        found["torch's default device"] = getattr(getattr(mode, "device", None), "type", type(mode))
    for device, usual in (("cpu", torch.bfloat16), ("cuda", torch.float16)):
        if (dtype := torch.get_autocast_dtype(device)) is not usual:
            found[f"torch's dtype for autocast on {device}"] = dtype
        if torch.is_autocast_enabled(device):
            found[f"torch's autocast on {device}"] = dtype
    printing = sys.modules["torch._tensor_str"].PRINT_OPTS
    if printing != type(printing)():
        found["torch's printing"] = printing
    if torch.are_deterministic_algorithms_enabled():
        found["torch's deterministic algorithms"] = True
    for name in ("cuda", "mkldnn"):
        precision = getattr(getattr(torch.backends, name), "matmul", None)
        if (precision := getattr(precision, "fp32_precision", "none")) not in ("none", "ieee"):
            found[f"torch's precision for {name}"] = precision
    return found


def torchs_cpu() -> str:
    """The last bits of a result depend on the library that computes it, and on its threads."""
    from kernelcache._host import switches

    torch, states = sys.modules["torch"], switches.answers(switches.NOT_FOR_THE_CPU)
    threads, cpu = torch.get_num_threads(), torch.backends.cpu.get_cpu_capability()
    return f"{threads} threads, {cpu}, switches {digest(' '.join(states.values()))[:8]}"


def torchs_generators() -> list[bytes]:
    """The states of the default ones. Those of GPUs exist once CUDA has started."""
    import ctypes

    found: list[bytes] = []
    # It may be absent or half imported, or capturing a CUDA graph.
    with contextlib.suppress(KeyError, AttributeError, RuntimeError):
        torch = sys.modules["torch"]
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            for generator in (torch.default_generator, *torch.cuda.default_generators):
                state = generator.get_state()
                found.append(ctypes.string_at(state.data_ptr(), state.numel()))
    return found


def torchs_thread() -> str:
    """What this thread puts around each operator, such as autograd or fake tensors."""
    native = sys.modules["torch"]._C
    added, skipped = (
        native._dispatch_tls_local_include_set(),
        native._dispatch_tls_local_exclude_set(),
    )
    stack = map(native._get_dispatch_stack_at, range(native._len_torch_dispatch_stack()))
    keys = f"{added.raw_repr():x}/{skipped.raw_repr():x}/{native._is_fwd_grad_enabled():d}"
    parts = [f"gradients {'on' if native.is_grad_enabled() else 'off'}", f"keys {keys}"]
    return ", ".join([*parts, *(type(one).__name__ for one in stack)])


def added_to_torch() -> tuple[tuple[tuple[str, str], ...], tuple[object, ...]]:
    """What runs in place of its operators: kernels, each with its file, modes and hooks."""
    torch, kernels = sys.modules["torch"], []
    for name in _python_kernels(len(torch.library._impls)):
        _, operator, key = name.split("/")
        for line in torch._C._dispatch_dump(f"aten::{operator}").splitlines():
            path = line.partition(" registered at ")[2].partition(" :: ")[0].rpartition(":")[0]
            is_torchs = path.startswith(torch.__path__[0]) and not path.endswith("/library.py")
            if line.startswith((f"{key}:", f"{key}[")) and path[-4:] != ".cpp" and not is_torchs:
                kernels.append((operator, path))
    modes = sys.modules["torch.utils._python_dispatch"]._get_current_dispatch_mode_stack()
    modes += torch.overrides._get_current_function_mode_stack()
    modes = [one for one in modes if may_be_projects(type(one).__module__)]
    modes += torch._C._autograd._top_saved_tensors_default_hooks(True) or ()
    return tuple(kernels), tuple(modes)


@functools.lru_cache(maxsize=1)
def _python_kernels(_count: int) -> list[str]:
    names = [*sys.modules["torch"].library._impls]
    return sorted(name for name in names if name[:5] == "aten/" and name[-5:] != "/Meta")


def raising_warnings() -> str:
    """The filters of warnings, if any of them turns a warning into an exception."""
    return str(warnings.filters) if any(one[0] == "error" for one in warnings.filters) else ""


def unusual_digits() -> str:
    """The limit on the digits of an integer as text, unless that is Python's own."""
    limit = getattr(sys, "get_int_max_str_digits", lambda: None)()
    return "" if limit == getattr(sys.int_info, "default_max_str_digits", None) else str(limit)


def unusual_encoding() -> str:
    """The encoding that `open` uses by default, unless that is UTF-8."""
    import _locale  # `locale` would import `re`

    name = "" if sys.flags.utf8_mode else _locale.nl_langinfo(_locale.CODESET)
    return "" if name == "UTF-8" else name


def error_handler(name: str) -> Any:
    """What `codecs.register_error` has filed under that name, unless it is Python's own."""
    with contextlib.suppress(LookupError, ValueError):
        handler = codecs.lookup_error(name)
        return None if type(handler) is types.BuiltinFunctionType else handler
    return None


def shown_setting(owner: object, name: str) -> str:
    return repr(setting(owner, name))


def setting(owner: object, name: str) -> Any:
    if type(owner) is types.ModuleType:  # its __getattr__ may import
        return vars(owner).get(name, MISSING)
    with contextlib.suppress(Exception), warnings.catch_warnings():  # the library's getter
        warnings.simplefilter("ignore")
        return getattr(owner, name)
    return MISSING


def answers(function: Any) -> str | None:
    """None if it needs other arguments than a kind of device, or answers with an object."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return answers_aloud(function)


def answers_aloud(function: Any) -> str | None:
    answers = []
    for arguments in ((), ("cuda",), ("cpu",)):
        try:
            answers.append(repr(function(*arguments)))
        except TypeError:
            continue
        except Exception as error:  # such as a rank before there is a process group
            answers.append(type(error).__name__)
        if _takes_no_device(function):
            return answers[0] if not arguments and " at 0x" not in answers[0] else None
    text = ", ".join(dict.fromkeys(answers)) if len(set(answers)) == 1 else ", ".join(answers)
    return text if text and " at 0x" not in text else None


@functools.lru_cache(maxsize=256)
def _takes_no_device(function: Any) -> bool:
    import inspect

    with contextlib.suppress(TypeError, ValueError):
        return not any("device" in name for name in inspect.signature(function).parameters)
    return False


# The questions whose answers a program sets while it runs.
SETTINGS = (
    modes,
    numpys_callbacks,
    torchs_cpu,
    torchs_thread,
    raising_warnings,
    shown_setting,
    answers,
)
