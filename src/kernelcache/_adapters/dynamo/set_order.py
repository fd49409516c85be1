"""A trace unrolls a loop over a set in this process's order, and Dynamo does not guard that.

Strings and objects have another order in each process. So such a set may only be used in the ways
that are listed here. A set that the trace itself fills keeps the order in which it was filled.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from kernelcache._adapters.dynamo.describer import realized

# These instructions test a set, combine two, or only pass one on.
BLIND = re.compile(
    r"(LOAD|STORE|POP|JUMP|BINARY|INPLACE|BUILD|RETURN|MAKE|SET|DUP|ROT)_.*|(CONTAINS|COMPARE|IS)_OP"
    r"|TO_BOOL|UNARY_NOT|COPY|SWAP|LIST_APPEND|MAP_ADD|YIELD_VALUE|DICT_MERGE"
)
_BLIND_BUILTINS = (len, sorted, isinstance, type, bool, set, frozenset, min, max, any, all)
_SETS = ("SetVariable", "FrozensetVariable", "UserDefinedSetVariable")
# The instructions of these are looked at in their turn.
_INLINED = re.compile(r"(Nested|Wrapper|Wrapped)?User(Function|Method)Variable")


def is_exposed(taken: list[Any], is_call: bool, real_sets: list[Any]) -> bool:
    """`taken` is what any other instruction took from Dynamo's stack."""
    taken = [one for one in map(realized, taken) if _kind(one) not in ("NullVariable", "NoneType")]
    if is_call and taken and _is_blind(taken[0]):
        return False
    return any(_has_their_order(one, real_sets) for one in _sets_in(taken))


def _is_blind(function: Any) -> bool:
    fields = vars(function)
    if _kind(realized(fields.get("obj"))) in _SETS:
        return bool(fields.get("name") != "pop")
    is_builtin = any(fields.get("fn") is one for one in _BLIND_BUILTINS)
    return is_builtin or _INLINED.fullmatch(_kind(function)) is not None


def _sets_in(variables: list[Any]) -> Iterator[Any]:
    for one in map(realized, variables):
        if _kind(one) in _SETS:
            yield one
        elif _kind(one) in ("ListVariable", "TupleVariable"):
            yield from (item for item in map(realized, one.items) if _kind(item) in _SETS)


def _has_their_order(variable: Any, real_sets: list[Any]) -> bool:
    """Whether two of its members come from one real set. Integers have one order everywhere."""
    held = [realized(item.vt) for item in variable.items]
    if any(_kind(one) != "ConstantVariable" for one in held):
        return len(held) > 1 and any(len(real) > 1 for real in real_sets)
    values = {one.value for one in held if type(one.value) is not int}
    return any(len(values.intersection(real)) > 1 for real in real_sets)


def _kind(variable: Any) -> str:
    return type(variable).__name__
