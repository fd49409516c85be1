"""The contents of `functools.lru_cache` memos.

A memo can hold a value from before a constant was reassigned, so its contents count. But a
hit does not fill the memos that a miss fills, and then later calls would have other keys in
a warm process than in a cold one. So we leave out the items that we saw computed, for as
long as everything that the memoised function reaches stays as it was. A call that may change
any of that, even for a moment, gets no shortcut.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from kernelcache._host import environment
from kernelcache._inputs.files import packages
from kernelcache._inputs.python import bytecode
from kernelcache._inputs.python.bytecode import uses
from kernelcache._inputs.python.guards import GETTERS, NAMES
from kernelcache._inputs.python.internals import memo_items
from kernelcache._inputs.python.scan import Scan, walk
from kernelcache._model.encoding import Encoder
from kernelcache._model.errors import Unencodable
from kernelcache._model.key import to_json

# The state of everything that a function reaches, or None if that is not known.
State = Callable[[Any], "str | None"]

# For each memo: its function's state, and the items computed in that state.
_explained: dict[Any, tuple[str, set[str]]] = {}


def _plain(key: Any, value: Any) -> str | None:
    """The text of an item that cannot change, and whose key has no code of the user's."""
    encoder = Encoder()
    try:
        encoded = [
            encoder.encode(
                tuple(None if type(k) is object else k for k in key) if type(key) is tuple else key
            )
        ]
        if not all(packages.opaque(str(getattr(root, "__module__", ""))) for root in encoder.roots):
            return None
        encoded.append(encoder.encode(value))
    except Unencodable:
        return None
    return to_json(encoded)


def count(scan: Scan, state_of: State) -> dict[Any, set[int]]:
    """Adds the memos that `scan` has newly reached to its inputs. Returns what each holds now."""
    held = {}
    for name, memo in scan.memos:  # grows as their contents lead to more
        if not scan.first_time(id(memo), memo_items):
            continue
        items = scan.guards.once(memo_items, memo)
        held[memo] = {id(key) for key, _ in items}
        state, explained = _explained.get(memo, (None, set()))
        if explained:
            scan.guards.probe(environment.snapshot)
            if state != state_of(memo):
                explained = set()
        counted = []
        for key, value in items:
            text = _plain(key, value)
            if text in explained:
                scan.guards.probe(lambda key=key, value=value: _plain(key, value))  # type: ignore[misc]
            else:
                counted.append((text or "", key, value))
        # A bounded memo keeps its items in the order of their use.
        counted.sort(key=lambda item: item[0])
        if counted:
            scan.bind(f"{name}.cache", tuple(item[1:] for item in counted))
        walk.finish(scan)
    return held


def sizes(scan: Scan) -> list[tuple[int, int]]:
    return [(info.misses, info.currsize) for info in (memo.cache_info() for _, memo in scan.memos)]


def changed_around(scan: Scan, own: Scan) -> str | None:
    """A name that the code in `own`, a memo's scan, reads, and other code in `scan` may change.

    What the memo holds would then depend on which call came first.
    """
    read = {"environ"} if "getenv" in own.names or "environ" in own.names else set()
    for how, _, name, values in own.guards.reads():
        if how == NAMES or how in GETTERS:
            read |= own.names.intersection(values if how == NAMES else [name])
    read.update(name for code in own.codes for name in code.co_freevars)
    its_own = {inner for code in own.codes for inner in bytecode.nested(code)}
    for code in (*scan.codes, *(parsed.code for parsed in scan.unimported_code.values())):
        for inner in bytecode.nested(code):
            words = (*inner.co_names, *inner.co_freevars, *inner.co_consts)
            may_change = not read.isdisjoint(words) and inner not in its_own
            if may_change and (changed := read & uses.changed_by(inner)):
                return min(changed)
    return None


def learn(held: dict[Any, set[int]], states: dict[Any, str | None], state_of: State) -> None:
    """After a call. `held` and `states` are from before it."""
    for memo, before in held.items():
        new = {
            text
            for key, value in memo_items(memo)
            if id(key) not in before and (text := _plain(key, value))
        }
        state = states[memo]
        if new and state is not None and state == state_of(memo):
            earlier = _explained.get(memo)
            _explained[memo] = (state, new | earlier[1] if earlier and earlier[0] == state else new)
