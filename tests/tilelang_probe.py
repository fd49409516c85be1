"""Imported by the TileLang tests' programs: counts at the compiler, and has kernels to compile."""

import functools
import os

import probe
import tilelang
import tilelang.language as T
import torch
from tilelang.cache import _dispatch_map

HAS_GPU = os.path.exists("/dev/nvidiactl")
C = {"target": "c", "execution_backend": "cython", "out_idx": [1]}
compiles = []
_compile = tilelang.JITKernel._compile_and_create_adapter


@functools.wraps(_compile)
def _counting(*args, **kwargs):
    probe.compiled()
    compiles.append(os.getpid())
    return _compile(*args, **kwargs)


_counting._kernelcache_hook = _compile  # so that counting is no monkeypatch
tilelang.JITKernel._compile_and_create_adapter = _counting
tilelang.set_log_level("ERROR")


def for_cuda(backend="tvm_ffi"):
    kind = "cutedsl" if backend == "cutedsl" else "cuda"
    target = kind if HAS_GPU and torch.cuda.is_available() else {"kind": kind, "arch": "sm_90a"}
    return {"target": target, "execution_backend": backend, "out_idx": [1]}


def clear_memory():
    for cache in _dispatch_map.values():
        cache._memory_cache.clear()


def scale(factor=2.0, n=8):
    @T.prim_func
    def main(A: T.Tensor((n,), "float32"), B: T.Tensor((n,), "float32")):
        with T.Kernel(n // 4) as block:
            for i in T.serial(4):
                B[block * 4 + i] = A[block * 4 + i] * factor

    return main


def calling(source):
    """A kernel that applies the function `change`, which `source` must define."""

    @T.prim_func
    def main(A: T.Tensor((8,), "float32"), B: T.Tensor((8,), "float32")):
        with T.Kernel(1):
            T.import_source(f"{source}\n")  # TileLang 0.1.12 does not end the line
            for i in T.serial(8):
                B[i] = T.call_extern("float32", "change", A[i])

    return main


def gemm(n=256, block=64):
    @T.prim_func
    def main(
        A: T.Tensor((n, n), "float16"),
        B: T.Tensor((n, n), "float16"),
        C: T.Tensor((n, n), "float16"),
    ):
        with T.Kernel(n // block, n // block, threads=128) as (x, y):
            a = T.alloc_shared((block, 32), "float16")
            b = T.alloc_shared((32, block), "float16")
            c = T.alloc_fragment((block, block), "float32")
            T.clear(c)
            for k in T.Pipelined(n // 32, num_stages=2):
                T.copy(A[y * block, k * 32], a)
                T.copy(B[k * 32, x * block], b)
                T.gemm(a, b, c)
            T.copy(c, C[y * block, x * block])

    return main


def on_cpu(func, **options):
    """Compiles for the C target, and returns what the kernel makes of 1."""
    return tilelang.compile(func, **C, **options)(torch.ones(8))[0].item()
