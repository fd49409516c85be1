"""Triton kernels to tune. `label` only tells one tuning from another."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["label"])
def matmul(a, b, c, size, label, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    columns = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, size, BK):
        inner = start + tl.arange(0, BK)
        left = tl.load(a + rows * size + inner[None, :])
        total = tl.dot(left, tl.load(b + inner[:, None] * size + columns), total)
    tl.store(c + rows * size + columns, total.to(tl.float16))


@triton.jit(do_not_specialize=["label"])
def softmax(x, y, label, WIDTH: tl.constexpr, ROWS: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    places = rows * WIDTH + tl.arange(0, WIDTH)[None, :]
    values = tl.load(x + places)
    powers = tl.exp(values - tl.max(values, 1, keep_dims=True))
    tl.store(y + places, powers / tl.sum(powers, 1, keep_dims=True))
