"""Asks for the FlashAttention kernel that a job will need, with fake tensors and no GPU:

kernelcache run --compile-only --target sm_90a -- python examples/warmup.py
"""

import os

import torch
from flash_attn.cute import flash_attn_func
from torch._subclasses.fake_tensor import FakeTensorMode

# An H100's multiprocessors, which FlashAttention would otherwise ask the GPU for.
os.environ.setdefault("FLASH_ATTENTION_NUM_SMS", "132")


def attend(q, k, v):
    return flash_attn_func(q, k, v, causal=True, return_lse=True)[0]


if __name__ == "__main__":
    with FakeTensorMode():
        shape = (1, 256, 2, 64)  # batch, length, heads, head size
        attend(*(torch.empty(shape, dtype=torch.bfloat16, device="cuda") for _ in range(3)))
