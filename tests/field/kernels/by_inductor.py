import cfg
import graph_probe
import mathlib
import torch

graph_probe.count_inductor()
torch._dynamo.config.recompile_limit = 100


def make(captured):
    def build(k=1):
        number = mathlib.scaled(k) * cfg.N * captured

        def fill(x):
            return torch.addmm(x, x, x[:2], beta=0, alpha=number)  # which needs no C++ kernel

        x = torch.ones(mathlib.scaled(k), 2)
        return torch.compile(fill, dynamic=False)(x)

    return build


def run(result):
    return int(result[0, 0]) // 2
