"""What Dynamo read while it traced a model. vLLM drops Dynamo's guards, and checks none of this.

A place is an expression of Dynamo's, such as `L['self'].config.eps`. Guards miss the bodies of
methods and the lookups that failed, so each name in the traced code counts too, wherever it is.
"""

from __future__ import annotations

import builtins
import contextlib
import dataclasses
import enum
import functools
import importlib
import inspect
import os
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch._dynamo import guards

from kernelcache._adapters.inductor.beyond_key.owners import home, is_outside, op_name
from kernelcache.adapter import digest

_PLAIN = (
    *(type(None), bool, int, float, complex, type(...), range, slice, enum.Enum, torch.Size),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# Python calls these, so no code need name them.
_SPECIAL = r"forward|__(?!module|doc|dict|weakref|firstlineno|slotnames|annot|static_attr)\w+__"
_WRAPPERS = ("__func__", "fget", "func", "__wrapped__")
# Dynamo's names for the builtins.
_BUILTINS = r"G\['__builtins_dict_\w+'\]"


@dataclasses.dataclass
class Reads:
    """Plain data. `imports` are the modules behind the globals that Dynamo made up."""

    places: list[str] = dataclasses.field(default_factory=list)
    imports: dict[str, str] = dataclasses.field(default_factory=dict)
    modules: list[str] = dataclasses.field(default_factory=list)
    names: list[str] = dataclasses.field(default_factory=list)
    # Text in the code that may be the name of an environment variable.
    variables: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, trace: Any) -> Reads:
        """`trace` is Dynamo's GraphCaptureOutput."""
        sources = (guard.originating_source for guard in trace.output_graph.guards)
        places = {re.sub(_BUILTINS, "B", source.name) for source in sources}
        codes = [one for code in trace.traced_code for one in _nested(code)]
        texts = {one for code in codes for one in code.co_consts if type(one) is str}
        files = {code.co_filename for code in codes}
        # `vars` would run a lazy module.
        loaded = (one for one in list(sys.modules.values()) if isinstance(one, types.ModuleType))
        modules = [object.__getattribute__(one, "__dict__") for one in loaded]
        return cls(
            sorted(filter(None, places)),
            dict(trace.import_sources),
            sorted({own["__name__"] for own in modules if own.get("__file__") in files}),
            sorted({*filter(str.isidentifier, texts)}.union(*(code.co_names for code in codes))),
            sorted(text for text in texts if re.fullmatch("[A-Z][A-Z0-9_]+", text)),
        )


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for one in code.co_consts:
        if isinstance(one, types.CodeType):
            yield from _nested(one)


@functools.cache
def _of_code(code: types.CodeType) -> str:
    def constant(one: Any) -> str:
        if isinstance(one, types.CodeType):
            return _of_code(one)
        return repr(sorted(map(repr, one)) if isinstance(one, frozenset) else one)

    names = [code.co_names, code.co_varnames, code.co_freevars]
    return digest([code.co_code.hex(), names, list(map(constant, code.co_consts))])[:16]


def _label(place: str) -> str:
    """As the user would write it."""
    place = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", place)
    place = re.sub(r"\b[LGB]\['(?:__import_)?(\w+)'\]", r"\1", place).replace("_dot_", ".")
    return re.sub(r"^self\b", "model", place)


class States:
    """`found` has the state of each read on a live call, by a name that a reason can show."""

    def __init__(self, reads: Reads, model: Any, args: Any, kwargs: Any) -> None:
        self.found: dict[str, str] = {}
        # The places that do not exist here.
        self.absent: list[str] = []
        self._names, self._classes = frozenset(reads.names), set[type]()
        function = type(model).forward
        call = inspect.signature(function).bind(model, *args, **kwargs)
        call.apply_defaults()
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        scope = {
            "L": {name: cell.cell_contents for name, cell in cells} | call.arguments,
            "G": {n: one for n, one in function.__globals__.items() if not n.startswith("___")}
            | {alias: importlib.import_module(name) for alias, name in reads.imports.items()},
            "B": vars(builtins),
            **guards._get_closure_vars(),
        }
        for name, module in model.named_modules(prefix="model"):
            self._note(name, module)
        for place in reads.places:
            try:
                value = eval(place, scope)
            except Exception:  # such as a layer that the model no longer has
                self.absent.append(place)
            else:
                self._note(_label(place), value)
        for name in filter(is_outside, reads.modules):
            self._members(name, vars(importlib.import_module(name)), self._names)

    def _note(self, label: str, value: Any) -> None:
        if label in self.found:
            return
        self.found[label] = self._short(value)
        self._class(value if isinstance(value, type) else type(value))
        is_object = isinstance(value, torch.nn.Module) or is_outside(home(type(value)))
        if is_object and isinstance(fields := getattr(value, "__dict__", None), dict):
            self._members(label, fields, self._names | {"forward"})
            for name in filter(fields.get, _HOOKS):
                self.found[f"{label}.{name}"] = self._short(list(fields[name].values()))

    def _members(self, label: str, fields: Any, names: Iterable[str]) -> None:
        for name in sorted(fields.keys() & names):
            # Which submodules are imported varies, and each that was used is a place.
            if not isinstance(fields[name], types.ModuleType) and name not in _HOOKS:
                self.found.setdefault(f"{label}.{name}", self._short(fields[name]))

    def _class(self, kind: type) -> None:
        for base in kind.__mro__:
            if base not in self._classes and is_outside(home(base)):
                self._classes.add(base)
                special = {name for name in vars(base) if re.fullmatch(_SPECIAL, name)}
                label = f"{base.__module__}.{base.__qualname__}"
                self._members(label, vars(base), self._names | special)

    def _short(self, value: Any, depth: int = 2) -> str:
        if isinstance(value, _PLAIN):
            return repr(value)
        if isinstance(value, str | bytes):  # it may be a secret
            return digest(value)[:16]
        if isinstance(value, torch.Tensor):
            layout = value.layout == torch.strided and value.stride()
            return f"{type(value).__name__} {value.dtype} {[*value.shape]} {layout} {value.device}"
        if op_name(value) or isinstance(value, types.ModuleType):
            return str(value) if op_name(value) else f"module {value.__name__}"
        if isinstance(value, type):
            return f"class {value.__module__}.{value.__qualname__}"
        if isinstance(value, types.FunctionType):
            return self._function(value, depth)
        if isinstance(value, types.CodeType):
            return _of_code(value)
        if isinstance(value, types.BuiltinFunctionType):
            return f"{value.__module__}.{value.__qualname__}"
        parts = self._parts(value) if depth else []
        inner = [self._short(part, depth - 1) for part in parts]
        inner = sorted(inner) if isinstance(value, set | frozenset) else inner
        return type(value).__qualname__ + (f" #{digest(inner)[:16]}" if inner else "")

    def _parts(self, value: Any) -> list[Any]:
        if isinstance(value, dict):
            if "__name__" in value or value is sys.modules or value is vars(os.environ)["_data"]:
                return []  # anyone adds to these, and each entry that was read is a place
            return [*value, *value.values()]
        if isinstance(value, list | tuple | set | frozenset):
            return list(value)
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        is_wrapper = home(value) in ("builtins", "functools")
        return [getattr(value, name) for name in _WRAPPERS if is_wrapper and hasattr(value, name)]

    def _function(self, function: types.FunctionType, depth: int) -> str:
        held = [function.__defaults__, function.__kwdefaults__]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is still empty
                held.append(cell.cell_contents)
        inner = [self._short(one, depth - 1) for one in held] if depth else []
        return digest([function.__qualname__, _of_code(function.__code__), inner])[:16]
