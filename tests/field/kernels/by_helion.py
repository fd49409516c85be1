import re
import threading

import cfg
import helion
import helion.language as hl
import mathlib
import probe
import torch
from triton_probe import no_gpu, no_launches, triton

no_gpu()
no_launches()
triton.compiler.CompiledKernel.run = lambda self, *_: setattr(
    threading.current_thread(), "launched", self
)
# Timing needs a GPU. A search counts as a compile, and its winner is the last candidate.
helion.autotuner.FiniteSearch.autotune = lambda self: probe.compiled() or self.configs[-1]


def fill(out, k: hl.constexpr, captured: hl.constexpr):  # Helion allows no closure
    n = hl.specialize(cfg.N)
    for tile in hl.tile(out.size(0)):
        out[tile] = mathlib.scaled(k) * n * captured


def make(captured):
    def build(k=1):
        configs = [helion.Config(block_sizes=[size]) for size in (32, 64)]
        helion.kernel(fill, configs=configs)(torch.zeros(256, dtype=torch.int32), k, captured)
        return threading.current_thread().launched

    return build


def run(kernel):
    """Only a GPU can launch it, so this reads the number that it stores."""
    assert "tensor<64xi32>" in kernel.asm["ttir"]
    return int(re.search(r"dense<(\d+)> : tensor<64xi32>", kernel.asm["ttir"])[1])
