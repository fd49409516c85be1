"""One back end's kernel, with a callback that counts its calls and marks the source."""

import os
import sys

import probe
import tilelang
import torch
import tvm_ffi
from tilelang_probe import HAS_GPU, C, clear_memory, compiles, for_cuda, gemm, scale

import kernelcache

backend, stage = sys.argv[1:]
options = C if backend == "c" else for_cuda(backend)
is_gemm = HAS_GPU and backend != "c"
if is_gemm:
    options |= {"out_idx": [2]}


class Marker:
    def __init__(self):
        self.calls = 0
        self.mark = "# marked" if backend == "cutedsl" else "// marked"

    def register(self):
        def postproc(code, target):
            self.calls += 1
            return f"{self.mark}\n{code}"

        kind = "cutedsl" if backend == "cutedsl" else "cuda"
        tvm_ffi.register_global_func(f"tilelang_callback_{kind}_postproc", postproc, override=True)


def is_right(kernel, variant):
    if is_gemm:
        a, b = torch.randn(2, 256, 256, device="cuda", dtype=torch.float16)
        return torch.allclose(kernel(a, b), a @ b, rtol=1e-2, atol=1e-1)
    if backend == "c":
        return kernel(torch.arange(8.0)).tolist() == [i * (2.0 + variant) for i in range(8)]
    return None


def step(name, variant=0):
    clear_memory()
    calls, before = marker.calls, len(compiles)
    func = gemm(block=64 << variant) if is_gemm else scale(2.0 + variant)
    try:
        kernel = tilelang.compile(func, **options)
    except kernelcache.CompileForbidden:
        steps[name] = "would compile"
        return None
    steps[name] = {
        "compiles": len(compiles) - before,
        "calls": marker.calls - calls,
        "marked": marker.mark in kernel.get_kernel_source(),
        "right": is_right(kernel, variant),
    }
    return kernel


marker, steps = Marker(), {}
marker.register()
if stage == "cold":
    fresh = step("first")
    hit = step("memory cleared")
    assert hit is not fresh
    assert hit.get_kernel_source() == fresh.get_kernel_source()
    assert hit.get_host_source() == fresh.get_host_source()
else:
    with kernelcache.no_compile():
        hit, other = step("new process"), step("again")
    if backend == "nvrtc":
        assert hit.adapter.kernels and hit.adapter.kernels is not other.adapter.kernels
    entries = os.environ["KERNELCACHE_DIR"] + "/entries-v1"
    os.rename(entries, "evicted")
    assert "main" in other.get_kernel_source() and other.get_host_source()
    if backend == "tvm_ffi":
        other.export_library("exported.so")
        assert tilelang.tvm.runtime.load_module("exported.so").get_function("main")
    os.rename("evicted", entries)
    kernelcache.configure(on_compile="allow" if HAS_GPU or backend == "c" else "error")
    with kernelcache.override(dir="elsewhere"):
        step("another folder")
    step("changed", 1)
probe.report(steps)
