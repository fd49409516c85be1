"""DDP splits a frame's graph where its buckets of gradients end, and compiles each part alone.

A small graph then calls the parts in turn. A stored trace keeps that graph as Python source.
"""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from kernelcache._adapters.dynamo.describer import refused


class Split(NamedTuple):
    # Defines `forward(self, *inputs)`, which calls each part as an attribute of `self`.
    source: str
    # Each part's name, and whether its one result is taken out of its tuple.
    parts: list[tuple[str, bool]]


def split_of(compiled: Any) -> Split | None:
    """For what Dynamo's back end has returned. Raises Uncacheable."""
    if not isinstance(compiled, torch.fx.GraphModule):
        return None
    graph, copies, parts = torch.fx.Graph(), dict[Any, Any](), []
    for node in compiled.graph.nodes:
        if node.op == "get_attr" and not node.users:  # a nested graph, which its part holds too
            continue
        if node.op == "call_module":
            parts.append((node.target, compiled.get_submodule(node.target).unwrap_singleton_tuple))
        elif node.op not in ("placeholder", "output") and node.target is not operator.getitem:
            raise refused(f"DDP has left {node.name} outside its buckets")
        arguments = torch.fx.node.map_aggregate(node.args, functools.partial(_copy, copies))
        copies[node] = graph.create_node(node.op, node.target, arguments, name=node.name)
    return Split(graph.python_code("self").src, parts)


def _copy(copies: dict[Any, Any], argument: Any) -> Any:
    if type(argument) not in (torch.fx.Node, int, type(None)):
        raise refused(f"DDP passes a {type(argument).__name__} between its buckets")
    return copies.get(argument, argument)


def join(split: Split, functions: Sequence[Callable[..., Any]]) -> Callable[..., Any]:
    parts = {
        name: functools.partial(_unwrapped, function) if is_single else function
        for (name, is_single), function in zip(split.parts, functions, strict=True)
    }
    exec(split.source, scope := dict[str, Any]())
    return types.MethodType(scope["forward"], types.SimpleNamespace(**parts))


def _unwrapped(function: Callable[..., Any], *inputs: Any) -> Any:
    result = function(*inputs)
    return result[0] if isinstance(result, tuple | list) else result
