"""What scanned code may call outside itself, as far as that can be told before it runs."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Collection, Iterator
from types import CodeType, ModuleType
from typing import Any

from kernelcache._inputs.files import packages
from kernelcache._inputs.python import bytecode, in_effect, internals, known
from kernelcache._inputs.python.bytecode import Chain, uses
from kernelcache._inputs.python.known import Sort, Verdict, names
from kernelcache._inputs.python.scan import Definition, Scan
from kernelcache._model import MISSING

# These take a module and the name of one attribute.
ASK_BY_NAME = ("getattr", "hasattr")
# With these, any string may name an attribute.
_READ_BY_STRING = ("vars", "__dict__", "attrgetter", "methodcaller", "getmembers", "getattr_static")
# Which names these modules have depends on the extensions that are loaded.
_REGISTRIES = ("torch.ops", "torch.classes")
_STREAMS = ("current_stream", "default_stream", "Stream")
# The default process group answers what these functions do.
_GROUPS = ("torch.distributed.group", "torch.distributed.GroupMember")
_OF_WORLD: dict[Chain, str] = {("rank",): "get_rank", ("size",): "get_world_size"}


def follow(value: Any, rest: Chain) -> tuple[Any, str, Chain]:
    """Goes through modules and torch's objects of settings, and imports nothing.

    Returns what it stops at, its dotted name if that is outside scanned code, and the rest.
    """
    path = ""
    while rest and (issubclass(type(value), ModuleType) or known.holds_settings(value)):
        is_module = issubclass(type(value), ModuleType)
        name = str(vars(value).get("__name__")) if is_module else path or type(value).__module__
        path = f"{name}.{rest[0]}" if packages.opaque(name) else ""
        # NumPy and torch import some submodules on first use.
        found = vars(value).get(rest[0], sys.modules.get(path, MISSING))
        if found is MISSING and known.holds_settings(value):
            found = in_effect.setting(value, rest[0])
        value, rest = found, rest[1:]
    if path in _GROUPS and rest[:1] == ("WORLD",) and rest[1:] in _OF_WORLD:
        return follow(sys.modules["torch.distributed"], (_OF_WORLD[rest[1:]],))
    return value, path.replace("posixpath.", "os.path."), rest


def is_dict_key(code: CodeType, chain: Chain) -> bool:
    """`hash` differs between processes, but in `__hash__` it only decides a place in a dict."""
    return chain == ("hash",) and code.co_name == "__hash__"


def is_open(module: object) -> bool:
    """Whether it is a module that is not scanned, and holds more than pure functions."""
    if not issubclass(type(module), ModuleType):
        return False
    name = str(vars(module).get("__name__"))
    return bool(packages.opaque(name)) and not known.is_all_pure(name)


def attributes_of(module: Any, words: set[str], depth: int = 3) -> Iterator[tuple[str, Verdict]]:
    """What these words can name in a module and in its submodules."""
    for word in sorted(words & vars(module).keys()):
        value, path, _ = follow(module, (word,))
        if is_open(value) and depth and not word.startswith("_"):
            yield from attributes_of(value, words, depth - 1)
        elif not word.startswith("__") and (verdict := known.of(value, path)):
            yield word, verdict


def _by_getattr(parsed: Any, module: Any, chain: Chain) -> Iterator[Verdict]:
    for use in (use for code in bytecode.nested(parsed.code) for use in uses.in_code(code)):
        given = use.arguments or ()
        if use.operand.chain == ("getattr",) and given[1:] and given[0].chain == chain:
            if given[1].scope == uses.CONSTANT:
                yield from dict(attributes_of(module, {str(given[1].value)})).values()
            else:
                yield Verdict(Sort.UNKNOWN, f"a computed attribute of {module.__name__}")


def static_attribute(value: Any, chain: Chain) -> Any:
    """Runs none of the user's code. A property comes back as it is."""
    for name in chain:
        value = inspect.getattr_static(value, name, MISSING)
    return value


class Reach:
    """Nothing here is pure. If all is empty, the call need not be watched."""

    def __init__(
        self,
        scan: Scan,
        tracers: Collection[str],
        definitions: list[Definition],
        *,
        only_imports: bool = False,
    ) -> None:
        self._scan, self._tracers = scan, tracers
        # What a line names outright.
        self.named: set[Verdict] = set()
        # What lies in a container, a default or a class, so that any line may call it.
        self.held: set[Verdict] = set()
        # What `getattr` may take from a module. It counts where lines are not watched.
        self.by_getattr: set[Verdict] = set()
        # What an attribute of this name may be: a method, or a function of a module in a variable.
        self.methods: dict[str, Verdict] = {}
        self.in_modules: dict[str, Verdict] = {}
        # The modules that are handed around as values, and the variables that imports assign.
        self.modules: dict[int, ModuleType] = {}
        self.variables: set[str] = set()
        # Whether code may run that can be judged only then.
        self.is_open = any(scan.unimported.values()) or not scan.names.isdisjoint(("eval", "exec"))
        self._done: set[tuple[int, Chain]] = set()
        for definition in definitions:
            self._add(definition, only_imports)
        classes = {id(type(thing)) for thing in scan.held.values()}
        for thing in () if only_imports else scan.held.values():
            self._add_held(thing, has_instance=id(thing) in classes)
        for word in scan.names:
            if (verdict := known.of_method_named(word)) and self.matters(verdict):
                self.methods[word] = verdict
        if scan.by_file and "torch" in scan.packages:
            self._add_devices(scan)
        if scan.has_arrays:
            self._add_arrays(scan)
        for word in scan.strings & names.RANDOM_METHODS:  # for `getattr` or `methodcaller`
            self.held.update(filter(None, [known.of_method_named(word)]))

    def _add_arrays(self, scan: Scan) -> None:
        """An array counts by its values and layout, and not by where it lies in memory."""
        members = vars(sys.modules["numpy"].ndarray)
        for word in (scan.names & members.keys()) - names.OF_AN_ARRAYS_VALUE:
            if not callable(members[word]):
                self.methods[word] = Verdict(Sort.UNKNOWN, f"an array's {word}")

    def _add_devices(self, scan: Scan) -> None:
        """A tensor or a stream that the call makes is on the current device."""
        if "torch" in scan.modes or not scan.names.isdisjoint(_STREAMS):
            question = "torch.cuda.current_device"
            for word in scan.names & names.OF_THE_DEVICE:
                self.methods[word] = Verdict(Sort.QUESTION, question, question)
        if "get_device_properties" in scan.names:
            for word in scan.names & names.OF_ONE_GPU:
                self.methods[word] = Verdict(Sort.UNKNOWN, f"a GPU's {word}")

    @functools.cached_property
    def attribute_names(self) -> set[str]:
        """The scan's names. Code that has `import sys` does not thereby read `os.sys`."""
        scan = self._scan
        only_modules = scan.names & sys.stdlib_module_names
        for parsed in (*(one.parsed for one in scan.definitions), *scan.unimported_code.values()):
            only_modules.difference_update(*(statement.names for statement in parsed.imports))
            for code in bytecode.nested(parsed.code):
                for use in () if only_modules.isdisjoint(code.co_names) else uses.in_code(code):
                    scope, chain, _ = use.operand
                    only_modules.difference_update(chain[scope != uses.COMPUTED :])
        return scan.names - only_modules

    def needs_watching(self) -> bool:
        return bool(self.named or self.methods or self.modules or self.is_open)

    def only_asks(self) -> bool:
        """Whether all that is not pure is a known question, which returns at once."""
        by_word = (*self.methods.values(), *self.in_modules.values())
        sorts = {one.sort for one in (*self.named, *self.held, *self.by_getattr, *by_word)}
        return not self.is_open and sorts <= {Sort.QUESTION, Sort.SETTING}

    def of_registry(self, value: Any, path: str = "") -> Verdict | None:
        """For a module such as `torch.ops.aten`, or a name that is absent from one."""
        is_module = issubclass(type(value), ModuleType)
        name = str(vars(value).get("__name__")) if is_module else path
        if self._scan.by_file and (is_module or value is MISSING) and name.startswith(_REGISTRIES):
            return Verdict(Sort.UNKNOWN, name)
        return None

    def matters(self, verdict: Verdict | None) -> bool:
        if verdict is None or verdict.sort is Sort.PURE:
            return False
        if verdict.sort is Sort.SETTING:
            return verdict.name not in self._scan.settings
        return not self._is_traced(verdict.name)

    def _is_traced(self, name: str) -> bool:
        return name.partition(".")[0] in self._tracers

    def _add(self, definition: Definition, only_imports: bool) -> None:
        parsed, namespace, cells = definition
        fallback = namespace.get("__builtins__", {})
        fallback = vars(fallback) if isinstance(fallback, ModuleType) else fallback
        for chain in () if only_imports else parsed.globals:
            if is_dict_key(parsed.code, chain):
                continue
            value = namespace.get(chain[0], fallback.get(chain[0]))
            if (id(value), chain) not in self._done and self._add_chain(parsed, value, chain):
                self._done.add((id(value), chain))
        for chain in parsed.free if cells else ():
            self._add_chain(parsed, cells.get(chain[0]), chain)
            value, path, _ = follow(cells.get(chain[0]), chain[1:])
            if value is MISSING or is_open(value) or self.matters(known.of(value, path)):
                self.variables.add(chain[0])
        for statement, chains in uses.of_imports(parsed.code).items() if parsed.imports else ():
            name = bytecode.absolute(statement, namespace.get("__package__")) or ""
            start = name if statement.names else name.partition(".")[0]
            if name not in sys.modules and packages.opaque(name):
                self.is_open |= not (known.is_all_pure(name) or self._is_traced(name))
            for chain in chains if start in sys.modules else ():
                self._add_chain(None, sys.modules[start], ("", *chain))

    def _add_chain(self, parsed: bytecode.Parsed | None, start: object, chain: Chain) -> bool:
        """Returns whether the same chain would add nothing in other code."""
        value, path, _ = follow(start, chain[1:])
        if (verdict := self.of_registry(value, path)) is not None:
            self.named.add(verdict)
            return True
        if value is MISSING:  # its module may make it on first use
            is_free = known.is_all_pure(path.rpartition(".")[0]) or self._is_traced(path)
            self.is_open |= bool(path) and not is_free
            return True
        is_module = is_open(value)
        verdict = None if is_module else known.of(value, path)
        if is_module or (verdict and verdict.sort is Sort.TYPE):
            codes = bytecode.nested(parsed.code) if parsed else ()
            found = [u for code in codes for u in uses.in_code(code) if u.operand.chain == chain]
            if (
                self.matters(verdict)
                and verdict
                and any(use.arguments is not None for use in found)
            ):
                self.named.add(verdict)
            elif is_module and found and all(use.given_to in ASK_BY_NAME for use in found):
                self.is_open = True
                self.by_getattr.update(filter(self.matters, _by_getattr(parsed, value, chain)))
            elif is_module:
                self._add_module(value)
            return False
        if verdict and self.matters(verdict):
            self.named.add(verdict)
            self.add_methods(value, verdict)
        return True

    def _add_held(self, thing: object, *, has_instance: bool) -> None:
        if (verdict := self.of_registry(thing)) is not None:
            self.held.add(verdict)
        elif is_open(thing):
            self._add_module(thing)
        elif (verdict := known.of(thing)) and self.matters(verdict):
            self.add_methods(thing, verdict)
            is_only_a_type = verdict.sort is Sort.TYPE or (
                verdict.sort is Sort.NATIVE and has_instance
            )
            if not is_only_a_type:
                self.held.add(verdict)

    def _add_module(self, module: Any) -> None:
        if id(module) in self.modules or self._is_traced(module.__name__):
            return
        scan, self.modules[id(module)] = self._scan, module
        for word, verdict in attributes_of(module, self.attribute_names):
            if self.matters(verdict):
                self.in_modules.setdefault(word, verdict)
        if not scan.names.isdisjoint(_READ_BY_STRING):
            found = (verdict for _, verdict in attributes_of(module, scan.strings))
            self.held.update(filter(self.matters, found))

    def add_methods(self, thing: Any, verdict: Verdict) -> None:
        """Native code may return an instance of any class in its module."""
        if verdict.sort is not Sort.NATIVE or packages.opaque(verdict.name):
            return
        is_class = isinstance(thing, type)
        module = sys.modules.get(internals.home_of(thing) if is_class else str(thing.__module__))
        for cls in (thing, *getattr(module, "__dict__", {}).values()):
            if isinstance(cls, type) and internals.is_native(cls, inherited=False):
                for word in self._scan.names & vars(cls).keys():
                    if callable(vars(cls)[word]) and not packages.opaque(internals.home_of(cls)):
                        name = f"{internals.home_of(cls)}.{cls.__name__}.{word}"
                        self.methods.setdefault(word, Verdict(Sort.NATIVE, name))
