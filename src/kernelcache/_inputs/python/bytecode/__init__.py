"""What a code object names: globals, attribute chains, imports and strings."""

from __future__ import annotations
import __future__

import contextlib
import functools
import hashlib
import marshal
import re
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from kernelcache._inputs import files
from kernelcache._inputs.python.bytecode import opcodes
from kernelcache._inputs.python.bytecode.opcodes import (
    ATTRIBUTE,
    CONSTANT,
    EXTENDED,
    FILLER,
    FREE,
    GLOBAL,
    IMPORT,
    OP,
)
from kernelcache._model import pattern

Chain = tuple[str, ...]
# Ends a chain that is only ever added to, as in `count += 1`.
INCREMENT = "+="


def _any(ops: bytes) -> bytes:
    return b"[" + re.escape(ops) + b"]"


_FILLER = _any(FILLER) + b"*"
# `dis` takes 5 µs for an instruction, and a GEMM reaches 100,000. So we match on opcodes.
_USE = pattern(
    _any(GLOBAL + FREE)
    + b"(?:((?:%b%b)+)|%b%b%b%b(%b))?"
    % (
        *(_FILLER, _any(ATTRIBUTE)),
        _FILLER + _any(CONSTANT),
        _FILLER,
        _any(opcodes.numbers("INPLACE_ADD", "BINARY_OP")),
        _FILLER,
        _any(opcodes.numbers("STORE_GLOBAL", "STORE_DEREF")),
    )
)
_IMPORT = pattern(b"(%b)%b(%b)%b%b" % (*(_any(CONSTANT), _FILLER) * 2, _any(IMPORT)))
_DOTTED = pattern(r"[A-Za-z_]\w*(?:\.\w+)*")
_ANNOTATION = pattern(r"[\w.]+(?:[\[\],|'\"]+ ?[\w.]*| \| [\w.]+)*")


class Import(NamedTuple):
    module: str
    level: int
    names: tuple[str, ...]


class Parsed:
    """Of one code object and those nested in it. `digest` leaves out files and lines."""

    __slots__ = (
        "code",
        "digest",
        "free",
        "globals",
        "imports",
        "names",
        "stored",
        "strings",
        "unreadable",
        "vouched",
    )

    def __init__(self, code: CodeType) -> None:
        self.code = code
        # Dicts, for a set's order would differ between processes.
        self.globals: dict[Chain, None] = {}
        self.free: dict[Chain, None] = {}
        self.stored: dict[Chain, None] = {}
        self.imports: dict[Import, None] = {}
        self.names: set[str] = set()
        self.strings: set[str] = set()
        # The name of an opcode that we cannot read. The rest is then incomplete.
        self.unreadable: str | None = None
        # The state of its file when we last knew that the two agreed.
        self.vouched: object = None
        self.digest = self._read(code).hex()

    def _read(self, code: CodeType) -> bytes:
        raw, names = code.co_code, code.co_names
        ops, argument = raw[::2], functools.partial(opcodes.argument, raw)
        self.unreadable = self.unreadable or opcodes.unknown(ops)
        seen = set()
        for use in _USE.finditer(ops):
            start, end = use.span()
            if ops[start - 1] != EXTENDED:
                text = raw[2 * start : 2 * end]
                if text in seen:
                    continue
                seen.add(text)
            is_free = ops[start] in FREE
            chain = [opcodes.variable(code, argument(start)) if is_free else names[argument(start)]]
            if use[1]:
                chain += [names[argument(at)] for at in range(start, end) if ops[at] in ATTRIBUTE]
            elif use[2]:
                stored = (ops[end - 1] == OP["STORE_DEREF"], argument(end - 1))
                chain += [INCREMENT] if stored == (is_free, argument(start)) else []
            (self.free if is_free else self.globals)[tuple(chain)] = None
        if count := ops.count(IMPORT):
            statements = list(_IMPORT.finditer(ops))
            if len(statements) != count:
                self.unreadable = self.unreadable or "IMPORT_NAME"
            for found in statements:
                pair = found.start(1), found.start(2)
                level, wanted = (opcodes.constant(code, ops[at], argument(at)) for at in pair)
                self.imports[Import(names[argument(found.end() - 1)], level, wanted or ())] = None
        if OP["STORE_GLOBAL"] in ops:
            places = (at for at, op in enumerate(ops) if op == OP["STORE_GLOBAL"])
            self.stored.update(dict.fromkeys((names[argument(at)],) for at in places))
        self.names.update(names)
        constants = [self._constant(value) for value in code.co_consts]
        if code.co_flags & __future__.annotations.compiler_flag:
            self._quoted_annotations(code)
        described = (
            *(raw, constants, names, code.co_varnames, code.co_freevars, code.co_cellvars),
            *(code.co_name, code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount),
            *(code.co_flags, getattr(code, "co_exceptiontable", b"")),
        )
        # Version 2 does not record which objects are shared or interned.
        return hashlib.sha256(marshal.dumps(described, 2)).digest()

    def _constant(self, value: Any) -> Any:
        kind = type(value)
        if kind is str:
            self.strings.add(value)
        elif kind is CodeType:
            return [self._read(value)]
        elif kind is tuple:
            return tuple(map(self._constant, value))
        elif kind is frozenset:
            return ["set", *sorted(marshal.dumps(self._constant(item), 2) for item in value)]
        elif kind is slice:
            return ["slice", value.start, value.stop, value.step]
        return value

    def _quoted_annotations(self, code: CodeType) -> None:
        """A DSL evaluates the annotations of a nested function, which are strings here."""
        if any(type(value) is CodeType for value in code.co_consts):
            for value in code.co_consts:
                for text in value if type(value) is tuple else (value,):
                    if type(text) is str and len(text) < 200 and _ANNOTATION.fullmatch(text):
                        self.globals.update(dict.fromkeys(chains_in(text)))


def absolute(statement: Import, package: object) -> str | None:
    """The name of the module that is imported, from code in `package`."""
    if not statement.level:
        return statement.module
    parts = package.split(".") if package and isinstance(package, str) else []
    if statement.level > len(parts):
        return None
    return ".".join(filter(None, [*parts[: len(parts) - statement.level + 1], statement.module]))


def chains_in(annotation: str) -> list[Chain]:
    return [tuple(name.split(".")) for name in _DOTTED.findall(annotation)]


# Far more than a program has, unless it makes code in a loop.
_MAX_PARSED = 50_000
_parsed: dict[int, Parsed] = {}


def parse(code: CodeType) -> Parsed:
    found = _parsed.get(id(code))
    if found is None:
        if len(_parsed) > _MAX_PARSED:
            _parsed.clear()
        found = _parsed[id(code)] = Parsed(code)
    return found


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for value in code.co_consts:
        if type(value) is CodeType:
            yield from nested(value)


def still_matches(parsed: Parsed, now: files.Signature, was_read: bool) -> bool:
    """Whether loaded code is what its file says now.

    A DSL reads the file again when it first traces a function, so the two must agree.
    `was_read` says that it has done so already, at a time that we do not know.
    """
    if parsed.vouched != now:
        code = parsed.code
        is_untouched = parsed.vouched is None and now.ctime < files.STARTED
        if not is_untouched and (
            was_read or (parsed.digest, code.co_firstlineno) not in _compiled(code.co_filename, now)
        ):
            return False
        parsed.vouched = now
    return True


@functools.lru_cache(maxsize=64)
def _compiled(path: str, _state: files.Signature) -> set[tuple[str, int]]:
    with contextlib.suppress(OSError, SyntaxError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with open(path, "rb") as file:
            module = compile(file.read(), path, "exec", dont_inherit=True)
        return {(Parsed(code).digest, code.co_firstlineno) for code in nested(module)}
    return set()
