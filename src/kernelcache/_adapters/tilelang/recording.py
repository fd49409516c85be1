"""Asks for a recorded kernel again."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from tilelang import tvm

from kernelcache._adapters.tilelang import callbacks, kernels
from kernelcache._adapters.tilelang.request import Request, back_end_for
from kernelcache.adapter import FirstUse, compile_only_mode, settings


def replay(data: Mapping[str, Any], is_retargeted: bool = False) -> Any:
    """The kernel that `data` describes, through the cache. Only nvrtc needs a GPU."""
    FirstUse.install_now("tilelang")
    if is_retargeted and "arch" in data["target"]:
        data = {**data, "target": {**data["target"], "arch": settings().target}}
    back_end, _ = back_end_for(data)
    func = tvm.ir.load_json(json.dumps(data["function"]))
    options = data["out_idx"], dict(data["pass_configs"]), data["compile_flags"] or None
    with contextlib.ExitStack() as stack, compile_only_mode():
        for name, reference in data["callbacks"].items():
            stack.enter_context(callbacks.registered(name, reference))
        return kernels.kernel_for(Request(back_end, func, *options))
