"""A request as plain data, from which another process can ask for the same kernel."""

from __future__ import annotations

import json
import os
from typing import Any

from tilelang import tvm

from kernelcache._adapters.tilelang import callbacks
from kernelcache._adapters.tilelang.request import DEVICE_FLAGS, Request, listed, plain
from kernelcache._inputs.programs import flags
from kernelcache._model.errors import Unencodable
from kernelcache._model.patterns import pattern

_ABSOLUTE = pattern(r"""(?:^|[\s"'<=,@])/[\w.-]+/""")
_ABSOLUTE_INCLUDE = pattern(r"""#\s*include\s*["<]/""")


def describe(request: Request) -> dict[str, Any]:
    """JSON data from which `replay` asks for the same kernel. Raises Unencodable.

    Paths in flags count from the working folder. Callbacks are named, and must be importable.
    """
    if request.pass_configs.get("tl.emit_line_directives"):
        raise Unencodable("its code holds the paths of its source")
    graph = json.loads(tvm.ir.save_json(request.func))
    for node in graph["nodes"]:
        if node["type"] == "ir.SourceName":
            node["data"] = os.path.basename(node["data"])
        elif isinstance(node.get("data"), str) and _ABSOLUTE_INCLUDE.search(node["data"]):
            raise Unencodable("it includes a header by an absolute path")
    configs, compile_flags = plain(request.pass_configs), _movable(request.compile_flags)
    if DEVICE_FLAGS in configs:
        configs[DEVICE_FLAGS] = _movable(configs[DEVICE_FLAGS])
    if _ABSOLUTE.search(json.dumps([configs, compile_flags])):
        raise Unencodable("an option holds an absolute path")
    return {
        "function": graph,
        "target": plain(request.context.target.export()),
        "target_host": plain(request.context.target_host.export()),
        "execution_backend": request.backend,
        "out_idx": plain(request.out_idx),
        "pass_configs": configs,
        "compile_flags": compile_flags,
        "callbacks": callbacks.references(request),
    }


def _movable(compile_flags: Any) -> list[str]:
    # As one text, since a path may be the item after its option.
    text = flags.with_paths("\n".join(listed(compile_flags)), os.path.relpath)
    return text.split("\n") if text else []
