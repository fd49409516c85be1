"""What others have done to torch's patterns and Python kernels with no code of their own."""

from __future__ import annotations

import functools
import inspect
from types import FunctionType
from typing import Any

from kernelcache._adapters.inductor.beyond_key import references
from kernelcache._adapters.inductor.beyond_key.owners import home, is_outside, op_name
from kernelcache.adapter import digest

_PATTERN_FUNCTIONS = ("handler", "search_fn", "replace_fn")


def by_others(owner: Any, field: object) -> list[tuple[Any, Any]]:
    """The functions of torch's in a pattern or a table of kernels that torch would not put there.

    `field` is the name under which `owner` was found.
    """
    if type(owner) is dict and field == "py_kernels":
        return [(key, one) for key, one in list(owner.items()) if _is_public(_called(one))]
    kind: Any = type(owner)
    if not _is_pattern(kind):
        return []
    found = [(name, one, home(_called(one))) for name, one in _functions_of(owner).items()]
    if not (others := [one for one in found if not one[2].startswith("torch._inductor.")]):
        return []
    of_torchs = [(name, one) for name, one, where in others if not is_outside(where)]
    return of_torchs + [("pattern", one) for one in _outside_parts(owner.pattern)]


def _outside_parts(expression: Any) -> list[Any]:
    """A subclass of `PatternExpr` decides by its own code what matches."""
    parts, seen = [expression], set()
    for part in parts:
        is_expression = any(base.__name__ == "PatternExpr" for base in type(part).__mro__)
        if (is_expression or type(part) in (list, tuple, dict)) and id(part) not in seen:
            seen.add(id(part))
            parts += [one for _, one in references.items(part)]
    return [one for one in parts[1:] if id(one) in seen and is_outside(home(one))]


@functools.cache
def _is_pattern(kind: type) -> bool:
    return any(base.__name__ == "PatternEntry" for base in kind.__mro__)


def _functions_of(pattern: Any) -> dict[str, Any]:
    check, found = pattern.extra_check, dict(vars(pattern))
    if type(check) is FunctionType and check.__closure__:  # a replacement keeps its functions there
        found |= {
            name: cell.cell_contents
            for name, cell in zip(check.__code__.co_freevars, check.__closure__, strict=True)
            if name in _PATTERN_FUNCTIONS and check.__name__ == "check_fn"
        }
    return {name: found[name] for name in _PATTERN_FUNCTIONS if name in found}


def _called(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return function


def _is_public(function: Any) -> bool:
    if type(function) is FunctionType:
        return (where := home(function)).startswith("torch") and "._" not in where
    return inspect.isbuiltin(function) or bool(op_name(function))


def with_side_effects(name: str) -> list[str]:
    """The overloads of an op, or of a namespace, that no pass may drop as unused."""
    from torch.fx import node

    named = ((op_name(one), one) for one in list(node._side_effectful_functions))
    return sorted(str(one) for op, one in named if name in (op, op.partition("::")[0]))


def patterns() -> dict[str, str]:
    """A key part that shows if one was taken out. torch adds others in a compile, which we skip."""
    from torch._inductor.fx_passes import joint_graph, post_grad

    names = []
    for module in (joint_graph, post_grad):
        for index, table in enumerate(module.pass_patterns):
            for entries in list(table.patterns.values()):
                handlers = (getattr(one, "handler", None) for one in entries)
                own = (one for one in handlers if vars(module).get(_name(one), module) is one)
                names += [f"{index} {_name(one)}" for one in own]
    return {"the set of Inductor's patterns": digest(sorted(names))[:32]}


def _name(function: Any) -> str:
    return str(getattr(function, "__name__", ""))
