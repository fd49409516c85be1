"""Tells a memory hit whether the program has changed anything that the cached function depends on.

It checks those of a scan's reads that start in the project's own modules, the project's files, and
the settings, variables and answers that the call reads. Of installed packages it checks only the
names that the project's code uses, since a check of all that a GEMM reaches takes seven
milliseconds, and a hit has 0.3 µs.
"""

from __future__ import annotations

import abc
import builtins
import contextlib
import opcode
import os
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from kernelcache._host import debuggers, environment
from kernelcache._inputs.files import listed
from kernelcache._inputs.kinds import VARIABLE, Input, state_now
from kernelcache._inputs.manifest import Manifest
from kernelcache._inputs.process import has_usual_floats, unusual_floats
from kernelcache._inputs.python import bytecode, in_effect, in_libraries, internals
from kernelcache._inputs.python.bindings import ASKED, Check, asking, check_of, holds, never
from kernelcache._inputs.python.guards import (
    ATTRIBUTE,
    EQUAL,
    FIXED,
    GETTERS,
    ITEM,
    NAMES,
    ONCE,
    VIEWS,
    Guards,
    Read,
)
from kernelcache._inputs.python.own_changes import OwnChanges, can_follow
from kernelcache._inputs.python.scan import is_bookkeeping
from kernelcache._model import MISSING, pattern
from kernelcache._model.encoding import Encoder, encode, stated_key
from kernelcache._model.errors import Unencodable

_OF_ARRAYS = (internals.array_digest, internals.layout_of, internals.edits_of)
# Questions about one object, which count if the project holds that object.
_OF_CONTENT = (
    *(internals.value_of, internals.reduced, stated_key),
    *(internals.registered, internals.subclasses, internals.memo_items, internals.dtype_text),
    *_OF_ARRAYS,
)
_OF_LIBRARIES = (in_libraries.patches_in, in_libraries.state_at)
# These name things and say where they are. They are not rebound to change what code does.
_NAMES_OF_THINGS = {"__name__", "__file__", "__package__", "__getattr__"}
_OF_PYTHON = ("builtins", "io", "_io")
# A copy of an array is quicker to compare than its digest, but each check holds one.
_MAX_COPY = 65536
_IMPORT = opcode.opmap["IMPORT_NAME"]
_VARIABLE = pattern(r"[A-Z][A-Z\d_]\w*")
_ATOMS = {type(None), type(MISSING), bool, int, float, str, bytes}

# Gives the guards of a new scan, if the call has made objects or has found modules by name.
Again = Callable[[bool], Iterable[Guards]]


class Checks(NamedTuple):
    hold: Check
    # The environment's variables that the project's code may read.
    variables: frozenset[str] = frozenset()

    def with_inputs(self, were: Mapping[str, str], read: list[Input], *, did_run: bool) -> Checks:
        """`were` are all variables as the result found them. The call was seen to `read` more."""
        names = sorted(self.variables.union(one.subject for one in read if one.kind == VARIABLE))
        now, raw = environment.snapshot(), getattr(os.environ, "_data", {})
        if any(now.get(name) != were.get(name) for name in names):
            return NEVER
        keys = map(os.fsencode, names)
        reads: list[Read] = [(ITEM, raw, key, (raw.get(key, MISSING),)) for key in keys]
        reads += [(ITEM, vars(os), "environ", (os.environ,))] if names else ()
        others = [one for one in read if one.kind != VARIABLE]
        if others := [one for one in others if not did_run or state_now(one) == one.state]:
            reads.append(asking(Manifest.changes, Manifest(others), None))
        return self._with(reads) if reads else self

    def with_answer(self, question: Callable[[], object], answer: object) -> Checks:
        return self._with([asking(lambda _: question(), None, answer)])

    def _with(self, reads: list[Read]) -> Checks:
        return Checks(check_of([*reads, asking(self.hold, None, True)]))


NEVER = Checks(never)


def check_for(
    all_guards: Iterable[Guards], floats: str, *, again: Again | None, of_sources: bool
) -> Checks:
    """`again` is given if the guards are from before a call that ran.

    `floats` is what `unusual_floats` said for the result.
    """
    every, did_run = [read for guards in all_guards for read in guards.reads()], again is not None
    found = list(of_project(every))
    memos = {owner: values for how, owner, _, values in found if how == ONCE}
    if (reads := _of_memos(memos, did_run)) is None:
        return NEVER
    codes = [one for *_, held in found for one in held if type(one) is CodeType]
    codes = [each for code in codes for each in bytecode.nested(code)]
    words = {word for code in codes for word in code.co_names}
    known = set(map(_subject, found))
    if "__name__" not in words:
        found = [read for read in found if read[0] != ATTRIBUTE or read[2] != "__name__"]
    # The libraries' bindings are taken as they are now, which may be long after the scan.
    asked = (read for read in every if read[0] == EQUAL and read[2][0] in _OF_LIBRARIES)
    if found and not did_run and not all(map(holds, asked)):
        return NEVER
    named = {_subject(read): read for read in _of_libraries(every, words)}
    of_libraries = [read for key, read in named.items() if key not in known]
    # An import that has failed may succeed once the project has written that module.
    absent = [read for read in every if read[0] == EQUAL and read[2][0] is internals.exists]
    others = (read for read in every if _is_about_process(read, of_sources))
    for read in (*found, *others, *(absent if _has_imports(codes) else ())):
        if read[0] in ASKED and (quicker := _quicker(read)):
            reads.append(quicker)
        elif read[0] in ASKED and not did_run:
            return NEVER
    bindings = [*filter(can_follow, found), *of_libraries]
    reads += _after_call(bindings, known, again) if again else bindings
    reads += _of_registries(every, words) if found else ()
    reads += [asking(debuggers.attached, None, debuggers.attached())] if found else ()
    if floats and found:
        reads.append(asking(lambda _: unusual_floats(), None, floats))
    elif found:
        reads.append(asking(has_usual_floats, 1.0, True))
    return Checks(check_of(reads), _variables_in(found, codes))


def _subject(read: Read) -> tuple[object, ...]:
    """The same for the keys and the values of a mapping."""
    how, owner, name, _ = read
    return id(owner), name[0] if how in (*ASKED, ONCE) else name


def _of_libraries(every: list[Read], words: set[str]) -> Iterator[Read]:
    """The bindings of these names in the modules and classes that the call can reach."""
    for read in every:
        how, owner, name, _ = read
        if how == ITEM and name in words and name != "_" and owner is not sys.modules:
            yield read
        elif how == EQUAL and name[0] is in_libraries.patches_in:
            for _, _, held, items in in_libraries.members(owner.split()):
                names = words.intersection(word for word, _ in items)
                yield from ((ITEM, held, word, (held.get(word, MISSING),)) for word in names)


def _of_registries(every: list[Read], words: set[str]) -> Iterator[Read]:
    """Those of libraries to which the project may add its classes, as with `copyreg.pickle`."""
    has_dispatcher = any(how == NAMES and "_clear_cache" in owner for how, owner, *_ in every)
    if has_dispatcher or not words.isdisjoint(("isinstance", "issubclass")):
        yield asking(lambda _: abc.get_cache_token(), None, abc.get_cache_token())
    for how, places, name, _ in every:
        if how == EQUAL and name[0] is in_libraries.state_at and name[1]:
            held = (value for *_, [(_, value)] in in_libraries.members(places.split()))
            tables = [one for one in held if isinstance(one, dict | set | list)]
            yield from (asking(len, one, len(one)) for one in tables)


def _after_call(bindings: list[Read], known: set[tuple[object, ...]], again: Again) -> list[Read]:
    """The reads as the call has left them, and those of the objects that it has made."""
    changed = {_subject(read) for read in bindings if not holds(read)}
    own = OwnChanges([read for read in bindings if _subject(read) in changed])
    reads = [read for read in bindings if _subject(read) not in changed]
    owners = {owner for owner, _ in known} - {id(sys.modules)}
    has_made = any(
        owner in owners and type(value) not in _ATOMS and not _is_dsls(key)
        for owner, key, value in own.made
    )
    later = [read for guards in again(has_made) for read in guards.reads()]
    new = [read for read in of_project(later) if _subject(read) not in known]
    own.add([*filter(can_follow, new)])
    reads += filter(None, (_quicker(read) for read in new if read[0] in ASKED))
    return [*reads, *own.as_reads()]


def _is_dsls(key: object) -> bool:
    """A DSL's first trace of a function rewrites it."""
    return type(key) is str and (is_bookkeeping(key) or key.startswith("__"))


def _has_imports(codes: list[CodeType]) -> bool:
    return any(_IMPORT in code.co_code[::2] for code in codes)


def _of_memos(memos: Mapping[Any, Any], did_run: bool) -> list[Read] | None:
    """A memo must keep its items, and may gain those that cannot change.

    Each is given with its items at the scan. None if that scan does not tell enough.
    """
    tables, mutable = list(map(internals.memo_table, memos)), _mutable_values(memos)
    for memo, (earlier,) in () if did_run else memos.items():
        now = dict(internals.memo_items(memo))
        if mutable or any(now.get(key, MISSING) is not value for key, value in earlier):
            return None
    size = sum(map(len, tables))

    def has_same_values(_: object) -> bool:
        nonlocal size
        if (now := sum(map(len, tables))) != size or mutable:
            if _mutable_values(memos) != mutable:
                return False
            size = now
        return True

    reads: list[Read] = [(ITEM, one, k, (v,)) for one in tables for k, v in [*one.items()]]
    return [*reads, asking(has_same_values, None, True)] if memos else []


def _mutable_values(memos: Iterable[Any]) -> list[object]:
    found = []
    for _, value in (item for memo in memos for item in internals.memo_items(memo)):
        with contextlib.suppress(Unencodable):
            encoded = (encoder := Encoder()).encode(value)
            found += [] if encoder.fixed else [encoded]
    return found


def _is_about_process(read: Read, of_sources: bool) -> bool:
    how, owner, name, _ = read
    if how in ASKED and name[0] is listed.contents:
        return of_sources and "-packages/" not in owner
    return how in ASKED and name[0] in in_effect.SETTINGS


def _quicker(read: Read) -> Read | None:
    """What a memory hit asks in the place of this question. None if its answer has changed."""
    _, owner, (function, more), (answer,) = read
    if function in (internals.reduced, stated_key):  # they answer with new objects
        read = asking(lambda one: _are_alike(function(one), answer), owner, True)
    if not holds(read):
        return None
    if function is internals.registered:
        token = abc.get_cache_token()
        return asking(lambda _: abc.get_cache_token() == token or holds(read), None, True)
    if function is in_effect.raising_warnings:
        filters = [*warnings.filters]
        return asking(lambda _: warnings.filters == filters or holds(read), None, True)
    if function is internals.array_digest and owner.nbytes <= _MAX_COPY:
        return asking(_content, owner, _content(owner))
    # The scan's own questions silence warnings, which makes Python show earlier ones again.
    if function is in_effect.shown_setting:
        return asking(lambda one: repr(getattr(one, *more)), owner, answer)
    if function is in_effect.answers:
        return asking(in_effect.answers_aloud, owner, answer)
    return asking(lambda _: function(), None, answer) if owner is MISSING else read


def _content(array: Any) -> tuple[object, ...]:
    layout = array.shape, array.strides, array.flags.num
    return layout, array.dtype, array.dtype.names, array.tobytes()


def _are_alike(a: Any, b: Any) -> bool:
    kind = type(a)
    if a is b or kind is not type(b):
        return a is b
    if kind is dict:
        return _are_alike([*a.items()], [*b.items()])
    if issubclass(kind, (tuple, list)):
        return len(a) == len(b) and all(map(_are_alike, a, b))
    if kind in (float, complex):
        return bool(encode(a) == encode(b))
    return repr(a) == repr(b) if kind in (set, frozenset) else (a == b) is True


def _variables_in(reads: list[Read], codes: list[CodeType]) -> frozenset[str]:
    """The strings that could name one, in the functions that read variables and in their globals.

    A call's manifest has the variables whose names it computes.
    """
    values = [value for *_, held in reads for value in held]
    readers = [code for code in codes if not {"environ", "getenv"}.isdisjoint(code.co_names)]
    if not readers:
        return frozenset()
    own = {text for code in readers for text in code.co_consts if type(text) is str}
    texts = (*values, *(each for code in codes for each in code.co_consts))
    others = {text for text in texts if type(text) is str and _VARIABLE.fullmatch(text)}
    return frozenset(filter(str.isidentifier, own | others))


def of_project(reads: list[Read]) -> Iterator[Read]:
    """The reads from the project's modules, functions and classes, and from the data in them."""
    by_owner: dict[int, dict[tuple[str, Any], Read]] = defaultdict(dict)
    pending: list[Any] = []
    for read in reads:
        how, owner, name, values = read
        if owner is sys.modules and how == ITEM:  # a module that may be imported later
            yield from [read] if internals.may_be_projects(name) else ()
        elif owner is vars(builtins) and how == ITEM:
            if not _is_built_in(name, *values):  # the program has put it there
                pending += [one for one in values if internals.belongs_to_project(one) is not False]
                yield read
        elif how in (*ASKED, ONCE) and name[0] in _OF_CONTENT:
            by_owner[id(owner)][how, name[0]] = read
        elif how in ASKED and name[0] is in_effect.numpys_callbacks:
            pending += values
        elif how in GETTERS or how in VIEWS:
            pending += (
                [owner] if id(owner) not in by_owner and internals.belongs_to_project(owner) else ()
            )
            by_owner[id(owner)][how, name] = read
    seen = set()
    while pending:
        if id(thing := pending.pop()) in seen:
            continue
        seen.add(id(thing))
        found: list[Any] = list(thing) if type(thing) is tuple else []
        if type(thing) is FunctionType:
            found += [thing.__dict__, thing.__globals__, *(thing.__closure__ or ())]
        elif isinstance(thing, type):
            found.append(internals.class_dict(thing))
        elif isinstance(thing, ModuleType):
            found.append(vars(thing))
        for read in by_owner.get(id(thing), {}).values():
            how, _, name, values = read
            if how == ONCE:
                yield from [read] if name[0] is internals.memo_items else ()
                found += values
            elif how in ASKED:
                yield read
                found += () if name[0] in _OF_ARRAYS else values
            elif name not in _NAMES_OF_THINGS or how == ATTRIBUTE:
                found += () if how == FIXED and name == "__dict__" else values
                is_unset = name in ("__defaults__", "__kwdefaults__") and not any(values)
                yield from () if how == FIXED or is_unset or name == "__builtins__" else [read]
        pending += [each for each in found if internals.belongs_to_project(each) is not False]


def _is_built_in(name: str, value: Any) -> bool:
    is_native = type(value) is BuiltinFunctionType or isinstance(value, type)
    return value is MISSING or name[0] == "_" or (is_native and value.__module__ in _OF_PYTHON)
