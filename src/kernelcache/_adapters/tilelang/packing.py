"""A kernel as an artifact, and back. TileLang writes and opens its own files."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from tilelang.cache.kernel_cache import KernelCache
from tilelang.engine.lower import extrac_params
from tilelang.jit.adapter.base import CachedTextSource

from kernelcache._adapters.tilelang.request import Request
from kernelcache.adapter import Artifact, Miss, Output, setting, tolerated, wrap, write_file

DEVICE, HOST = "device source", "host source"

_is_packing: ContextVar[bool] = ContextVar("is_packing", default=False)


def install() -> None:
    """Up to 0.1.13, TileLang renames each file from a folder that may be absent or on another disk.

    Nobody else reads the folder that we give it, so there it may write in place.
    """
    wrap(KernelCache, "_safe_write_file", _write_file)
    wrap(KernelCache, "_safe_write_executable", _write_executable)


def _write_file(original: Any, path: str, mode: str, operation: Any) -> None:
    if _is_packing.get():
        with open(path, mode) as file:
            operation(file)
    else:
        original(path, mode, operation)


def _write_executable(original: Any, executable: Any, path: str, export_kwargs: Any = None) -> None:
    if _is_packing.get():
        executable.export_library(path, **export_kwargs or {})
    else:
        original(executable, path, export_kwargs)


def pack(request: Request, kernel: Any, out: Output) -> None:
    out.add(DEVICE, kernel.get_kernel_source(kernel_only=True).encode())
    out.add(HOST, kernel.get_host_source().encode())
    with setting(_is_packing, True):
        if request.back_end.name == "cutedsl":
            request.back_end.cache._save_wrapper_kernel_code_to_disk(kernel, str(out.folder))
        request.back_end.cache._save_so_cubin_to_disk(kernel, str(out.folder))
    with tolerated("read a TileLang kernel's shared memory, for `kernelcache show`"):
        out.meta["shared"] = {
            name.name_hint: int((function.attrs or {}).get("dyn_shared_memory_buf", 0))
            for name, function in kernel.artifact.device_mod.functions.items()
        }


def unpack(request: Request, artifact: Artifact) -> Any:
    folder = artifact.unpack()
    kernel = request.back_end.cache._build_kernel(
        func=request.func,
        host_kernel_source=CachedTextSource(text=artifact[HOST].decode()),
        device_kernel_source=CachedTextSource(text=artifact[DEVICE].decode()),
        kernel_lib_path=f"{folder}/{request.back_end.cache.kernel_lib_path}",
        kernel_params=extrac_params(request.func),
        out_idx=request.out_idx,
        pass_configs=request.pass_configs,
        compile_flags=request.compile_flags,
        **request.back_end.own_keywords(),
    )
    if kernel is None:
        raise Miss("this TileLang cannot load a kernel that has no parameters")
    if request.back_end.name == "tvm_ffi" and request.back_end.context is None:
        # Up to 0.1.13, only a kernel that was just compiled can export itself.
        name = request.back_end.cache.kernel_lib_path
        kernel.export_library = lambda kernel_file: write_file(kernel_file, artifact[name], 0o777)
    # The files stay for as long as the kernel does, whatever becomes of the entry.
    vars(kernel.adapter)["_kernelcache_files"] = artifact
    request.back_end.cache._tag_kernel_cache_entry(kernel, artifact.header.address.digest, folder)
    return kernel
