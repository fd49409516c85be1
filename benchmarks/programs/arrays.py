"""Everyday CuPy, which compiles each operation with NVRTC."""

import time

import cupy as cp

imported = time.time()
total = 0.0
for dtype in ("f4", "f8", "i4"):
    x = cp.arange(4096, dtype=dtype).reshape(64, 64)
    for y in (
        x * 2 + 1,
        cp.sqrt(x),
        cp.where(x > 5, x, 0),
        x.cumsum(0),
        x.var(1),
        x.argmax(0),
        x[x % 2 == 0],
    ):
        total += float(y.sum())
print("RESULT", imported, round(total, -3))
