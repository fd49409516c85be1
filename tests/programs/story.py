"""One kernel of each DSL that is named on the command line. With a GPU it reports their errors."""

import sys

import probe
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def error(ours, theirs):
    return ((ours - theirs).abs().max() / theirs.abs().max()).item() if DEVICE == "cuda" else 0


def cute():
    import cutlass
    import quack
    from quack.gemm_interface import gemm
    from quack.softmax import Softmax

    if DEVICE == "cpu":
        Softmax.compile(cutlass.Float32, cutlass.Float32, 512)
        return 0
    x = torch.randn(512, 512, device=DEVICE)
    a = x.bfloat16()
    product = gemm(a, a, tuned=False)
    return max(error(quack.softmax(x), x.softmax(-1)), error(product, a.float() @ a.float()))


def triton():
    import story_triton

    x = torch.randn(256, device=DEVICE)
    return error(story_triton.scaled(x), x * 3)


def tilelang():
    import story_tilelang

    x = torch.randn(256, device=DEVICE)
    kernel = story_tilelang.doubling(256)
    return error(kernel(x), x * 2) if DEVICE == "cuda" else 0


if __name__ == "__main__":
    probe.report({name: globals()[name]() for name in sys.argv[1:]})
