"""An exported graph as text: all that AOTInductor takes from it, other than its weights."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx.node import _get_qualified_name

from kernelcache._adapters.inductor.beyond_key.owners import home, is_outside, op_name
from kernelcache.adapter import Uncacheable

_PLAIN = (
    *(int, float, complex, str, type(None), type(...), torch.dtype, torch.device, torch.layout),
    *(torch.memory_format, torch.SymInt, torch.SymFloat, torch.SymBool),
)
# What a trace has learnt of the dynamic sizes. Releases differ in which of these they have.
_OF_SHAPES = (
    "var_to_range",
    "backed_var_to_val",
    "replacements",
    "size_like",
    "var_to_hint_override",
)
_OF_NODES = ("val", "custom", "unbacked_bindings", "eager_input_vals")


def refused(why: str) -> Uncacheable:
    return Uncacheable(why, quiet=True)


def of_tensor(tensor: Any) -> str:
    kinds = (torch.Tensor, torch.nn.Parameter, torch._subclasses.FakeTensor)
    if type(tensor) not in kinds or tensor.layout != torch.strided or tensor.is_quantized:
        raise refused(f"it has a tensor of the class {type(tensor).__name__}, {tensor.layout}")
    place = f"{list(tensor.shape)} {list(tensor.stride())} + {tensor.storage_offset()}"
    marks = [tensor.requires_grad, tensor.is_conj(), tensor.is_neg()]
    return f"{tensor.dtype} {place} on {tensor.device} {marks}"


def of_value(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return of_tensor(value)
    if isinstance(value, torch.fx.Node):
        return f"%{value.name}"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {of_value(one)}" for key, one in value.items()) + "}"
    if isinstance(value, slice):
        return f"slice{of_value((value.start, value.stop, value.step))}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(of_value, value)) + "]"
    if isinstance(value, _PLAIN):
        return repr(value)
    if op_name(value) or (callable(value) and not is_outside(home(value))):
        return str(value) if op_name(value) else str(_get_qualified_name(value))
    if not is_outside(home(value)) and " at 0x" not in repr(value):
        return repr(value)  # such as the way to an unbacked size in a result
    raise refused(f"its graph holds {getattr(value, '__name__', type(value).__name__)}")


def nodes(module: Any) -> Iterator[str]:
    """Also those of nested graphs."""
    for path, graph in module.named_modules():
        for node in graph.graph.nodes if isinstance(graph, torch.fx.GraphModule) else ():
            if node.op == "call_module":
                raise refused(f"its graph calls the module {node.target}")
            name = ".".join(filter(None, (path, node.name)))
            call = f"{node.op} {of_value(node.target)}{of_value(node.args)}{of_value(node.kwargs)}"
            known = {part: node.meta[part] for part in _OF_NODES if part in node.meta}
            yield f"{name} = {call} {of_value(known)}"


def shapes(module: Any) -> list[str]:
    """The ranges of the dynamic sizes, and the conditions on them."""
    values = torch.utils._pytree.tree_leaves([node.meta.get("val") for node in module.graph.nodes])
    known = getattr(torch._guards.detect_fake_mode(values), "shape_env", None)
    if known is None:
        return []
    found = [str(guard.expr) for guard in known.guards]
    found += [str(one.expr) for each in known.deferred_runtime_asserts.values() for one in each]
    for name in (*_OF_SHAPES, *["var_to_val"] * ("backed_var_to_val" not in vars(known))):
        table = getattr(known, name, ())
        found += [f"{name} {one}" for one in (table.items() if isinstance(table, dict) else table)]
    return sorted(found)
