"""A kernel as payloads, and back. TileLang writes and opens its own files, in private folders."""

from __future__ import annotations

import os
import shutil
import tempfile
from multiprocessing.util import Finalize
from typing import Any

from tilelang.engine.param import dump_kernel_params, load_kernel_params
from tilelang.jit.adapter.base import CachedTextSource

from kernelcache._adapters.tilelang.request import Request
from kernelcache._core.entry import Entry
from kernelcache._runtime.memory_file import memory_file

CODEC = "tilelang"
DEVICE, HOST, _PARAMETERS = "device source", "host source", "parameters"
_FOLDER = "kernelcache-tilelang-"


def pack(request: Request, kernel: Any) -> dict[str, bytes]:
    cache = request.cache
    payloads = {
        DEVICE: kernel.get_kernel_source(kernel_only=True).encode(),
        HOST: kernel.get_host_source().encode(),
        _PARAMETERS: dump_kernel_params(kernel.params).encode(),
    }
    with tempfile.TemporaryDirectory(prefix=_FOLDER) as folder:
        if request.backend == "cutedsl":
            cache._save_wrapper_kernel_code_to_disk(kernel, folder)
        cache._save_so_cubin_to_disk(kernel, folder)
        for name in _files(request):
            with open(f"{folder}/{name}", "rb") as file:
                payloads[name] = file.read()
    return payloads


def _files(request: Request) -> list[str]:
    cache = request.cache
    return [name for name in cache._get_required_files("") if name != cache.params_path]


def unpack(request: Request, entry: Entry) -> Any:
    """The files stay for as long as the kernel does, whatever becomes of the entry."""
    folder = tempfile.mkdtemp(prefix=_FOLDER)
    descriptors: list[int] = []
    try:
        for name in _files(request):
            descriptors += _write(f"{folder}/{name}", entry.payload(name))
        kernel = request.cache._build_kernel(
            func=request.func,
            host_kernel_source=CachedTextSource(text=entry.payload(HOST).decode()),
            device_kernel_source=CachedTextSource(text=entry.payload(DEVICE).decode()),
            kernel_lib_path=f"{folder}/{request.cache.kernel_lib_path}",
            kernel_params=load_kernel_params(entry.payload(_PARAMETERS).decode()),
            backend_context=request.context,
            out_idx=request.out_idx,
            pass_configs=request.pass_configs,
            compile_flags=request.compile_flags,
        )
    except BaseException:
        _remove(folder, descriptors)
        raise
    # Unlike weakref's, this one also runs in a pool's workers, and never in a forked child.
    Finalize(kernel.adapter, _remove, (folder, descriptors), exitpriority=0)
    request.cache._tag_kernel_cache_entry(kernel, entry.header.address.digest, folder)
    return kernel


def _write(path: str, data: bytes) -> list[int]:
    """Returns the descriptors that must stay open."""
    if not (path.endswith(".so") and os.statvfs(os.path.dirname(path)).f_flag & os.ST_NOEXEC):
        with open(path, "xb") as file:
            file.write(data)
        return []
    descriptor = memory_file()
    with open(descriptor, "wb", closefd=False) as file:
        file.write(data)
    os.symlink(f"/proc/self/fd/{descriptor}", path)
    return [descriptor]


def _remove(folder: str, descriptors: list[int]) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    for descriptor in descriptors:
        os.close(descriptor)
