"""Tells a memory hit whether the project has changed anything that the cached function reaches.

It checks those of a scan's reads that start in the project's own modules. Installed packages are
left out, since a check of all that a GEMM reaches takes a millisecond, and a hit has 0.3 µs.
"""

from __future__ import annotations

import builtins
import functools
import operator
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from kernelcache._host import environment
from kernelcache._inputs.python import bytecode, internals
from kernelcache._inputs.python.guards import (
    ATTRIBUTE,
    EQUAL,
    FIELD,
    FIXED,
    GETTERS,
    ITEM,
    MEMBERS,
    NAMES,
    SAME,
    SET,
    VIEWS,
    Guards,
    Read,
    in_order,
)
from kernelcache._model import MISSING, code_watch, pattern

# It takes and ignores the call's arguments, so that it can stand among the tests of those.
Check = Callable[[Any], bool]

ASKED = (EQUAL, SAME)
_OF_CONTENT = (internals.value_of, internals.array_digest, internals.reduced)
# These name things and say where they are. They are not rebound to change what code does.
_NAMES_OF_THINGS = {"__name__", "__file__", "__package__", "__getattr__"}
# One expression is three times faster than a loop, but takes 20 µs a term to compile.
_MAX_TERMS = 400
# Comparing this much of an array takes as long as the rest of a memory hit.
_MAX_BYTES = 4096
_VARIABLE = pattern(r"[A-Z][A-Z\d_]\w*")


class Checks(NamedTuple):
    whole: Check
    without_code: Check
    # The environment's variables that the project's code may read.
    variables: frozenset[str] = frozenset()

    def with_variables(self, were: Mapping[str, str], read: Collection[str]) -> Checks:
        """`were` are all variables as the result found them. The call was seen to `read` some."""
        names = sorted(self.variables.union(read))
        if not names:
            return self
        now, raw = environment.snapshot(), getattr(os.environ, "_data", {})
        if any(now.get(name) != were.get(name) for name in names):
            return Checks(_never, _never)
        keys = map(os.fsencode, names)
        reads: list[Read] = [(ITEM, raw, key, (raw.get(key, MISSING),)) for key in keys]
        whole, without_code = (_compiled([*reads, _asking(one, None, True)]) for one in self[:2])
        return Checks(whole, without_code)

    def for_fast_path(self) -> Check:
        return self.without_code if code_watch.is_on else self.whole


def check_for(all_guards: Iterable[Guards], *, did_run: bool) -> Checks:
    """With `did_run`, it leaves out what the call itself has changed, such as a table of timings.

    Otherwise two calls could go on making each other's results stale.
    """
    reads = []
    found = list(of_project([read for guards in all_guards for read in guards.reads()]))
    for read in found:
        how, owner, name, values = read
        if how in ASKED:
            if (quicker := _quicker(read)) and holds(read):
                reads.append(quicker)
            elif quicker and not did_run:
                return Checks(_never, _never)
        elif not did_run or holds(read):
            reads.append(read)
        elif how == ITEM and all(value is None or value is MISSING for value in values):
            reads.append((how, owner, name, (owner.get(name, MISSING),)))  # set on first use
    is_small = sum(len(values) for *_, values in reads) <= _MAX_TERMS
    of_code = [read for read in reads if read[0] == ATTRIBUTE and read[2] in code_watch.ATTRIBUTES]
    code_watch.functions.update(id(read[1]) for read in of_code)
    ids, make = set(map(id, of_code)), _compiled if is_small else _looped
    others = [read for read in reads if id(read) not in ids]
    return Checks(make(reads), make(others), _variables_in(found))


def _never(_: object) -> bool:
    return False


def _asking(function: Callable[[Any], object], owner: object, answer: object) -> Read:
    return EQUAL, owner, (function, ()), (answer,)


def _quicker(read: Read) -> Read | None:
    """What a memory hit has the time to ask in the place of this question, if anything."""
    owner, function = read[1], read[2][0]
    if function is internals.value_of:
        return read
    content = getattr(type(owner), "tobytes", bytes)
    try:
        size = owner.nbytes if function is internals.array_digest else memoryview(owner).nbytes
    except TypeError:  # it is no array
        return None
    return _asking(content, owner, content(owner)) if size <= _MAX_BYTES else None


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
                found += values if name[0] is internals.value_of else ()
            elif name not in _NAMES_OF_THINGS:
                found += () if how == FIXED and name == "__dict__" else values
                is_unset = name in ("__defaults__", "__kwdefaults__") and not any(values)
                yield from () if how == FIXED or is_unset or name == "__builtins__" else [read]
        pending += [each for each in found if _is_projects(each) is not False]


def _is_projects(thing: Any) -> bool | None:
    """None for data, which belongs to whoever holds it."""
    kind = type(thing)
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


def holds(read: Read) -> bool:
    how, owner, name, values = read
    try:
        if how in ASKED:
            return _is_answered(read)
        if how in GETTERS:
            now = [GETTERS[how](owner, name, MISSING)]
        else:
            now = in_order(owner) if how == SET else list(VIEWS[how](owner))
    except Exception:  # from a user's object, which is no longer as it was
        return False
    return len(now) == len(values) and all(map(operator.is_, now, values))


def _is_answered(read: Read) -> bool:
    _, owner, (function, more), (answer,) = read
    if function is internals.value_of:
        return function(owner) is answer
    return bool(function(owner, *more) == answer)


def _looped(reads: list[Read]) -> Check:
    if not all(map(holds, reads)):
        return _never
    guards = Guards()
    for how, owner, name, _ in reads:
        if how in ASKED:
            guards.ask(name[0], owner, how=how)
        else:
            guards.read_all(how, [owner], [name])
    return lambda _: guards.hold()


def _compiled(reads: list[Read]) -> Check:
    """The expression holds no text of the user's. It names each object by its place in `wanted`."""
    wanted: dict[int, Any] = {}
    places: dict[int, str] = {}

    def named(thing: object) -> str:
        wanted[id(thing)] = thing
        return places.setdefault(id(thing), f"w{len(places)}")

    keys = {id(owner): values for how, owner, _, values in reads if how == NAMES}
    terms = []
    for read in reads:
        how, owner, name, values = read
        if how in (ITEM, FIELD):
            (value,), at = values, f"{named(owner)}[{named(name)}]"
            is_absent = f"{named(name)} not in {named(owner)}"
            terms.append(is_absent if value is MISSING else f"{at} is {named(value)}")
        elif how in ASKED:
            test = "==" if how == EQUAL else "is"
            terms.append(f"{named(name[0])}({named(owner)}) {test} {named(*values)}")
        elif how == ATTRIBUTE and name in ("__code__", "__dict__", "__class__", "cell_contents"):
            terms.append(f"{named(owner)}.{name} is {named(*values)}")
        elif how == ATTRIBUTE:
            terms.append(f"getattr({named(owner)}, {named(name)}, MISSING) is {named(*values)}")
        elif how == MEMBERS and len(keys.get(id(owner), ())) == len(values):
            pairs = zip(keys.get(id(owner), ()), values, strict=True)
            terms += [f"{named(owner)}[{named(key)}] is {named(value)}" for key, value in pairs]
        elif how == NAMES:
            terms.append(
                f"len({named(owner)}) == {len(values)}" if values else f"not {named(owner)}"
            )
        elif type(owner) is list:
            terms.append(f"len({named(owner)}) == {len(values)}")
            terms += [f"{named(owner)}[{at}] is {named(value)}" for at, value in enumerate(values)]
        else:
            terms.append(f"holds({named(read)})")
    scope = {"MISSING": MISSING, "holds": holds, "__builtins__": builtins} | {
        places[key]: wanted[key] for key in wanted
    }
    return FunctionType(_code(" and ".join(terms) or "True").replace(), scope)


@functools.lru_cache(maxsize=256)
def _code(expression: str) -> Any:
    source = f"def check(_):\n try: return {expression}\n except Exception: return False"
    scope: dict[str, Any] = {}
    exec(source, scope)
    return scope["check"].__code__
