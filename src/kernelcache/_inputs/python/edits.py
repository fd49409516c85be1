"""Tells a memory hit whether the project has rebound anything that the cached function reaches.

It checks those of a scan's reads that start in the project's own modules. Installed packages are
left out, since a check of all that a GEMM reaches takes a millisecond, and a hit has 0.3 µs.
"""

from __future__ import annotations

import builtins
import functools
import operator
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from kernelcache._inputs.python import internals
from kernelcache._inputs.python.guards import (
    ATTRIBUTE,
    FIELD,
    FIXED,
    GETTERS,
    ITEM,
    MEMBERS,
    NAMES,
    SET,
    VIEWS,
    Guards,
    Read,
    in_order,
)
from kernelcache._model import MISSING, code_watch

# It takes and ignores the call's arguments, so that it can stand among the tests of those.
Check = Callable[[Any], bool]

# These name things and say where they are. They are not rebound to change what code does.
_NAMES_OF_THINGS = {"__name__", "__file__", "__package__", "__getattr__"}
# One expression is three times faster than a loop, but takes 20 µs a term to compile.
_MAX_TERMS = 400


class Checks(NamedTuple):
    whole: Check
    without_code: Check

    def for_fast_path(self) -> Check:
        return self.without_code if code_watch.is_on else self.whole


def check_for(all_guards: Iterable[Guards], *, did_run: bool) -> Checks:
    """With `did_run`, it leaves out what the call itself has changed, such as a table of timings.

    Otherwise two calls could go on making each other's results stale.
    """
    reads = []
    for read in _of_project([read for guards in all_guards for read in guards.reads()]):
        how, owner, name, values = read
        if not did_run or _holds(read):
            reads.append(read)
        elif how == ITEM and all(value is None or value is MISSING for value in values):
            reads.append((how, owner, name, (owner.get(name, MISSING),)))  # set on first use
    is_small = sum(len(values) for *_, values in reads) <= _MAX_TERMS
    of_code = [read for read in reads if read[0] == ATTRIBUTE and read[2] in code_watch.ATTRIBUTES]
    code_watch.functions.update(id(read[1]) for read in of_code)
    ids, make = set(map(id, of_code)), _compiled if is_small else _looped
    return Checks(make(reads), make([read for read in reads if id(read) not in ids]))


def _of_project(reads: list[Read]) -> Iterator[Read]:
    """The reads from the project's modules, functions and classes, and from the data in them."""
    by_owner: dict[int, dict[tuple[str, Any], Read]] = defaultdict(dict)
    pending: list[Any] = []
    for read in reads:
        how, owner, name, values = read
        if owner is sys.modules and how == ITEM:  # a module that may be imported later
            yield from [read] if internals.may_be_projects(name) else ()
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
            if name not in _NAMES_OF_THINGS:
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


def _holds(read: Read) -> bool:
    how, owner, name, values = read
    try:
        if how in GETTERS:
            now = [GETTERS[how](owner, name, MISSING)]
        else:
            now = in_order(owner) if how == SET else list(VIEWS[how](owner))
    except Exception:  # from a user's object, which is no longer as it was
        return False
    return len(now) == len(values) and all(map(operator.is_, now, values))


def _looped(reads: list[Read]) -> Check:
    if not all(map(_holds, reads)):
        return lambda _: False
    guards = Guards()
    for how, owner, name, _ in reads:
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
    scope = {"MISSING": MISSING, "holds": _holds, "__builtins__": builtins} | {
        places[key]: wanted[key] for key in wanted
    }
    return FunctionType(_code(" and ".join(terms) or "True").replace(), scope)


@functools.lru_cache(maxsize=256)
def _code(expression: str) -> Any:
    source = f"def check(_):\n try: return {expression}\n except Exception: return False"
    scope: dict[str, Any] = {}
    exec(source, scope)
    return scope["check"].__code__
