"""Turns many of a scan's reads into one quick test that they would all give the same again."""

from __future__ import annotations

import builtins
import functools
import operator
import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from types import FunctionType, MappingProxyType
from typing import Any

from kernelcache._inputs.python.guards import (
    ATTRIBUTE,
    EQUAL,
    FIELD,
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
from kernelcache._inputs.python.internals import value_of
from kernelcache._model import MISSING

# It takes and ignores the call's arguments, so that it can stand among the tests of those.
Check = Callable[[Any], bool]

ASKED = (EQUAL, SAME)
# One expression is three times faster than a loop, but takes 20 µs a term to compile.
_MAX_TERMS = 400
# A call of NumPy takes as long as this many terms.
_MIN_WORDS = 50
# After a miss there is an audit hook, and then reading one of these takes seven times as long.
_AUDITED = ("__code__", "__defaults__", "__kwdefaults__")


def never(_: object) -> bool:
    return False


def asking(function: Callable[[Any], object], owner: object, answer: object) -> Read:
    return EQUAL, owner, (function, ()), (answer,)


def values_now(read: Read) -> list[Any]:
    """What a read of a binding or a container would give now."""
    how, owner, name, _ = read
    if how in GETTERS:
        return [GETTERS[how](owner, name, MISSING)]
    return in_order(owner) if how == SET else list(VIEWS[how](owner))


def holds(read: Read) -> bool:
    how, owner, name, values = read
    try:
        if how in ASKED:
            (function, more), (earlier,) = name, values
            answer = function() if owner is MISSING else function(owner, *more)
            return answer is earlier if function is value_of else bool(answer == earlier)
        now = values_now(read)
    except Exception:  # from a user's object, which is no longer as it was
        return False
    return len(now) == len(values) and all(map(operator.is_, now, values))


def check_of(reads: list[Read]) -> Check:
    """A question among them takes its owner, and no other argument."""
    if _terms_in(reads) > _MIN_WORDS:
        from kernelcache._inputs.python import dict_versions, words

        by_address: dict[int | None, list[Read]] = defaultdict(list)
        for read in reads if words.are_readable() else ():
            by_address[words.address_of(read)].append(read)
        if watched := {address: held for address, held in by_address.items() if address}:
            return _ByWords(watched, by_address[None], dict_versions.reader).check
    return _by_lookups(reads)


class _ByWords:
    """Looks a binding up only once its word has changed. Threads may share it."""

    def __init__(
        self, watched: dict[int, list[Read]], others: list[Read], reader: Callable[..., Any]
    ) -> None:
        self._watched, self._others, self._reader = watched, others, reader
        self._changes: Counter[int] = Counter()
        self._state = self._arranged()

    def check(self, _: object) -> bool:
        read, seen, rest, addresses = self._state
        if (now := read()) != seen:
            both = zip(addresses, *(memoryview(one).cast("Q") for one in (now, seen)), strict=True)
            self._changes.update(address for address, new, old in both if new != old)
            self._state = read, seen, rest, addresses = self._arranged()
        return rest(None)

    def _arranged(self) -> tuple[Callable[[], bytes], bytes, Check, list[int]]:
        """A dict that keeps changing, such as a script's globals, goes back to lookups."""
        addresses = [address for address in self._watched if self._changes[address] < 2]
        busy = [each for at in self._watched.keys() - addresses for each in self._watched[at]]
        read = self._reader(addresses) if addresses else bytes
        seen = read()  # first, so that a change during the lookups shows later
        if not all(holds(each) for address in addresses for each in self._watched[address]):
            return bytes, b"", never, []
        return read, seen, _by_lookups([*self._others, *busy]), addresses


def _terms_in(reads: list[Read]) -> int:
    return sum(len(values) for *_, values in reads)


def _by_lookups(reads: list[Read]) -> Check:
    return _compiled(reads) if _terms_in(reads) <= _MAX_TERMS else _looped(reads)


def _looped(reads: list[Read]) -> Check:
    if not all(map(holds, reads)):
        return never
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
        elif how == ATTRIBUTE and name in _AUDITED and (word := _word_of(read)) is not None:
            terms.append(f"{named(word)}.value == {named(id(*values))}")
        elif how == ATTRIBUTE and name in ("__code__", "__dict__", "__class__", "cell_contents"):
            terms.append(f"{named(owner)}.{name} is {named(*values)}")
        elif how == ATTRIBUTE:
            terms.append(f"getattr({named(owner)}, {named(name)}, MISSING) is {named(*values)}")
        elif how == MEMBERS and len(keys.get(id(owner), ())) == len(values):
            pairs = zip(keys.get(id(owner), ()), values, strict=True)
            terms += [f"{named(owner)}[{named(key)}] is {named(value)}" for key, value in pairs]
        elif how == NAMES:
            ids = any(type(key) is not str for key in values)  # 1 equals 1.0
            now = f"[*map(id, {named(owner)})]" if ids else f"[*{named(owner)}]"
            earlier = named([*map(id, values)] if ids else [*values])
            terms.append(f"{now} == {earlier}" if values else f"not {named(owner)}")
        elif type(owner) is list:
            terms.append(f"len({named(owner)}) == {len(values)}")
            terms += [f"{named(owner)}[{at}] is {named(value)}" for at, value in enumerate(values)]
        elif not values and type(owner) in (set, MappingProxyType):
            terms.append(f"not {named(owner)}")
        elif how == SET and holds(read):
            terms.append(f"[*map(id, {named(owner)})] == {named([*map(id, owner)])}")
        else:
            terms.append(f"holds({named(read)})")
    # `reads` keeps alive the objects whose ids the terms compare.
    scope = {"MISSING": MISSING, "holds": holds, "reads": reads, "__builtins__": builtins} | {
        places[key]: wanted[key] for key in wanted
    }
    return FunctionType(_code(" and ".join(terms) or "True").replace(), scope)


def _word_of(read: Read) -> object:
    if "kernelcache._inputs.observe.observer" not in sys.modules:  # which adds the audit hook
        return None
    from kernelcache._inputs.python import words

    return words.word_at(address) if (address := words.address_of(read)) else None


@functools.lru_cache(maxsize=256)
def _code(expression: str) -> Any:
    source = f"def check(_):\n try: return {expression}\n except Exception: return False"
    scope: dict[str, Any] = {}
    exec(source, scope)
    return scope["check"].__code__
