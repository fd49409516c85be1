"""What torch's key holds, in the user's terms, so that a miss can say what differs."""

from __future__ import annotations

import collections
import re
from typing import Any

import torch

from kernelcache.adapter import digest

# These follow from the rest, or differ between equal compiles.
_LEFT_OUT = {"gm", "example_inputs", "aot_config", "fx_kwargs", "inputs_to_check", "system_info"}
_NAMES = {
    "inductor_config": "config",
    "inductor_config_comms": "config",
    "autograd_config": "autograd config",
    "torch_version": "torch's source",
    "user_defined_triton_source": "a Triton kernel",
    "triton_kernel_source_codes": "a custom op's Triton kernel",
    "cpp_runtime_thread_count": "CPU threads",
}
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_MAX_SHOWN = 80


def describe(details: Any) -> dict[str, str]:
    """`details` is the FxGraphHashDetails that torch has hashed."""
    found = _inputs(details) | {"compiler torch": str(torch.__version__)}
    system = details.system_info
    found["GPU model"] = str(system.get("device", {}).get("name") or "none")
    for name, version in system.get("version", {}).items():
        found[f"compiler {name}"] = _shown(version)
    for field, value in vars(details).items():
        name = _NAMES.get(field, field)
        if field in _LEFT_OUT:
            continue
        if isinstance(value, dict):
            found |= {f"{name} {item}": _shown(one) for item, one in value.items()}
        else:
            found[name] = _shown(value)
    graphs = (one for one in details.gm.modules() if isinstance(one, torch.fx.GraphModule))
    lines = (line.strip() for graph in graphs for line in graph.code.splitlines())
    # Without the statements that free a node's inputs.
    nodes = (line.partition(";")[0] for line in lines if line and not line.startswith("def "))
    return found | {f"traced node {number}": node for number, node in enumerate(nodes, 1)}


def _shown(value: object) -> str:
    text = _ADDRESS.sub("", str(sorted(map(str, value)) if isinstance(value, set) else value))
    return digest(text) if len(text) > _MAX_SHOWN or isinstance(value, bytes) else text or "empty"


def _inputs(details: Any) -> dict[str, str]:
    """Tensors are numbered as the user sees them: a model's weights are no inputs."""
    options = details.fx_kwargs
    static = set(options.get("static_input_idxs") or ())
    static |= set(getattr(getattr(details, "aot_config", None), "static_input_indices", ()) or ())
    counts: collections.Counter[str] = collections.Counter()
    found = {}
    for index, value in enumerate(details.example_inputs):
        if isinstance(value, torch.Tensor):
            kind = "saved tensor" if options.get("is_backward") else "parameter"
            kind = kind if index in static else "input"
            name = f"{kind} {counts[kind]}"
            counts[kind] += 1
            found[name] = str(list(value.shape))
            found[f"{name} dtype"] = str(value.dtype).removeprefix("torch.")
            found[f"{name} device"] = str(value.device)
            found[f"{name} requires_grad"] = str(value.requires_grad)
            found[f"{name} layout"] = _layout(value)
    return found


def _layout(tensor: Any) -> str:
    """The order of the dimensions in memory. Comparing symbolic strides would add guards."""
    if tensor.layout != torch.strided:
        return str(tensor.layout)
    strides = [
        one.node.hint or 0 if isinstance(one, torch.SymInt) else one for one in tensor.stride()
    ]
    order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
    return "row-major" if order == sorted(order) else f"in the order {order}"
