"""Whether a traced function shows a way to wait for another rank. In doubt it does."""

from __future__ import annotations

from typing import Any

from tilelang import tvm

# The kinds of effect, by TVM's numbers, of an operation that only computes.
_PURE = (0, 1)
_LOCAL = ("tl.tileop.", "tl.launch_thread_idx", "tirx.tvm_storage_sync")


def why_may_wait(func: Any) -> str:
    if "pragma_import_c" in func.script():
        return "it imports source code"
    found: list[str] = []
    tvm.tirx.stmt_functor.post_order_visit(func.body, lambda node: found.append(_objection(node)))
    return next(filter(None, found), "")


def _objection(node: Any) -> str:
    if isinstance(node, tvm.tirx.While):
        return "it has a loop that may spin on a flag"
    if not isinstance(node, tvm.tirx.Call):
        return ""
    if not isinstance(node.op, tvm.ir.Op):
        return "it calls another function"
    name, effect = str(node.op.name), node.op.get_attr("TCallEffectKind")
    is_pure = effect is not None and int(effect) in _PURE and not name.startswith("tirx.call_")
    makes_pointer = name == "tirx.reinterpret" and str(node.dtype) == "handle"
    return "" if (is_pure or name.startswith(_LOCAL)) and not makes_pointer else f"it has {name}"
