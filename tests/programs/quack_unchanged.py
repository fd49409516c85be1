"""quack's own operations, in a program that knows nothing of us. Needs a GPU."""

import sys
import time

import probe
import quack
import torch
from quack.gemm_interface import gemm
from torch.nn import functional

torch.manual_seed(0)
x = torch.randn(256, 1024, device="cuda", requires_grad=True)
w = torch.randn(1024, device="cuda", requires_grad=True)
target = torch.randint(1024, (256,), device="cuda")
a, b = (torch.randn(512, 512, device="cuda", dtype=torch.bfloat16) / 8 for _ in range(2))


def gradient(norm):
    return torch.autograd.grad((norm() * x.detach()).sum(), w)[0]


CASES = {
    "softmax": (lambda: quack.softmax(x), lambda: x.softmax(-1)),
    "rmsnorm": (lambda: quack.rmsnorm(x, w), lambda: functional.rms_norm(x, (1024,), w, 1e-6)),
    "rmsnorm backward": tuple(
        lambda norm=norm: gradient(norm)
        for norm in (lambda: quack.rmsnorm(x, w), lambda: functional.rms_norm(x, (1024,), w, 1e-6))
    ),
    "cross-entropy": (
        lambda: quack.cross_entropy(x, target, reduction="none"),
        lambda: functional.cross_entropy(x, target, reduction="none"),
    ),
    "gemm": (lambda: gemm(a, b, tuned=False), lambda: a.float() @ b.float()),
}
if "tuned" in sys.argv:
    CASES["tuned gemm"] = (lambda: gemm(a, b), lambda: a.float() @ b.float())

results = {}
for name, (ours, reference) in CASES.items():
    expected = reference()
    torch.cuda.synchronize()
    started = time.perf_counter()
    actual = ours()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - started
    error = ((actual - expected).abs().max() / expected.abs().max()).item()
    results[name] = {"error": error, "seconds": seconds}
probe.report(results)
