"""quack's real kernels under `jit_cache`, as a program. With a GPU it checks their numbers."""

import importlib

import cutlass
import probe
import torch
from quack.rounding import RoundingMode

import kernelcache

softmax, rmsnorm, cross_entropy, gemm = (
    importlib.import_module(f"quack.{name}")
    for name in ("softmax", "rmsnorm", "cross_entropy", "gemm")
)
PLACES = [
    (softmax.Softmax, "compile"),
    (rmsnorm, "_compile_rmsnorm_fwd"),
    (cross_entropy.CrossEntropy, "compile"),
    (gemm, "_compile_gemm"),
]
for owner, name in PLACES:
    cached = kernelcache.jit_cache(getattr(owner, name).__wrapped__)
    setattr(owner, name, staticmethod(cached) if isinstance(owner, type) else cached)


def compile_all():
    half, full = cutlass.BFloat16, cutlass.Float32
    softmax.Softmax.compile(half, half, 1024)
    rmsnorm._compile_rmsnorm_fwd(
        half, half, None, full, None, None, 1024, False, False, False, False
    )
    cross_entropy.CrossEntropy.compile(half, cutlass.Int64, None, 1024, False, False, None, 1)
    gemm._compile_gemm(
        *(half, half, half, None, "k", "k", "n", None, (128, 128), (1, 1, 1), False, True, False),
        *(None, None, 0, 0, 0, False, (), False, False, False, False, False, (9, 0)),
        *(RoundingMode.RN, 0, None),
    )


def errors():
    torch.manual_seed(0)
    x, w = torch.randn(256, 1024, device="cuda"), torch.randn(1024, device="cuda")
    target = torch.randint(1024, (256,), device="cuda")
    a, b = (torch.randn(1, 256, 512, device="cuda", dtype=torch.bfloat16) / 8 for _ in range(2))
    product = torch.empty(1, 256, 256, device="cuda", dtype=torch.bfloat16)
    gemm.gemm(a, b, product, None, None, 128, 128, 1, 1)
    functional = torch.nn.functional
    pairs = [
        (softmax.softmax(x), x.softmax(-1)),
        (rmsnorm.rmsnorm(x, w), functional.rms_norm(x, (1024,), w, 1e-6)),
        (
            cross_entropy.cross_entropy(x, target, reduction="none"),
            functional.cross_entropy(x, target, reduction="none"),
        ),
        (product.float(), a.float() @ b.float().mT),
    ]
    return [((ours - theirs).abs().max() / theirs.abs().max()).item() for ours, theirs in pairs]


probe.report(errors() if torch.cuda.is_available() else compile_all())
