import re

import cfg
import mathlib
from triton_probe import Pointer, no_gpu, tl, triton

no_gpu()


@triton.constexpr_function
def scaled(k):
    return vars(mathlib)["scaled"](k)  # Triton refuses a plain function that is named outright


def make(captured):
    captured = tl.constexpr(captured)

    @triton.jit
    def fill(out, k: tl.constexpr):
        tl.store(out, scaled(k) * cfg.N * captured)

    def build(k=1):
        fill.device_caches.clear()  # Triton's own memory takes 1 for 1.0
        return fill.warmup(Pointer(tl.int32), k, grid=(1,))

    return build


def run(kernel):
    """Only a GPU can launch it, so this reads the number that it stores."""
    return int(re.search(r"mov.b32\s+%r\d+, (\d+);", kernel.asm["ptx"])[1])
