"""A kernel as an artifact, and back. TileLang writes and opens its own files."""

from __future__ import annotations

import contextlib
from typing import Any

from tilelang.engine.param import dump_kernel_params, load_kernel_params
from tilelang.jit.adapter.base import CachedTextSource

from kernelcache._adapters.tilelang.request import Request
from kernelcache.adapter import (
    Artifact,
    Output,
)

DEVICE, HOST, _PARAMETERS = "device source", "host source", "parameters"


def pack(request: Request, kernel: Any, out: Output) -> None:
    out.add(DEVICE, kernel.get_kernel_source(kernel_only=True).encode())
    out.add(HOST, kernel.get_host_source().encode())
    out.add(_PARAMETERS, dump_kernel_params(kernel.params).encode())
    if request.backend == "cutedsl":
        request.cache._save_wrapper_kernel_code_to_disk(kernel, str(out.folder))
    request.cache._save_so_cubin_to_disk(kernel, str(out.folder))
    with contextlib.suppress(Exception):  # only `kernelcache show` would miss it
        out.meta["shared"] = {
            name.name_hint: int(function.attrs.get("dyn_shared_memory_buf", 0))
            for name, function in kernel.artifact.device_mod.functions.items()
        }


def unpack(request: Request, artifact: Artifact) -> Any:
    folder = artifact.unpack()
    kernel = request.cache._build_kernel(
        func=request.func,
        host_kernel_source=CachedTextSource(text=artifact[HOST].decode()),
        device_kernel_source=CachedTextSource(text=artifact[DEVICE].decode()),
        kernel_lib_path=f"{folder}/{request.cache.kernel_lib_path}",
        kernel_params=load_kernel_params(artifact[_PARAMETERS].decode()),
        backend_context=request.context,
        out_idx=request.out_idx,
        pass_configs=request.pass_configs,
        compile_flags=request.compile_flags,
    )
    # The files stay for as long as the kernel does, whatever becomes of the entry.
    vars(kernel.adapter)["_kernelcache_files"] = artifact
    request.cache._tag_kernel_cache_entry(kernel, artifact.header.address.digest, folder)
    return kernel
