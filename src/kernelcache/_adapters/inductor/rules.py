"""Finds the rules, which are lowerings and decompositions, that others have given to torch."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from types import FunctionType
from typing import Any

import torch

from kernelcache._inputs.files import packages

# The answer of `users_part` for each of some 4,000 rules, by id. Holding a rule keeps its id.
_seen: dict[int, tuple[Any, Any]] = {}


def users_part(rule: Any) -> Any:
    """The outermost code in `rule` that is not torch's, or None. `__module__` may be a copy."""
    while rule is not None:
        is_function = type(rule) is FunctionType
        home = rule.__globals__.get("__name__") if is_function else type(rule).__module__
        if packages.opaque(str(home)) is None:
            break
        rule = getattr(rule, "func" if type(rule) is functools.partial else "__wrapped__", None)
    return rule


def _of_users(table: Mapping[Any, Any]) -> dict[Any, Any]:
    rules = list(table.items())
    _seen.update({id(one): (one, users_part(one)) for _, one in rules if id(one) not in _seen})
    return {op: part for op, one in rules if (part := _seen[id(one)][1]) is not None}


def lowerings() -> dict[Any, Any]:
    from torch._inductor import lowering

    return _of_users(lowering.lowerings)


def by_op() -> dict[Any, list[Any]]:
    from torch._inductor import decomposition

    tables = [decomposition.decompositions, torch._decomp.decomposition_table]
    # torch compiles with a copy of its table, made at first use. Asking earlier would make it.
    if decomposition.fast_random_decomps.cache_info().currsize:
        tables.append(decomposition.fast_random_decomps())
    found: dict[Any, list[Any]] = {}
    for table in (lowerings(), *map(_of_users, tables)):
        for op, rule in table.items():
            known = found.setdefault(op, [])
            if not any(one is rule for one in known):
                known.append(rule)
    return found
