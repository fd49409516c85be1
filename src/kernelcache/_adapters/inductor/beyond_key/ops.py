"""What a graph has from its operators: a custom op's definition, and each op's lowering."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch._inductor import lowering
from torch._library import custom_ops, simple_registry

from kernelcache._adapters.inductor.beyond_key import (
    dispatcher,
    held,
    process,
    references,
    registered,
)
from kernelcache._adapters.inductor.beyond_key.owners import is_custom, op_name
from kernelcache.adapter import Kind, digest

# A kernel for one of these is called only when the graph runs. Any other may be traced.
_AT_RUN_TIME = re.compile(
    r"(Sparse|SparseCsr|Quantized|Mkldnn|NestedTensor)?(CPU|CUDA|HIP|XPU|MPS|MTIA|XLA|PrivateUse1)"
)
# With a fake, these are not asked for the shape of the result.
_BEHIND_A_FAKE = ("Meta", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")


def nodes_of(module: Any) -> Iterator[Any]:
    """Also those of nested graphs."""
    for one in module.modules():
        if isinstance(one, torch.fx.GraphModule):
            yield from one.graph.nodes


def called_by(node: Any) -> list[Any]:
    """An op that mutates its inputs is an argument of another node."""
    return [one for one in (node.target, *node.args) if op_name(one)]


def shapes_of_custom_results(module: Any) -> str:
    """Inductor's code relies on them, and torch's key lacks them."""
    nodes = [one for one in nodes_of(module) if any(map(is_custom, map(op_name, called_by(one))))]
    results = torch.utils._pytree.tree_leaves([node.meta.get("val") for node in nodes])
    tensors = [one for one in results if isinstance(one, torch.Tensor)]
    shapes = [(t.shape, t.dtype, t.layout == torch.strided and t.stride()) for t in tensors]
    return digest(str(shapes)) if nodes else ""


def _overloads(name: str) -> list[Any]:
    namespace, _, short = name.partition("::")
    packet = getattr(getattr(torch.ops, namespace), short, None)
    return [getattr(packet, one) for one in packet.overloads()] if packet else []


def _rules(name: str) -> list[Any]:
    """What Inductor knows of a custom op: its schema, and the lowerings and patterns for it."""
    schemas = [f"{op._schema} {sorted(map(str, op.tags))}" for op in _overloads(name)]
    schemas += [f"{op} has side effects" for op in registered.with_side_effects(name)]
    return [*schemas, *process.filed_under(name)]


def _definition(name: str) -> list[Any]:
    """What a trace may run of a custom op. Its kernel for a device is no part of that."""
    parts = _rules(name)
    for op in _overloads(name):
        defined = custom_ops.OPDEFS.get(op.name())
        entry = simple_registry.singleton._data.get(op.name())
        found = held.in_objects({"op": defined, "modes": vars(op)})
        parts += [one for each in found.values() for one in each]
        # torch's wrapper of a fake holds its file's path, and whether it has run yet.
        fakes = held.in_objects({"fake": entry}).values()
        parts += [one for each in fakes for one in each if type(one) is not str]
        parts += [str(v) for k, v in getattr(defined, "__dict__", {}).items() if "autocast" in k]
        has_fake = entry is not None and entry.fake_impl.kernel is not None
        for key, file in dispatcher.of_op(op.name()):
            is_seen = (defined and file == custom_ops.__file__) or (
                has_fake and key in _BEHIND_A_FAKE
            )
            if not is_seen and not _AT_RUN_TIME.fullmatch(key):
                parts.append(dispatcher.Unseen(key, file))
    return parts


def _lowering(name: str) -> str:
    """Outside code counts for the whole process. This sees one of torch's own in a new place."""
    rule = lowering.lowerings.get(functools.reduce(getattr, name.split("."), torch.ops))
    # Inductor makes a fallback when it first meets an op that has no lowering.
    is_fallback = rule is None or hasattr(rule, "_is_fallback_handler")
    return "a fallback" if is_fallback else digest(references.outline(rule, depth=4))[:32]


def code_of(kind: str, name: str) -> list[Any]:
    return _definition(name) if kind == DEFINITION else _rules(name)


def _state(kind: str, name: str) -> str:
    return process.state_of(f"{kind} {name}", code_of(kind, name))


LOWERING = Kind("torch lowering", _lowering)
RULES: Kind = Kind("torch op's rules", lambda name: _state(RULES, name))
DEFINITION: Kind = Kind("torch op", lambda name: _state(DEFINITION, name))
