"""A request as plain data, from which another process can ask for the same kernel."""

from __future__ import annotations

import json
import os
import re
from typing import Any

from tilelang import tvm

from kernelcache._adapters.tilelang import callbacks
from kernelcache._adapters.tilelang.request import DEVICE_FLAGS, Request, listed, plain
from kernelcache.adapter import Inputs, Uncacheable

_ABSOLUTE = re.compile(r"""(?:^|[\s"'<=,@])/[\w.-]+/""")
_ABSOLUTE_INCLUDE = re.compile(r"""#\s*include\s*["<]/""")


def describe(request: Request) -> dict[str, Any]:
    """JSON data from which `replay` asks for the same kernel. Raises Uncacheable.

    Paths in flags count from the working folder. Callbacks are named, and must be importable.
    """
    if request.pass_configs.get("tl.emit_line_directives"):
        raise Uncacheable("its code holds the paths of its source")
    graph = json.loads(tvm.ir.save_json(request.func))
    for node in graph["nodes"]:
        if node["type"] == "ir.SourceName":
            node["data"] = os.path.basename(node["data"])
        elif isinstance(node.get("data"), str) and _ABSOLUTE_INCLUDE.search(node["data"]):
            raise Uncacheable("it includes a header by an absolute path")
    configs, compile_flags = plain(request.pass_configs), _movable(request.compile_flags)
    if DEVICE_FLAGS in configs:
        configs[DEVICE_FLAGS] = _movable(configs[DEVICE_FLAGS])
    if _ABSOLUTE.search(json.dumps([configs, compile_flags])):
        raise Uncacheable("an option holds an absolute path")
    host = request.back_end.target_host
    return {
        "function": graph,
        "target": plain(request.back_end.target.export()),
        "target_host": None if host is None else plain(host.export()),
        "execution_backend": request.back_end.name,
        "out_idx": plain(request.out_idx),
        "pass_configs": configs,
        "compile_flags": compile_flags,
        "callbacks": callbacks.references(request),
    }


def _movable(compile_flags: Any) -> list[str]:
    # As one text, since a path may be the item after its option.
    text = Inputs.with_paths("\n".join(listed(compile_flags)), os.path.relpath)
    return text.split("\n") if text else []
