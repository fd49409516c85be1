"""Finds the monkeypatches that scanned code reaches only through a library's own code.

The standard library, torch, NumPy and JAX count by version. So their functions are followed here by
their names alone, to learn which modules and classes a call can use. Patches of those count.
"""

from __future__ import annotations

import ast
import builtins
import codecs
import contextlib
import encodings
import functools
import gc
import opcode
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from kernelcache._inputs.files import packages
from kernelcache._inputs.python import (
    bytecode,
    frameworks,
    in_effect,
    in_libraries,
    internals,
    known,
)
from kernelcache._inputs.python.scan import Scan, library_state

# These only write, and programs often patch them to change where or whether they do.
_ONLY_WRITE = ("logging", "warnings", "traceback", "kernelcache", "pytest", "_pytest")
# What torch's and JAX's pure functions are made of. Following the rest would add 80 ms to a first
# hit, so `frameworks` searches it.
_ARITHMETIC = re.compile(
    r"torch(\.(_tensor|_tensor_str|functional|nn\.functional|_jit_internal|utils\._pytree))?"
    r"|torch\.(serialization|nn\.modules\.module|utils\.cpp_extension)"
    r"|jax\._src\.(numpy|lax|nn|scipy|ops|dtypes|random|tree|tree_util)(\..*)?"
)
_ASSIGNMENT = re.compile(r" *(?::[^=\n]+)?= *(.*)")
_NEXT_DEFINITION = re.compile(r"\n(def|class) ")
_BY_TORCH = "def _patched_getfile"  # importing torch puts it into `inspect`
# The modules of torch, NumPy, JAX and Jinja that cached functions have imported.
_late: set[str] = set()
_IMPORT = opcode.opmap["IMPORT_NAME"]
_BUILTINS = vars(builtins).keys() - {"print"}


def add(scan: Scan) -> None:
    used = _Used(scan.names)
    for parsed, namespace, cells in scan.definitions:
        used.read(parsed.names, namespace)
        used.imported(parsed)
        used.pending += cells.values()
        for module in (one for one in cells.values() if isinstance(one, ModuleType)):
            used.read(parsed.names, vars(module), (id(module),))
    for parsed in scan.unimported_code.values():
        used.imported(parsed)
    for thing in scan.held.values():
        used.pending += [thing, type(thing)]
        if isinstance(thing, ModuleType):
            used.read(scan.names, vars(thing))
    if "torch" in scan.modes:  # a tensor's methods are called by their names alone
        used.pending.append(sys.modules["torch"].Tensor)
    used.follow()
    if "jax" in scan.packages:  # its native code asks a copy of this table, and names none
        used.names.setdefault("jax._src.tree_util", set()).add("_registry")
    early = used.places()
    used.follow_late()
    library_state.add(scan, used.places(), early)
    used.follow_changing()
    places = used.places()
    patches, others = scan.guards.ask(in_libraries.patches_in, " ".join(sorted(places)))
    for name, patch in patches:
        scan.bind(name.replace(":", "."), patch, "code")
    for owner, name, value in (text.split(" ", 2) for text in filter(_is_patch, others)):
        scan.note(f"constant {owner.replace(':', '.')}.{name}", value)
    _add_registered(scan)


def note_imported(modules: Iterable[str]) -> None:
    """After a call, with the modules that it has imported."""
    new = {name for name in modules if name.partition(".")[0] in packages.BY_VERSION}
    _late.update(new)
    if any(map(_is_entered, new)):
        library_state.note_all([*filter(_is_entered, [*sys.modules])])


def _add_registered(scan: Scan) -> None:
    """What a library keeps for the whole process, where it differs from the default."""
    if encoding := scan.guards.ask(in_effect.unusual_encoding):
        scan.note("mode locale.getencoding", encoding)
    if limit := scan.guards.ask(in_effect.unusual_digits):
        scan.note("mode sys.get_int_max_str_digits", limit)
    for name in sorted(filter(in_effect.error_handler, scan.strings)):
        scan.bind(f"error handler {name}", scan.guards.ask(in_effect.error_handler, name), "code")
    kernels, modes = (
        scan.guards.ask(in_effect.added_to_torch) if "torch" in scan.modes else ((), ())
    )
    for operator, path in kernels:
        if "-packages/" not in path or "/torch/" in path or not scan.file(path, None):
            scan.give_up(f"the program has overridden torch's operator {operator}")
    if modes:
        scan.bind("torch's modes", modes, "code")
    for parts in _unnamed_parts(scan):
        for name, code in scan.guards.ask(frameworks.outside_code, parts):
            scan.bind(name.replace(":", "."), code, "code")


def _unnamed_parts(scan: Scan) -> Iterator[str]:
    """The packages that arithmetic may reach through native code."""
    if "jax" in scan.modes:  # it compiles each operation
        yield "jax._src"
    if "torch" in scan.modes and "backward" in scan.names:
        yield "torch.autograd"
    has_meta = "meta" in scan.strings or "mode torch's default device" in scan.inputs
    if "torch" in scan.modes and (has_meta or "FakeTensorMode" in scan.names):
        yield "torch._decomp torch._meta_registrations torch._prims torch._refs torch._subclasses"


def registered_codec(words: Collection[str]) -> str | None:
    """After a call: a codec that it may have used, which `codecs.register` has added."""
    spelled = {word.lower().replace("-", "_") for word in words if len(word) < 40}
    # Python's own search notes the names that it has been asked for in vain.
    for name in [name for name, own in [*vars(encodings)["_cache"].items()] if own is None]:
        with contextlib.suppress(LookupError):
            home = str(getattr(codecs.lookup(name).encode, "__module__", "__main__"))
            if name.replace("-", "_") in spelled or internals.may_be_projects(home):
                return f"it may use the codec {name}, whose code cannot be followed"
    return None


@functools.cache
def _is_patch(text: str) -> bool:
    """Whether the module's source rules out this value. An unpatched library adds no input."""
    owner, name, value = text.split(" ", 2)
    module, _, cls = owner.partition(":")
    source = in_libraries.source_of(sys.modules.get(module))
    if cls:
        start = source.find(f"\nclass {cls}(") + 1 or source.find(f"\nclass {cls}:") + 1
        end = _NEXT_DEFINITION.search(source, start)
        source = source[start : end.start() if end else None] if start else ""
    if value.startswith("def "):
        is_its_own = f"{name} =" in source or f"as {name}" in source or "<" in value
        is_defined = bool(source) if cls else f"def {name}(" in source
        return is_defined and not (is_its_own or value == _BY_TORCH)
    assigned = list(_assigned(source, name))
    try:
        return bool(assigned) and value not in [repr(ast.literal_eval(one)) for one in assigned]
    except (ValueError, SyntaxError, TypeError):  # the library computes it
        return False


def _assigned(source: str, name: str) -> Iterator[str]:
    """The rest of each line that starts by assigning that name."""
    at = -1
    while (at := source.find(name, at + 1)) >= 0:
        if not source[source.rfind("\n", 0, at) + 1 : at].strip():
            found = _ASSIGNMENT.match(source, at + len(name))
            yield from [found[1]] if found else ()


def _is_followed(module: object) -> bool:
    package = packages.opaque(str(module))
    is_by_version = package == packages.STANDARD or package in packages.BY_VERSION
    return is_by_version and not str(module).startswith(_ONLY_WRITE)


def _is_entered(module: str) -> bool:
    is_framework = module.partition(".")[0] in ("torch", "jax")
    return bool(_ARITHMETIC.fullmatch(module)) if is_framework else _is_followed(module)


def _has_tables(module: str) -> bool:
    """Such a standard module is imported early, or its tables would count only once it is."""
    is_standard = packages.opaque(module) == packages.STANDARD
    return is_standard and known.is_listed(module) and not library_state.is_no_input(f"{module}.")


class _Used:
    def __init__(self, words: Iterable[str]) -> None:
        self.pending: list[Any] = []
        # The classes and the packages that may be used, and the names in each module.
        self.whole: set[str] = set()
        self.names: dict[str, set[str]] = {}
        self._words = set(words)
        self._seen: dict[int, object] = {}
        # The methods whose names no code has used so far.
        self._methods: list[tuple[str, Any]] = []
        # The reads of modules that a warm process has not imported. None once they are done.
        self._put_off: list[tuple[set[str], ModuleType, Collection[int]]] | None = []
        # Likewise the reads of names that are no inputs. What they lead to differs as a job runs.
        self._changing: list[tuple[Any, ...]] | None = []

    def places(self) -> list[str]:
        return [*self.whole, *(f"{m}={','.join(sorted(words))}" for m, words in self.names.items())]

    def _read_module(self, words: set[str], module: ModuleType, above: Collection[int]) -> None:
        if self._put_off is not None and vars(module).get("__name__") in _late:
            self._put_off.append((words, module, above))
        else:
            self.read(words, vars(module), above)

    def follow_late(self) -> None:
        put_off, self._put_off = self._put_off, None
        for read in put_off or ():
            self._read_module(*read)
        self.follow()

    def follow_changing(self) -> None:
        changing, self._changing = self._changing, None
        for read in changing or ():
            self.read(*read)
        self.follow()

    def read(
        self,
        words: set[str],
        namespace: dict[str, Any],
        above: Collection[int] = (),
        only: str = "",
    ) -> None:
        """Code with these words may read them in this namespace, and in the modules there."""
        home = str(namespace.get("__name__"))
        is_followed = _is_followed(home)
        if above and not is_followed and packages.opaque(home):
            return
        for word in [only] if only else words & namespace.keys():
            value = namespace[word]
            if type(value).__name__ == "lazy_import" and packages.opaque(home) == packages.STANDARD:
                # Or what it leads to would count only once a miss has run that import.
                self.whole.add(f"+{home}={word}")
                with contextlib.suppress(ImportError, KeyError):
                    value = getattr(sys.modules[home], word)
            if is_followed:
                self.names.setdefault(home, set()).add(word)
            if (
                is_followed
                and self._changing is not None
                and library_state.is_no_input(f"{home}.{word}")
            ):
                self._changing.append((words, namespace, above, word))
            elif not issubclass(type(value), ModuleType):
                self.pending.append(value)
            elif id(value) not in above and len(above) < 3:
                if vars(value).get("__name__") == f"{home}.{word}":  # NumPy imports some late
                    self._read_module(words, value, (*above, id(value)))
                else:
                    self.read(words, vars(value), (*above, id(value)))

    def imported(self, parsed: bytecode.Parsed, *, only_tables: bool = False) -> None:
        for statement in parsed.imports:
            if only_tables and not _has_tables(statement.module):
                continue
            if not statement.level and _is_followed(statement.module):
                if _has_tables(statement.module):
                    self.whole.add(f"+{statement.module}")
                    with contextlib.suppress(ImportError):
                        __import__(statement.module)
                if isinstance(module := sys.modules.get(statement.module), ModuleType):
                    self._read_module(parsed.names, module, ())
                else:
                    self.whole.add(f"{statement.module}.*")

    def follow(self) -> None:
        while self.pending:
            while self.pending:
                if id(thing := self.pending.pop()) not in self._seen:
                    self._seen[id(thing)] = thing
                    self._enter(thing)
            self.pending += [method for word, method in self._methods if word in self._words]
            self._methods = [each for each in self._methods if each[0] not in self._words]

    def _enter(self, thing: Any) -> None:
        kind = type(thing)
        if issubclass(kind, type):
            self.pending += thing.__mro__[1:]
            if _is_followed(thing.__module__) and not internals.is_native(thing, inherited=False):
                self._add_class(thing)
        elif (inner := in_libraries.function_in(thing)) is not thing:
            self.pending += [inner, type(getattr(thing, "__self__", None))]
        elif kind is FunctionType:
            self.pending.append(vars(thing).get("__wrapped__"))
            if _is_entered(str(thing.__globals__.get("__name__"))):
                self.pending += gc.get_referents(*(thing.__closure__ or ()))
                words = {word for code in bytecode.nested(thing.__code__) for word in code.co_names}
                self._words |= words
                self.read(words, thing.__globals__)
                self.read(words & _BUILTINS, vars(builtins))
                if _IMPORT in thing.__code__.co_code[::2]:
                    self.imported(bytecode.parse(thing.__code__), only_tables=True)
        elif kind.__name__ == "PjitFunction":
            self.pending.append(thing.__wrapped__)
        elif _is_followed(kind.__module__):
            self.pending.append(kind)

    def _add_class(self, cls: type) -> None:
        self.whole.add(f"{cls.__module__}:{cls.__qualname__}")
        for word, member in vars(cls).items():
            if word.startswith("__"):  # Python calls these
                self.pending.append(member)
            else:
                self._methods.append((word, member))
