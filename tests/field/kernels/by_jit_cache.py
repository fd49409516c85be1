import cfg
import cutlass
import mathlib
from cutlass import cute
from on_host import FFI, run, vector  # noqa: F401

import kernelcache


def make(captured):
    @cute.jit
    def fill(x: cute.Tensor, k: cutlass.Constexpr, times: cutlass.Float32 = 1.0):
        x[0] = times * (mathlib.scaled(k) * cfg.N * captured)

    @kernelcache.jit_cache
    def build(k=1):
        return cute.compile(fill, vector(), k, 1.0, options=FFI)

    return build
