"""Uses FlashAttention's cache as its interface does, for a kernel that is quicker to compile."""

import cfg
import cutlass
import mathlib
from cutlass import cute
from flash_attn.cute.cache_utils import get_jit_cache
from on_host import FFI, run, vector  # noqa: F401


def make(captured):
    class Fill:
        __module__ = "flash_attn.cute.interface"

        @cute.jit
        def __call__(self, x: cute.Tensor, k: cutlass.Constexpr, times: cutlass.Float32 = 1.0):
            x[0] = times * (mathlib.scaled(k) * cfg.N * captured)

    cache = get_jit_cache("fill")

    def build(k=1):
        key = (repr(k),)
        if key not in cache:
            cache[key] = cute.compile(Fill(), vector(), k, 1.0, options=FFI)
        return cache[key]

    return build
