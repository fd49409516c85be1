"""FlashAttention 4 as shipped. With a GPU it reports its errors, and otherwise only compiles."""

import contextlib
import os
import sys
import time

import probe
import torch
from cutlass import cute
from flash_attn.cute.interface import _flash_attn_bwd, _flash_attn_fwd
from torch._subclasses.fake_tensor import FakeTensorMode

GAIN, WINDOW = (int(os.environb.get(name, b"0")) for name in (b"GAIN", b"WINDOW"))


@cute.jit
def score_mod(score, batch, head, q_idx, kv_idx, seqlen_info, aux_tensors):
    return score * GAIN


@cute.jit
def mask_mod(batch, head, q_idx, kv_idx, seqlen_info, aux_tensors):
    return kv_idx < WINDOW


def reference(q, k, v):
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float()) * 64**-0.5 * (GAIN or 1)
    scores = scores.masked_fill(torch.arange(256, device="cuda") >= (WINDOW or 256), -torch.inf)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v.float())


has_gpu = torch.cuda.is_available()
mods = ({"score_mod": score_mod} if GAIN else {}) | ({"mask_mod": mask_mod} if WINDOW else {})
with contextlib.nullcontext() if has_gpu else FakeTensorMode():
    make = torch.randn if has_gpu else torch.empty
    q, k, v = (make(1, 256, 2, 64, dtype=torch.bfloat16, device="cuda") for _ in range(3))
    started = time.perf_counter()
    out, lse, *_ = _flash_attn_fwd(q, k, v, return_lse=True, **mods)
    seconds = time.perf_counter() - started
    results = [out]
    if "backward" in sys.argv:
        results.append(_flash_attn_bwd(q, k, v, out, torch.ones_like(out), lse)[2])
errors = []
if has_gpu:
    expected = reference(q, k, v.requires_grad_())
    for ours, theirs in zip(
        results, (expected, *torch.autograd.grad(expected.sum(), v)), strict=False
    ):
        errors.append(((ours - theirs).abs().max() / theirs.abs().max()).item())
probe.report({"errors": errors, "seconds": seconds})
