import cfg
import mathlib
import tilelang
import tilelang.language as T
from tilelang_probe import C


def make(captured):
    def build(k=1):
        n = k if type(k) is int else 1

        @T.prim_func
        def fill(x: T.Tensor((n,), "int32")):
            with T.Kernel(1):
                x[0] = mathlib.scaled(k) * cfg.N * captured

        return tilelang.compile(fill, **C | {"out_idx": [0]})

    return build


def run(kernel):
    return kernel()[0].item()
