"""A stamp: the inputs of a graph that torch's key misses, each with the state that it had.

We cannot add them to torch's key, or a Mega-Cache that was made without us would miss. So the
stamp goes into our entry and into torch's pickle, and is compared wherever a graph is found.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch._inductor import config, cpu_vec_isa
from torch._library import custom_ops, simple_registry

from kernelcache._adapters.inductor import rules
from kernelcache._inputs import kinds
from kernelcache._inputs.manifest import Manifest
from kernelcache._model import explain
from kernelcache._model.key import digest
from kernelcache.adapter import Inputs

# For each part ("cpu", "triton", "ops", "rules", "graph", "reads"), the inputs by name.
Stamp = dict[str, dict[str, str]]

# The state of what we cannot read, such as an autograd formula in C++.
UNKNOWN = "unknown"
_OP, _RULE = "custom op ", "the lowering or decomposition of "
# torch's key holds the source of these.
_OWN_NAMESPACES = {
    *("aten", "prim", "prims", "inductor", "rngprims", "debugprims", "mkl", "mkldnn", "onednn"),
    *("c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd", "_dtensor"),
    *("fsdp", "symm_mem", "profiler", "quantized", "_quantized", "quantized_decomposed"),
    *("streams", "export", "device_mesh", "higher_order"),
}
# A kernel for one of these runs while AOTAutograd traces, and so ends up in the graph.
_TRACED_KEYS = ("Autograd", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA")
# What the user's lowerings have read so far. Every later stamp holds it, since they may memoise.
read_by_lowerings: dict[str, str] = {}


def is_custom(op: str) -> bool:
    return "::" in op and op.partition("::")[0] not in _OWN_NAMESPACES


def _name(op: Any) -> str:
    if isinstance(op, torch._ops.OpOverloadPacket | torch._ops.OpOverload):
        return str(getattr(op, "overloadpacket", op)._qualified_op_name)
    return str(getattr(op, "__name__", ""))


def _custom_ops(node: Any) -> Iterator[str]:
    """An op that mutates its inputs is an argument of another node."""
    return filter(is_custom, map(_name, (node.target, *node.args[:1])))


def _rules(is_wanted: Callable[[str], bool]) -> dict[str, str]:
    found: dict[str, list[Any]] = {}
    for op, each in sorted(rules.by_op().items(), key=lambda item: repr(item[0])):
        if is_wanted(name := _name(op)):
            found.setdefault(_RULE + name, []).extend(each)
    return {name: _state(each) for name, each in found.items()}


def _replaced_rules() -> dict[str, str]:
    """Those of torch's own ops all count, since a pass may put any of these into a graph."""
    return _rules(lambda name: not is_custom(name))


def of_graph(details: Any, *, is_autograd: bool) -> Stamp:
    """The user's code that is traced or lowered after torch has made its key."""
    graphs = [one for one in details.gm.modules() if isinstance(one, torch.fx.GraphModule)]
    calls = [(op, node) for one in graphs for node in one.graph.nodes for op in _custom_ops(node)]
    names, found = {op for op, _ in calls}, {}
    if is_autograd:
        found = {f"class {kind.__name__}": _state([kind]) for kind in _subclasses(details)}
        # A DTensor's trace takes this rank's slices, and torch's key may not hold the rank.
        used = [*map(type, details.example_inputs)]
        used += [node.target for one in graphs for node in one.graph.nodes]
        if any(str(getattr(one, "__module__", "")).startswith("torch.distributed") for one in used):
            found["torch.distributed"] = UNKNOWN
    elif calls:
        results = torch.utils._pytree.tree_leaves([node.meta.get("val") for _, node in calls])
        tensors = [one for one in results if isinstance(one, torch.Tensor)]
        shapes = [(t.shape, t.dtype, t.layout == torch.strided and t.stride()) for t in tensors]
        found["the shape of a custom op's result"] = digest(str(shapes))
        found |= _rules(names.__contains__)
    ops = of_ops(names, is_autograd=is_autograd)
    return {"ops": ops, "rules": _replaced_rules(), "graph": found}


def _subclasses(details: Any) -> list[type]:
    kinds = {type(value) for value in details.example_inputs}
    return [
        kind
        for kind in kinds
        if hasattr(kind, "__tensor_flatten__") and not kind.__module__.startswith("torch.")
    ]


def tracing(stamp: Stamp, details: Any) -> contextlib.AbstractContextManager[None]:
    """Adds to `stamp` what the user's code in it reads in a trace."""
    ops = [_definition(name.removeprefix(_OP), is_autograd=True) for name in stamp["ops"]]
    replaced = [each for op, each in rules.by_op().items() if not is_custom(_name(op))]
    return _observed([ops, replaced, _subclasses(details)], stamp.setdefault("reads", {}))


def lowering() -> contextlib.AbstractContextManager[None]:
    code = list(rules.lowerings().values())
    return _observed(code, read_by_lowerings) if code else contextlib.nullcontext()


@contextlib.contextmanager
def _observed(code: list[Any], found: dict[str, str]) -> Iterator[None]:
    """Adds to `found` the files, programs and variables that `code` reads."""
    from kernelcache._inputs.observe import observer
    from kernelcache._inputs.python.reachable import PythonInputs

    scanned, read = PythonInputs({"code": code}, by_file=False), Manifest()
    try:
        with observer.observe(read, scanned.scan):
            yield
    finally:
        found |= {" ".join(name): one.state or "absent" for name, one in read.inputs.items()}
        found |= dict.fromkeys(read.untracked, UNKNOWN)


def _read_now(name: str) -> str:
    kind, _, subject = name.partition(" ")
    return (kinds.KINDS[kind].read(subject) or "absent") if kind in kinds.KINDS else "not known"


def of_ops(names: Iterable[str], *, is_autograd: bool) -> dict[str, str]:
    found = {_OP + name: _definition(name, is_autograd=is_autograd) for name in names}
    return {name: one if isinstance(one, str) else _state(one) for name, one in found.items()}


def _definition(name: str, *, is_autograd: bool) -> list[Any] | str:
    """Its parts, or else its state. The kernel is called when the graph runs, so it is no input."""
    namespace, _, short = name.partition("::")
    packet = getattr(getattr(torch.ops, namespace), short, None)
    if packet is None:
        return "not defined"
    parts: list[Any] = []
    by_op = rules.by_op()
    for op in (getattr(packet, overload) for overload in packet.overloads()):
        parts += [str(op._schema), sorted(map(str, op.tags)), *by_op.get(op, ())]
        parts += filter(None, map(rules.users_part, op.py_kernels.values()))
        definition = custom_ops.OPDEFS.get(op.name())
        fake = simple_registry.singleton._data.get(op.name())
        fake = fake and fake.fake_impl.kernel
        parts.append(definition._abstract_fn if definition else fake and fake.func)
        if is_autograd:
            unread = ["CompositeImplicitAutograd", "Functionalize"] + ([] if fake else ["Meta"])
            unread += [] if definition else _TRACED_KEYS
            if any(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), k) for k in unread):
                return UNKNOWN
            if definition:
                parts += [definition._backward_fn, definition._setup_context_fn]
                parts.append(definition._vmap_fn)
                parts += [str(v) for k, v in vars(definition).items() if k.startswith("_autocast")]
                parts += filter(_is_users, definition._torch_dispatch_fns.values())
    return parts


def _is_users(function: Any) -> bool:
    return not str(getattr(function, "__module__", "")).startswith("torch.")


def _state(parts: list[Any]) -> str:
    inputs = Inputs()
    try:
        inputs.python("definition", parts)
        return inputs.as_key("").address.digest[-32:]
    except Exception:
        return UNKNOWN


def of_code(sources: Iterable[str]) -> Stamp:
    """What Inductor's generated code has from this host."""
    text = "".join(sources)
    has_cpp = "cpp_fused" in text or "async_compile.cpp" in text
    return ({"cpu": _cpu()} if has_cpp else {}) | (
        {"triton": _triton()} if "async_compile.triton(" in text else {}
    )


def _cpu() -> dict[str, str]:
    threads = "any" if config.cpp.dynamic_threads else str(torch.get_num_threads())
    return {"CPU features": str(cpu_vec_isa.pick_vec_isa()), "CPU threads": threads}


def _triton() -> dict[str, str]:
    inputs = Inputs()
    add_triton(inputs)
    return inputs.as_key("").readable()


def add_triton(inputs: Inputs) -> None:
    """Triton's settings and ptxas, whether or not Inductor has yet switched to torch's ptxas."""
    from kernelcache._adapters.triton import toolchain

    target = sys.modules["triton"].runtime.driver.active.get_current_target()
    if target.backend in toolchain.BACKENDS:
        found = toolchain.variables(target).items()
        settings = {name: value for name, value in found if not name.endswith("_PATH")}
        toolchain.add(inputs, target, settings, of_tuning=True)


def changes(stamp: Stamp, of_this_graph: Stamp, *, is_autograd: bool) -> str:
    """What is no longer as the stamp says, in the words of a reason."""
    for part, then in {"rules": {}, **stamp}.items():
        if part == "rules":
            now = of_this_graph[part] if part in of_this_graph else _replaced_rules()
        elif part == "ops":
            known = of_this_graph.get(part, {})
            others = [name.removeprefix(_OP) for name in then if name not in known]
            now = known | of_ops(others, is_autograd=is_autograd)
            now = {name: now[name] for name in then}
        elif part == "graph":
            now = of_this_graph.get(part, then)
        elif part == "reads":
            now = {name: _read_now(name) for name in then}
        else:
            now = _cpu() if part == "cpu" else _triton()
        if said := explain.explain(then, now):
            return said
    return ""


def unknown_in(stamp: Stamp, *, is_autograd: bool) -> str:
    """The name of an input whose state could not be read, if there is one.

    Inductor's graph has from a custom op only its rules and its result's shape, which stand apart.
    """
    parts = [found for part, found in stamp.items() if is_autograd or part != "ops"]
    return next((name for found in parts for name, state in found.items() if state == UNKNOWN), "")
