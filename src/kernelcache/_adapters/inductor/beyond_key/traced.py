"""What AOTAutograd runs when it traces a graph of Dynamo's.

Its entry skips that trace, so it is used only if we know each thing that the trace would run.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any

import torch
from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache, check_node_safe
from torch._inductor.decomposition import select_decomp_table

from kernelcache._adapters.inductor.beyond_key import held, metadata, ops
from kernelcache._adapters.inductor.beyond_key.owners import home, is_custom, is_outside, op_name
from kernelcache._adapters.inductor.beyond_key.references import defaults_of, outline
from kernelcache.adapter import Uncacheable, digest

_PLAIN_INPUTS = (int, float, bool, type(None), torch.SymInt, torch.SymFloat, torch.SymBool)
_DEFAULTS = "the defaults of "
RANGES = "the ranges of its dynamic sizes"


def outside_code(details: Any, compilers: Mapping[str, object]) -> dict[str, list[Any]]:
    """By name. Raises Uncacheable. `compilers` is what its caller has given to AOTAutograd."""
    given: dict[str, object] = {}
    for name, module in details.gm.named_modules():
        if type(module) is torch.nn.Module:  # it only holds attributes
            continue
        if not isinstance(module, torch.fx.GraphModule):
            _refuse(f"it calls the module {name}")
        if module is not details.gm:  # which may hold the policy of a checkpoint
            given[f"the nested graph {name}"] = module.meta.get("_checkpoint_context_fn")
        for node in module.graph.nodes:
            _check(node, module)
            given[f"an argument of {name}.{node.name}"] = _constants(node)
    dispatch = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    for mode in (*torch.overrides._get_current_function_mode_stack(), *dispatch):
        given[f"the mode {type(mode).__name__}"] = mode
    found = held.in_objects({name: one for name, one in given.items() if one} | dict(compilers))
    for value in details.example_inputs:
        for kind, context in _subclasses(value):
            found.setdefault(f"class {kind.__name__}", [kind]).append(context)
    return found


def beside_key(details: Any, stored: Mapping[str, str]) -> dict[str, str]:
    """Plain data that shapes the trace, and that torch's key lacks.

    With no `details`, `stored` is what `of_graph` gave when the graph was traced.
    """
    table = select_decomp_table() if details is None else details.aot_config.decompositions or {}
    own = [(op, rule) for op, rule in table.items() if not is_custom(op_name(op))]
    names = sorted(f"{op} {getattr(rule, '__qualname__', 0) or outline(rule)}" for op, rule in own)
    found = dict(stored) if details is None else of_graph(details.gm, details.example_inputs)
    found |= {name: _defaults(name[len(_DEFAULTS) :]) for name in found if _DEFAULTS in name}
    return found | {"traced decompositions": digest(names)}


def of_graph(module: Any, inputs: Sequence[Any]) -> dict[str, str]:
    """The part of that which only the graph and its inputs can tell."""
    marks = [str(node.meta.get("custom") or "") for node in ops.nodes_of(module)]
    found = {"traced annotations": digest(marks)} if any(marks) else {}
    for function in (node.target for node in ops.nodes_of(module)):
        if type(function) is FunctionType:  # a node leaves out the arguments that it was not given
            found[f"{_DEFAULTS}{function.__module__}.{function.__name__}"] = ""
    found |= metadata.of_graph(module)
    if shared := shared_storage(inputs):
        found["the inputs that share memory"] = digest(shared)
    return found | ({RANGES: ranges} if (ranges := ranges_of(inputs)) else {})


def _defaults(name: str) -> str:
    module, _, word = name.rpartition(".")
    function = getattr(sys.modules.get(module), "__dict__", {}).get(word)
    return digest(defaults_of(function))[:32] if type(function) is FunctionType else "unknown"


def ranges_of(inputs: Iterable[Any]) -> str:
    """A stored graph guards on them, and fails a job whose `mark_dynamic` allows more."""
    sizes = [one.node for one in inputs if isinstance(one, torch.SymInt)]
    ranges = [size.shape_env.var_to_range.get(size.expr) for size in sizes]
    return ",".join(f"{one.lower}..{one.upper}" for one in ranges if one is not None)


def shared_storage(inputs: Iterable[Any]) -> list[list[str]]:
    """Groups of inputs with their offsets. A trace follows a write through one to the others."""
    groups: dict[int, list[str]] = {}
    for index, one in enumerate(inputs):
        if isinstance(one, torch.Tensor) and one.layout == torch.strided:
            place = f"{index} at {one.storage_offset()}"
            groups.setdefault(torch._C._storage_id(one), []).append(place)
    return [group for group in groups.values() if len(group) > 1]


def _refuse(why: str) -> None:
    raise Uncacheable(why, quiet=True)


def _check_owner(thing: Any) -> None:
    if home(thing).startswith("torch.distributed"):
        _refuse(f"it uses {getattr(thing, '__name__', thing)}, whose trace may depend on the rank")


def _check(node: Any, module: Any) -> None:
    if node.op == "get_attr":
        value = torch.fx.graph_module._get_attr(module, node.target)
        if not isinstance(value, torch.fx.GraphModule | torch.Tensor):
            _refuse(f"it holds a {type(value).__name__}")
    elif node.op == "call_function" and not op_name(node.target):
        _check_owner(node.target)
        if is_outside(home(node.target)):
            _refuse(f"it calls {getattr(node.target, '__name__', node.name)}, which is not torch's")
        try:  # torch itself looks only at the outermost graph
            check_node_safe(node)
        except BypassAOTAutogradCache:
            _refuse(f"it calls {node.name}, which torch does not know to be safe")


def _constants(node: Any) -> list[Any]:
    found: list[Any] = []
    torch.fx.node.map_aggregate((node.args, node.kwargs), found.append)
    return [one for one in found if not isinstance(one, (torch.fx.Node, str, *_PLAIN_INPUTS))]


def _subclasses(value: Any) -> Iterator[tuple[type, Any]]:
    """Each outside class of tensor in an input, with the data that it keeps beside its tensors."""
    kind = type(value)
    _check_owner(kind)
    if not isinstance(value, (torch.Tensor, *_PLAIN_INPUTS)):
        _refuse(f"it takes a {kind.__name__}")
    names, context = value.__tensor_flatten__() if hasattr(kind, "__tensor_flatten__") else ((), 0)
    if is_outside(home(kind)):
        yield kind, context
    for name in names:
        yield from _subclasses(getattr(value, name))
