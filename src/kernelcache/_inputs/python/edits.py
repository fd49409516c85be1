"""Tells a memory hit whether the program has changed anything that the cached function depends on.

It checks those of a scan's reads that start in the project's own modules, the project's files, and
the settings, variables and answers that the call reads. Installed packages are left out, since a
check of all that a GEMM reaches takes seven milliseconds, and a hit has 0.3 µs.
"""

from __future__ import annotations

import abc
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from kernelcache._host import environment
from kernelcache._inputs.files import listed
from kernelcache._inputs.kinds import VARIABLE, Input, state_now
from kernelcache._inputs.manifest import Manifest
from kernelcache._inputs.python import bytecode, internals
from kernelcache._inputs.python.bindings import ASKED, Check, asking, check_of, holds, never
from kernelcache._inputs.python.guards import ATTRIBUTE, FIXED, GETTERS, ITEM, VIEWS, Guards, Read
from kernelcache._model import MISSING, code_watch, pattern
from kernelcache._model.encoding import encode, stated_key

# Questions about one object, which count if the project holds that object.
_OF_CONTENT = (
    *(internals.value_of, internals.array_digest, internals.reduced, stated_key),
    *(internals.registered, internals.subclasses),
)
# These name things and say where they are. They are not rebound to change what code does.
_NAMES_OF_THINGS = {"__name__", "__file__", "__package__", "__getattr__"}
# A copy of an array is quicker to compare than its digest, but each check holds one.
_MAX_COPY = 65536
_VARIABLE = pattern(r"[A-Z][A-Z\d_]\w*")


class Checks(NamedTuple):
    whole: Check
    without_code: Check
    # The environment's variables that the project's code may read.
    variables: frozenset[str] = frozenset()

    def with_inputs(self, were: Mapping[str, str], read: list[Input], *, did_run: bool) -> Checks:
        """`were` are all variables as the result found them. The call was seen to `read` more."""
        names = sorted(self.variables.union(one.subject for one in read if one.kind == VARIABLE))
        now, raw = environment.snapshot(), getattr(os.environ, "_data", {})
        if any(now.get(name) != were.get(name) for name in names):
            return Checks(never, never)
        keys = map(os.fsencode, names)
        reads: list[Read] = [(ITEM, raw, key, (raw.get(key, MISSING),)) for key in keys]
        others = [one for one in read if one.kind != VARIABLE]
        if others := [one for one in others if not did_run or state_now(one) == one.state]:
            reads.append(asking(Manifest.changes, Manifest(others), None))
        return self._with(reads) if reads else self

    def with_answer(self, question: Callable[[], object], answer: object) -> Checks:
        return self._with([asking(lambda _: question(), None, answer)])

    def _with(self, reads: list[Read]) -> Checks:
        whole, without_code = (check_of([*reads, asking(one, None, True)]) for one in self[:2])
        return Checks(whole, without_code)

    def for_fast_path(self) -> Check:
        return self.without_code if code_watch.is_on else self.whole


def check_for(all_guards: Iterable[Guards], *, did_run: bool, of_sources: bool) -> Checks:
    """With `did_run`, it leaves out what the call itself has changed, such as a table of timings.

    Otherwise two calls could go on making each other's results stale.
    """
    reads = []
    every = [read for guards in all_guards for read in guards.reads()]
    found = list(of_project(every))
    for read in (*found, *(read for read in every if _is_about_process(read, of_sources))):
        how, owner, name, values = read
        if how in ASKED:
            if quicker := _quicker(read):
                reads.append(quicker)
            elif not did_run:
                return Checks(never, never)
        elif not did_run or holds(read):
            reads.append(read)
        elif how == ITEM and all(value is None or value is MISSING for value in values):
            reads.append((how, owner, name, (owner.get(name, MISSING),)))  # set on first use
    of_code = [read for read in reads if read[0] == ATTRIBUTE and read[2] in code_watch.ATTRIBUTES]
    code_watch.functions.update(id(read[1]) for read in of_code)
    ids = set(map(id, of_code))
    others = [read for read in reads if id(read) not in ids]
    return Checks(check_of(reads), check_of(others), _variables_in(found))


def _is_about_process(read: Read, of_sources: bool) -> bool:
    how, owner, name, _ = read
    if how in ASKED and name[0] is listed.contents:
        return of_sources and "-packages/" not in owner
    return how in ASKED and name[0] in internals.SETTINGS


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
    if function is internals.array_digest and owner.nbytes <= _MAX_COPY:
        return asking(_content, owner, _content(owner))
    # The scan's own questions silence warnings, which makes Python show earlier ones again.
    if function is internals.shown_setting:
        return asking(lambda one: repr(getattr(one, *more)), owner, answer)
    if function is internals.answers:
        return asking(internals.answers_aloud, owner, answer)
    return asking(lambda _: function(), None, answer) if owner is MISSING else read


def _content(array: Any) -> tuple[object, ...]:
    return array.shape, array.dtype, array.tobytes()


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


def _variables_in(reads: list[Read]) -> frozenset[str]:
    """The strings that could name one, in the functions that read variables and in their globals.

    A call's manifest has the variables whose names it computes.
    """
    values = [value for *_, held in reads for value in held]
    codes = [each for code in values if type(code) is CodeType for each in bytecode.nested(code)]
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
        elif how in ASKED and name[0] in _OF_CONTENT:
            by_owner[id(owner)][how, name[0]] = read
        elif how in GETTERS or how in VIEWS:
            pending += [owner] if id(owner) not in by_owner and _is_projects(owner) else ()
            by_owner[id(owner)][how, name] = read
    seen = set()
    while pending:
        if id(thing := pending.pop()) in seen:
            continue
        seen.add(id(thing))
        found: list[Any] = list(thing) if type(thing) is tuple else []
        if type(thing) is FunctionType:
            found += [thing.__dict__ or None, thing.__globals__, *(thing.__closure__ or ())]
        elif isinstance(thing, type):
            found.append(internals.class_dict(thing))
        elif isinstance(thing, ModuleType):
            found.append(vars(thing))
        for read in by_owner.get(id(thing), {}).values():
            how, _, name, values = read
            if how in ASKED:
                yield read
                found += () if name[0] is internals.array_digest else values
            elif name not in _NAMES_OF_THINGS:
                found += () if how == FIXED and name == "__dict__" else values
                is_unset = name in ("__defaults__", "__kwdefaults__") and not any(values)
                yield from () if how == FIXED or is_unset or name == "__builtins__" else [read]
        pending += [each for each in found if _is_projects(each) is not False]


def _is_projects(thing: Any) -> bool | None:
    """None for data, which belongs to whoever holds it."""
    kind = type(thing)
    if internals.is_lazy(thing):
        return False
    if kind is FunctionType:  # a library's wrapper takes the module of what it wraps
        return _is_at_home(thing) or _is_projects(thing.__globals__)
    if issubclass(kind, type):
        return _is_at_home(thing)
    namespace = vars(thing) if issubclass(kind, ModuleType) else thing
    is_imported = type(namespace) is dict and namespace.get("__spec__") is not None
    if is_imported or (type(namespace) is dict and namespace.get("__name__") == "__main__"):
        return internals.is_projects(namespace)
    return None


def _is_at_home(thing: Any) -> bool:
    module = sys.modules.get(str(thing.__module__))
    return internals.is_projects(getattr(module, "__dict__", {}))
