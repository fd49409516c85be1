import torch
import triton
import triton.language as tl


@triton.jit
def identity(x):
    return x


@triton.heuristics({"BLOCK": lambda args: 256})
@triton.jit
def scale(x, out, n, NAME: tl.constexpr, TYPE: tl.constexpr, F: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    # The string must not come back from a recording as the dtype of that name.
    factor: tl.constexpr = 3 if NAME == "fp32" else 0
    tl.store(out + at, F(tl.load(x + at, at < n).to(TYPE)) * factor, at < n)


def scaled(x):
    out = torch.empty_like(x)
    scale[(1,)](x, out, len(x), "fp32", tl.float32, identity, num_warps=2)
    return out
