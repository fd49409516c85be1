import threading

import cfg
import graph_probe
import mathlib
import torch
import vllm_probe
from vllm.compilation.decorators import support_torch_compile

graph_probe.count_inductor()
_lock = threading.Lock()  # vLLM's current config is a global


@support_torch_compile
class Fill(torch.nn.Module):
    def __init__(self, *, n, captured):
        super().__init__()
        self.n, self.captured, self.ones = n, captured, torch.ones(2, 2)

    def forward(self, x: torch.Tensor):
        number = self.n * cfg.N * self.captured
        return torch.addmm(x, x, self.ones, beta=0, alpha=number)  # which needs no C++ kernel


def make(captured):
    def build(k=1):
        with _lock, vllm_probe.serving(piecewise=True):
            return Fill(n=mathlib.scaled(k), captured=captured)(torch.ones(4, 2))

    return build


def run(result):
    return int(result[0, 0]) // 2
