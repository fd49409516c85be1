"""Compiles a CuTe function in one process, and loads it in a second. It needs no GPU."""

import os
import subprocess
import sys
import tempfile
import time

import cutlass
import numpy
import tvm_ffi  # noqa: F401  (before the clock starts, since no cache shortens an import)
from cutlass import cute

import kernelcache

SIZE = 2000


@kernelcache.jit_cache
def compile_scale(factor):
    @cute.jit
    def scale(x: cute.Tensor):
        # Unrolled, so that the compiler has as much to do as for a real kernel.
        for i in cutlass.range_constexpr(SIZE):
            x[i] = x[i] * factor

    on_the_host = cutlass.AddressSpace.generic
    x = cute.runtime.make_fake_compact_tensor(cutlass.Float32, (SIZE,), memspace=on_the_host)
    return cute.compile(scale, x, options="--enable-tvm-ffi")


def one_process(label):
    started = time.perf_counter()
    scale = compile_scale(3)
    elapsed = time.perf_counter() - started
    x = numpy.full(SIZE, 14, dtype=numpy.float32)
    scale(x)
    assert (x == 42).all()
    compiles = compile_scale.cache_info().misses
    print(f"{label}: ready in {elapsed * 1e3:5.0f} ms, compiles: {compiles}, 14 x 3 = {x[0]:.0f}")


if __name__ == "__main__":
    if sys.argv[1:]:
        one_process(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as empty:
            for label in ("cold", "warm"):
                environment = {**os.environ, "KERNELCACHE_DIR": empty}
                subprocess.run([sys.executable, __file__, label], env=environment, check=True)
