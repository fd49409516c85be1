"""The Python code and values that one numba compile can reach, function by function.

numba freezes a function's globals when it compiles that function, which may be long before it
compiles a caller. So each function is scanned by itself, with numbers in place of its callees.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

from kernelcache._adapters.numba import extensions
from kernelcache.adapter import Inputs, PythonInputs, Uncacheable, digest, is_library

# By the names of their classes, since numba-cuda has copies of some.
_DISPATCHERS = ("CPUDispatcher", "UFuncDispatcher", "CUDADispatcher")
_OPTIONS = ("FastMathOptions", "ParallelOptions", "InlineOptions")
# numba copies smaller arrays into the code, and refers to larger ones by their address.
_MAX_ARRAY_BYTES = 10**6
_CODE = re.compile(r"'callee \d+'|[A-Za-z_]\w*(?:\.[\w<>]+)+")
_ADDRESS = r"0x[0-9a-f]{6}|#[0-9a-f]{6}"


def kind_of(value: Any) -> str:
    """The name of its class, if that is one of numba's."""
    kind = type(value)
    return kind.__name__ if str(kind.__module__).startswith("numba.") else ""


def is_dispatcher(value: Any) -> bool:
    return kind_of(value) in _DISPATCHERS


def definition_of(dispatcher: Any) -> tuple[Any, ...]:
    pipeline = getattr(getattr(dispatcher, "_compiler", None), "pipeline_class", None)
    options = {name: one for name, one in dispatcher.targetoptions.items() if name != "extensions"}
    return dispatcher.py_func, options, getattr(dispatcher, "locals", None), pipeline


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


class Source:
    """One function, with its globals and its closure. `node` may also be any other value."""

    def __init__(self, node: Any) -> None:
        self.node, self.refusal = node, ""
        self.function = node.py_func if is_dispatcher(node) else node
        if kind_of(node) == "_Intrinsic":
            self.function = node._defn
        self.callees: list[Any] = []
        # The classes and ufuncs that it names.
        self.objects: list[Any] = []
        # Outside code that numba runs while it compiles, and does not translate.
        self.runs: list[Any] = []
        roots = {"its definition": self._definition()}
        found = PythonInputs(roots, by_file=False, replace=self._replace)
        self.state = digest([found.digest, found.parts(of_host=False)])[:32]
        # Text may be a secret, and stands for a callee too.
        self.constants = {
            name: text
            for name, text in found.inputs.items()
            if name.startswith("constant ") and "'" not in text and '"' not in text
        }
        # The names of the program's own values that it reads, as opposed to functions and classes.
        self.values = [
            name
            for label, text in found.inputs.items()
            if (name := label.removeprefix("constant ")) != label
            and not (_CODE.fullmatch(text) or is_library(name))
        ]
        self.codes = {inner for one in found.scan.codes if self.runs for inner in _codes(one)}
        code = getattr(self.function, "__code__", None)
        if code is not None and any("objmode" in one.co_names for one in _codes(code)):
            self._refuse("it has a block in object mode")

    @property
    def name(self) -> str:
        function = self.function
        if not isinstance(function, FunctionType):
            function = next(extensions.outside_code(function), None)
        return function.__qualname__ if function else "the types"

    def is_like(self, earlier: Source) -> bool:
        ids = [list(map(id, one.callees)) for one in (self, earlier)]
        return self.state == earlier.state and ids[0] == ids[1]

    def _definition(self) -> Any:
        node = self.node
        if is_dispatcher(node):
            definition = definition_of(node)
            self.runs += extensions.outside_code(definition[3])
            return definition
        if kind_of(node) == "_Intrinsic":
            self.runs += extensions.outside_code(node._defn)
            return node._defn, node._prefer_literal, node._ctor_kwargs
        entries = extensions.for_function.get(id(node), [])
        is_extension = any(node is one for one in extensions.for_all)
        self.runs += extensions.outside_code((*entries, node if is_extension else None))
        return node, entries

    def _refuse(self, why: str) -> str:
        self.refusal = self.refusal or why
        return why

    def _replace(self, value: Any) -> Any:
        """What the scan is to describe in place of `value`."""
        if value is self.function and not isinstance(value, type):
            return value
        is_helper = id(value) in extensions.for_function or kind_of(value) == "_Intrinsic"
        if is_helper or is_dispatcher(value):
            self.callees.append(value)
            return f"callee {len(self.callees)}"
        if isinstance(value, type):
            if kind_of(value) == "JitClassType":
                return self._refuse("it uses a jitclass")
            self.objects.append(value)
            fields = extensions.fields_of_template(value)
            return value if fields is None else (value.__bases__, fields)
        if type(value).__name__ == "ndarray" and value.nbytes > _MAX_ARRAY_BYTES:
            return self._refuse("it reads a global array of more than 1 MB")
        bases = [one.__name__ for one in type(value).__mro__ if one.__module__.startswith("numba.")]
        if "Type" in bases:
            return type(value), self._identity_of_type(value, bases)
        if "Signature" in bases:
            return value.return_type, value.args, value.recvr
        return self._numbas_object(value, bases[0]) if bases else value

    def _identity_of_type(self, value: Any, bases: Sequence[str]) -> Any:
        if "Omitted" in bases:
            return value.value
        if "Dispatcher" in bases:
            return value.dispatcher
        if isinstance(value.key, str) and re.search(_ADDRESS, value.key):
            return self._refuse(f"it uses a {bases[0]}, whose name holds an address")
        return value.key

    def _numbas_object(self, value: Any, kind: str) -> Any:
        if kind == "DUFunc" or (kind == "GUFunc" and value._frozen):
            self.callees.append(value._dispatcher)
            self.objects.append(value)
            return kind, len(self.callees), value._frozen, value.identity, value.signature
        if kind in _OPTIONS or kind == "_PickleableWeakRef":
            return value
        return self._refuse(f"it uses numba's {kind}")


class Sources:
    """The sources of all that `roots` lead to, in an order that is the same in every process.

    `known` has sources by their nodes' ids, and gets the new ones.
    """

    def __init__(self, roots: Sequence[Any], known: dict[int, Source]) -> None:
        nodes = [*roots, *extensions.for_all]
        self._places = {id(node): place for place, node in enumerate(nodes)}
        self.sources: list[Source] = []
        for node in nodes:
            if id(node) not in known:
                known[id(node)] = Source(node)
            self.sources.append(source := known[id(node)])
            if source.refusal:
                raise Uncacheable(source.refusal, quiet=True)
            for callee in source.callees:
                if self._places.setdefault(id(callee), len(nodes)) == len(nodes):
                    nodes.append(callee)
        # The ids of those that the roots lead to, and not only an extension that is always there.
        self.named = set(map(id, roots))
        for node in (pending := [*roots]):  # grows on the way
            pending += [one for one in known[id(node)].callees if id(one) not in self.named]
            self.named.update(map(id, known[id(node)].callees))
        # What a pickle may refer to by its place.
        self.objects = [*nodes, *(one for source in self.sources for one in source.objects)]

    def __contains__(self, node: object) -> bool:
        return id(node) in self._places

    def called(self) -> list[Source]:
        """Those of the user's dispatchers that some function here calls."""
        places = {self._places[id(one)] for source in self.sources for one in source.callees}
        found = (self.sources[place] for place in sorted(places))
        return [
            one for one in found if is_dispatcher(one.node) and extensions.is_outside(one.function)
        ]

    def add_to(self, inputs: Inputs, *, with_lines: bool) -> None:
        parts: dict[str, list[Any]] = {}
        for source in self.sources:
            part = [source.state, [self._places[id(one)] for one in source.callees]]
            if with_lines and (code := getattr(source.function, "__code__", None)):
                part += [code.co_filename, [list(one.co_lines()) for one in _codes(code)]]
            parts.setdefault(f"code {source.name}", []).append(part)
        inputs.values({name: digest(part)[:32] for name, part in parts.items()})
