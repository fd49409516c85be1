"""A fact is something that a trace relied on: a place, and one aspect of the object there.

A place is one of Dynamo's sources, such as `L['self'].config.eps`, or a module and a name in it.
A stored trace is used only if each of its facts has the same state on the live frame.
"""

from __future__ import annotations

import collections
import os
import re
import sys
import threading
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._dynamo import guards
from torch._guards import ChainedSource

from kernelcache._adapters.dynamo.describer import (
    CONTAINERS,
    OPERATORS,
    PLAIN,
    Describer,
    at_path,
    refused,
    short,
    shown,
)
from kernelcache._adapters.inductor.beyond_key.owners import home, is_custom, is_outside, op_name
from kernelcache.adapter import copies

# Dynamo puts this on a module's parameters and buffers, and CUDA graphs then do not copy them.
STATIC_MARK = "_dynamo_static_input_type"
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# What a trace can ask of a tensor with no guard. Each counts if the traced code names it.
_OF_TENSORS: dict[str, Callable[[Any], object]] = {
    "grad_fn": lambda tensor: type(tensor.grad_fn).__name__,
    "_version": lambda tensor: tensor.is_inference() or tensor._version,
    "_base": lambda tensor: tensor._base is not None and tensor._base.shape,
    "_is_view": lambda tensor: tensor._is_view(),
    "is_pinned": lambda tensor: tensor.is_pinned(),
    "is_shared": lambda tensor: tensor.is_shared(),
    "retains_grad": lambda tensor: tensor.retains_grad,
    "grad_dtype": lambda tensor: tensor.is_leaf and tensor.grad_dtype,
    "output_nr": lambda tensor: tensor.output_nr,
    "untyped_storage": lambda tensor: tensor.untyped_storage().nbytes(),
}
# These are described whole, and not by the fields that they have at the moment.
_NAMESPACES = (type, types.ModuleType, *OPERATORS)
_SUBMODULES = (types.ModuleType, torch._ops._OpNamespace)
# An ordered dict has an order of its own, which `move_to_end` changes.
_TABLES: tuple[Any, ...] = (collections.OrderedDict, dict)
# For each kind of step in a source, such as "{0}.weight", a function that takes it.
_steps: dict[str, Callable[[Any], Any]] = {}


class Fact(NamedTuple):
    """`aspect` names a method of `LiveFrame`, which gets the object and `detail`."""

    aspect: str
    place: Any
    detail: Any = None

    def label(self) -> str:
        """The place as the user wrote it."""
        if self.aspect in ("shadows", "globals", "virtual_bases"):  # their states name the parts
            return "variable" if "environ" in str(getattr(self.place, "name", "")) else ""
        name = ".".join(self.place) if type(self.place) is tuple else str(self.place.name)
        name = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", name)
        name = re.sub(r"G\['__builtins_dict_\w+'\]\['(\w+)'\]", r"\1", name)
        name = re.sub(r"\b[LG]\['(?:__import_)?(\w+)'\]", r"\1", name).replace("_dot_", ".")
        name = re.sub(r".*\benviron\._data\[b'(.*)'\]", r"variable \1", name)
        is_about_a_name = self.aspect in ("has", "has_field", "contains")
        prefix = {"keys": "the keys of ", "length": "the length of "}
        suffix = f" has {self.detail!r}" if is_about_a_name else "()" * (self.aspect == "answer")
        suffix += f".{self.detail}" * (self.aspect == "attribute")
        return prefix.get(self.aspect, "") + name + suffix


class LiveFrame:
    """Finds the states of facts, for one frame's variables."""

    def __init__(self, variables: Any, scope: Any, added: Any, words: frozenset[Any]) -> None:
        """`added` are the globals that the trace adds to `scope`."""
        self.describer, self._words = Describer(words, scope), words
        self._scope = scope
        self._roots = {"L": variables, "G": scope | added}
        self._helpers = dict(guards._get_closure_vars())
        self._found: dict[int, tuple[Any, Any]] = {}
        self._of_tensors = [ask for name, ask in _OF_TENSORS.items() if name in words]
        self._storages: dict[int, int] = {}

    def get(self, place: Any) -> Any:
        """Does what `Source.get_value` does, which compiles a string for every step."""
        if (known := self._found.get(id(place))) is not None:
            return known[1]
        if place is None or type(place) is tuple:
            return place and (at_path(*place) if place[1] else sys.modules[place[0]])
        is_step = type(place).get_value is ChainedSource.get_value
        if is_step and "G[" not in place._name_template and "L[" not in place._name_template:
            if (step := _steps.get(template := place._name_template)) is None:
                text = f"lambda base: {template.format('base')}"
                step = _steps[template] = eval(text, dict(self._helpers))
            value = step(self.get(place.base))
        else:
            value = place.get_value(self._roots, self._helpers, {})
        self._found[id(place)] = place, value
        return value

    def state(self, fact: Fact) -> Any:
        """A digest, or texts that a reason can show."""
        state = getattr(self, fact.aspect)(self.get(fact.place), fact.detail)
        return state if type(state) in (str, int, bool, dict) else short(state)

    def whole(self, thing: Any, _: None) -> Any:
        """All of it, and which other places hold the same object."""
        if type(thing) in PLAIN:
            return shown(thing)
        describer = self.describer
        text = describer.whole(thing)
        if type(thing) is torch._ops.OpOverloadPacket and is_custom(op_name(thing)):
            text += short(thing.overloads())
        if issubclass(type(thing), types.ModuleType) and type(thing) is not torch._ops._OpNamespace:
            # For its `__dict__`. Which submodules are imported varies, and a lookup is a fact.
            names = vars(thing)
            present = (name for name in self._words & names.keys() if name[:2] != "__")
            text += short(sorted(n for n in present if type(names[n]) not in _SUBMODULES))
            text += describer.type_of(thing) + describer.outline(names.get("__getattr__"))
        if type(thing) is types.MethodType:
            return text, describer.type_of(thing.__self__), describer.number(thing.__self__)
        return [text] if type(thing) is tuple else (text, describer.number(thing))

    def kind(self, thing: Any, _: None) -> Any:
        """Its class, and what it has and lacks. Dynamo guards each value that it takes from it."""
        kind, describer = type(thing), self.describer
        if kind in PLAIN:
            return kind.__name__
        if kind is tuple:
            return len(thing)
        found: list[Any] = [describer.type_of(thing), describer.number(thing)]
        if issubclass(kind, dict | types.MappingProxyType):
            found.append(None if _is_open(thing) else self.keys(thing, None))
        elif issubclass(kind, set | frozenset):
            keys = list(map(self._key, thing))  # only integers have one order in every process
            found.append(keys if all(type(one) is int for one in thing) else sorted(keys))
        elif issubclass(kind, list | tuple | collections.deque):
            found.append(len(thing))
        found += [name for name, slot in _slots(kind) if _is_set(slot, thing)]
        if issubclass(kind, threading.local):
            found.append(sorted(threading.local.__getattribute__(thing, "__dict__")))
        elif copies.has_dict(kind) and not issubclass(kind, (torch.Tensor, *_NAMESPACES)):
            fields = object.__getattribute__(thing, "__dict__")
            found.append(sorted(map(str, fields)))
            if issubclass(kind, torch.nn.Module):
                found += [len(fields.get(name, ())) for name in _HOOKS]
                found.append(describer.outline(fields.get("forward")))
            elif getattr(getattr(kind, "__dataclass_params__", None), "frozen", False):
                found.append(describer.outline(dict(fields)))
        return found

    def keys(self, table: Any, _: None) -> Any:
        base = next((one for one in _TABLES if isinstance(table, one)), type(table))
        keys = list(base.keys(table))
        if _is_pytree_table(table):  # torch adds its own classes as a compile imports them
            keys = [key for key in keys if is_outside(home(key))]
        if all(type(key) is str for key in keys):
            return keys
        return list(map(self._key, keys))

    def _key(self, key: Any) -> str:
        """Dynamo looks an object up by its identity, without a guard on each key."""
        text = self.describer.outline(key)
        return (
            f"{text} {self.describer.number(key)}" if id(key) in self.describer.outlined else text
        )

    def items(self, table: Any, _: None) -> Any:
        return self.keys(table, None), [self.describer.outline(one) for one in table.values()]

    def shadows(self, table: Any, harmless: frozenset[Any]) -> Any:
        """For the environment and other tables that anyone adds to: a failed lookup has no guard.

        Any word of the trace that the table lacked then may have been looked up in it.
        """
        return dict.fromkeys(map(os.fsdecode, (self._words & table.keys()) - harmless), "set")

    def globals(self, module: Any, names: frozenset[str]) -> Any:
        """Which of these names a module defines, and so takes from no builtin."""
        return dict.fromkeys(names & (vars(module) if module else self._scope).keys(), "defined")

    def length(self, sequence: Any, _: None) -> Any:
        return len(sequence)

    def is_none(self, thing: Any, _: None) -> Any:
        return thing is None

    def contains(self, table: Any, key: Any) -> Any:
        base = next((one for one in (dict, set, frozenset) if isinstance(table, one)), type(table))
        return base.__contains__(table, key)

    def has(self, thing: Any, name: str) -> Any:
        return hasattr(thing, name)

    def attribute(self, thing: Any, name: str) -> Any:
        """Outside code gives it. If Dynamo looked into the result, that has facts of its own."""
        try:
            found = getattr(thing, name)
        except AttributeError:
            return "absent"
        return shown(found) if type(found) in PLAIN else [self.describer.outline(found)]

    def has_field(self, thing: Any, name: str) -> Any:
        return name in thing.__dict__

    def dispatch_keys(self, keys: Any, _: None) -> Any:
        return keys.raw_repr()

    def answer(self, function: Any, arguments: tuple[Any, Any]) -> Any:
        """Dynamo has put this call's result into the trace, with no guard."""
        return self.whole(function(*arguments[0], **dict(arguments[1])), None)

    def virtual_bases(self, *_: None) -> Any:
        return dict.fromkeys(self.describer.virtual_bases(), "True")

    def tensor(self, tensor: Any, detail: tuple[tuple[int, ...], tuple[int, ...], bool]) -> Any:
        """Dynamo's shape guards check the sizes and strides that `detail` names as dynamic."""
        kind = type(tensor)
        if kind not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            raise refused(f"it takes a tensor of the class {kind.__qualname__}, {tensor.layout}")
        dynamic_sizes, dynamic_strides, is_marked_by_dynamo = detail
        sizes, strides = list(tensor.shape), list(tensor.stride())
        for values, dynamic in ((sizes, dynamic_sizes), (strides, dynamic_strides)):
            for axis in dynamic:
                values[axis] = "any"
        fields = dict(vars(tensor))
        is_marked_by_dynamo |= kind is torch.nn.Parameter
        if is_marked_by_dynamo and fields.get(STATIC_MARK) == "unguarded":
            del fields[STATIC_MARK]
        marks = {name: self._mark(value) for name, value in fields.items() if _is_mark(name)}
        keys = torch._C._dispatch_keys(tensor).raw_repr()
        storage = self._storages.setdefault(torch._C._storage_id(tensor), len(self._storages))
        return {
            "": str(sizes),
            "dtype": str(tensor.dtype),
            "device": str(tensor.device),
            "requires_grad": str(tensor.requires_grad),
            "strides and offset": f"{strides} + {tensor.storage_offset()}",
            "class": self.describer.type_of(tensor),
            "aliasing": short((self.describer.number(tensor), storage)),
            "marks": short((marks, sorted(self._words & fields.keys() - {STATIC_MARK}))),
            "state": short((keys, tensor.is_leaf, [ask(tensor) for ask in self._of_tensors])),
        }

    def _mark(self, value: Any) -> object:
        """`mark_dynamic` keeps its ranges as a set of dataclasses."""
        return sorted(map(repr, value)) if type(value) is set else self.describer.outline(value)


def _slots(kind: type) -> list[tuple[str, Any]]:
    members = (
        one for base in kind.__mro__ if "__slots__" in vars(base) for one in vars(base).items()
    )
    return [(name, one) for name, one in members if type(one) is types.MemberDescriptorType]


def _is_set(slot: Any, thing: Any) -> bool:
    try:
        slot.__get__(thing)
    except AttributeError:
        return False
    return True


def _is_compared_natively(kind: type) -> bool:
    """Dynamo then compares the live objects, as for two dates, and guards only their class."""
    bases = (base for base in kind.__mro__ if base not in _COMPARED_BY_PARTS)
    return any(type(vars(base).get("__eq__")) is types.WrapperDescriptorType for base in bases)


def _is_mark(name: str) -> bool:
    """torch reads private ones by itself, such as those of `mark_dynamic`, DDP and `nn.Buffer`."""
    return name.startswith("_") or "dynamo" in name


def _is_pytree_table(table: Any) -> bool:
    return table is torch.utils._pytree.SUPPORTED_NODES


def _is_open(table: Any) -> bool:
    is_scope = type(table) is dict and ("__builtins__" in table or "__build_class__" in table)
    return is_scope or table is sys.modules or table is vars(os.environ)["_data"]


def of_read(place: Any, thing: Any, words: frozenset[Any], *, is_constant: bool) -> list[Fact]:
    """For an object that Dynamo took from a place, whether or not it guards it."""
    kind = type(thing)
    if _is_open(thing):
        return [Fact("kind", place), Fact("shadows", place, frozenset(words & thing.keys()))]
    is_code = kind in _CODE or issubclass(kind, _NAMESPACES)
    is_whole = is_code or is_constant or (kind not in PLAIN and _is_compared_natively(kind))
    return [Fact("whole" if is_whole else "kind", place)]


_CODE = {
    *(types.FunctionType, types.MethodType, types.CodeType, types.BuiltinFunctionType, property),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType),
    *(types.MemberDescriptorType, types.ClassMethodDescriptorType, staticmethod, classmethod),
}
_COMPARED_BY_PARTS = {
    *CONTAINERS,
    object,
    slice,
    types.SimpleNamespace,
    types.CellType,
    torch.Stream,
}
_BY_IDENTITY = ("ID", "FUNCTION", "CLASS", "MODULE", "BUILTIN", "CLOSURE")
# What each type of guard asserts. With any other guard, the frame is traced in every process.
_ASPECTS = {
    **{f"{name}_MATCH": "whole" for name in (*_BY_IDENTITY, "CONSTANT", "EQUALS", "BOOL", "NONE")},
    **dict.fromkeys(("DICT_CONTAINS", "DICT_NOT_CONTAINS"), "contains"),
    **dict.fromkeys(("SET_CONTAINS", "SET_NOT_CONTAINS"), "contains"),
    **dict.fromkeys(("DICT_KEYS_MATCH", "MAPPING_KEYS_CHECK"), "keys"),
    **dict.fromkeys(("SEQUENCE_LENGTH", "EMPTY_NN_MODULE_HOOKS_DICT"), "length"),
    "TYPE_MATCH": "kind",
    "NOT_NONE_MATCH": "is_none",
    "HASATTR": "has",
    "NOT_PRESENT_IN_GENERIC_DICT": "has_field",
    "DICT_VERSION": "items",
    "DISPATCH_KEY_SET_MATCH": "dispatch_keys",
    "TENSOR_MATCH": "tensor",
}
# The key holds what these assert, or they hold their own conditions and are run before a hit.
_WITHOUT_FACTS = {
    *("SHAPE_ENV", "DUPLICATE_INPUT", "GRAD_MODE", "DETERMINISTIC_ALGORITHMS", "GLOBAL_STATE"),
    *(
        "FSDP_TRAINING_STATE",
        "FUNCTORCH_STACK_MATCH",
        "DUAL_LEVEL",
        "TORCH_FUNCTION_STATE",
        "DEFAULT_DEVICE",
    ),
    "AUTOGRAD_SAVED_TENSORS_HOOKS",
}


def of_guard(name: str, source: Any, options: dict[str, Any], sizes: Any) -> list[Fact]:
    """`sizes` has each tensor's sizes and strides by source, with None where they are dynamic."""
    if name in _WITHOUT_FACTS:
        return []
    if (aspect := _ASPECTS.get(name)) is None or (aspect == "tensor" and source not in sizes):
        raise refused(f"Dynamo's guard {name} on {Fact('', source).label()} cannot be checked")
    if aspect == "tensor":
        dynamic = [
            tuple(axis for axis, value in enumerate(sizes[source][part]) if value is None)
            for part in ("size", "stride")
        ]
        is_of_module = re.search(r"\._(parameters|buffers)\[[^]]*\]$", source.name) is not None
        return [Fact(aspect, source, (*dynamic, is_of_module))]
    if aspect == "has" and not options:  # in torch 2.11, the source names the attribute
        source = source.base if isinstance(source, torch._dynamo.source.NNModuleSource) else source
        return [Fact(aspect, source.base, source.member)]
    fact = Fact(aspect, source, options.get("key", options.get("attr")))
    return [Fact("kind", source), fact] if name == "SEQUENCE_LENGTH" else [fact]


def own_tensors(module: Any) -> list[Any]:
    fields = vars(module)
    found = (*fields.get("_parameters", {}).values(), *fields.get("_buffers", {}).values())
    return [tensor for tensor in found if tensor is not None]
