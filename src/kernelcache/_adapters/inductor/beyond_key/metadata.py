"""The metadata of a graph's nodes, such as their modules. A pass may read it."""

from __future__ import annotations

import re
from collections.abc import Container, Mapping
from typing import Any

from kernelcache._adapters.inductor.beyond_key import ops
from kernelcache.adapter import Tables, digest

_PREFIX = "the nodes' "
_KINDS = f"{_PREFIX}module classes and source functions"
# These follow from the graph and its inputs.
_VALUES = ("val", "example_value", "tensor_meta", "eager_input_vals", "tensor_dict", "grapharg")
_MODULES = ("nn_module_stack", "fwd_nn_module_stack")
_FUNCTIONS = ("source_fn_stack", "fwd_source_fn_stack")
# A checkout may move, and a comment may move its lines.
_PLACE = re.compile(r'(?<=File ")[^"]*/|(?<=", line )\d+')


def of_graph(module: Any) -> dict[str, str]:
    """A digest for each field of `node.meta`."""
    found: dict[str, list[Any]] = {_KINDS: []}
    for number, node in enumerate(ops.nodes_of(module)):
        for field, value in node.meta.items():
            if field in _VALUES or value is None:
                continue
            is_stack = field in _MODULES or field in _FUNCTIONS
            if is_stack and isinstance(value, dict):  # its keys are addresses
                value = list(value.values())
            if is_stack:
                found[_KINDS].append([number, Tables.text([one[-1] for one in value])])
            found.setdefault(f"{_PREFIX}{field}", []).append([number, _text(value)])
    return {name: digest(each)[:32] for name, each in found.items()}


def _text(value: Any) -> str:
    return _PLACE.sub("", value) if type(value) is str else Tables.text(value)


def is_field(name: str) -> bool:
    return name.startswith(_PREFIX)


def read_by(words: Container[str], parts: Mapping[str, str]) -> dict[str, str]:
    """The fields that outside code names. Others would keep equal layers from sharing a graph."""
    return {
        name: one
        for name, one in parts.items()
        if name == _KINDS or (is_field(name) and name.removeprefix(_PREFIX) in words)
    }
