"""Looks inside objects and modules, where one attribute does not tell.

A scan asks these through its guards, and so does the check of a scan's memo, which needs no more
of the scan than this.
"""

from __future__ import annotations

import abc
import builtins
import contextlib
import contextvars
import copyreg
import gc
import sys
import types
import typing
import zlib
from collections.abc import Iterable
from typing import Any

from kernelcache._host import copies, imports, target
from kernelcache._inputs import files
from kernelcache._inputs.files import packages
from kernelcache._inputs.python.guards import in_order
from kernelcache._model import MISSING
from kernelcache._model.encoding import module_name
from kernelcache._model.key import digest

MAX_ARRAY_BYTES = 64 << 20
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
