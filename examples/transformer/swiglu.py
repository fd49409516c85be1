"""`silu(gate) * up`, forward and backward, as autotuned Triton kernels."""

import torch
import triton
import triton.language as tl

CONFIGS = [triton.Config({"BLOCK": n}, num_warps=w) for n in (512, 2048) for w in (4, 8)]


@triton.autotune(CONFIGS, key=["n"])
@triton.jit
def forward(gate, up, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    g = tl.load(gate + at, at < n).to(tl.float32)
    u = tl.load(up + at, at < n).to(tl.float32)
    tl.store(out + at, g * tl.sigmoid(g) * u, at < n)


@triton.autotune(CONFIGS, key=["n"])
@triton.jit
def backward(gate, up, d_out, d_gate, d_up, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    g = tl.load(gate + at, at < n).to(tl.float32)
    u = tl.load(up + at, at < n).to(tl.float32)
    d = tl.load(d_out + at, at < n).to(tl.float32)
    s = tl.sigmoid(g)
    tl.store(d_gate + at, d * u * s * (1 + g * (1 - s)), at < n)
    tl.store(d_up + at, d * g * s, at < n)


def launch(kernel, *tensors):
    n = tensors[0].numel()
    kernel[lambda config: (triton.cdiv(n, config["BLOCK"]),)](*tensors, n)


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up):
        out = torch.empty_like(gate)
        launch(forward, gate, up, out)
        ctx.save_for_backward(gate, up)
        return out

    @staticmethod
    def backward(ctx, d_out):
        gate, up = ctx.saved_tensors
        d_gate, d_up = torch.empty_like(gate), torch.empty_like(up)
        launch(backward, gate, up, d_out.contiguous(), d_gate, d_up)
        return d_gate, d_up
