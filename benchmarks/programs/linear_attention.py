"""Forward and backward of flash-linear-attention's gated delta rule and of four Liger kernels."""

import time

import torch
import torch.nn.functional as F
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.ops.gla import chunk_gla
from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction as Loss
from liger_kernel.ops.rms_norm import LigerRMSNormFunction as Norm
from liger_kernel.ops.swiglu import LigerSiLUMulFunction as Gate

imported = time.time()
torch.manual_seed(0)


def rand(*shape):
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16).requires_grad_()


q, k, v = (rand(2, 512, 4, 64) for _ in "qkv")
out, _ = chunk_gla(q, F.normalize(k, dim=-1), v, F.logsigmoid(rand(2, 512, 4, 64)))
with torch.no_grad():
    extra, _ = chunk_gated_delta_rule(
        q,
        F.normalize(k, dim=-1),
        v,
        F.logsigmoid(rand(2, 512, 4).float()),
        rand(2, 512, 4).sigmoid(),
    )
x = Norm.apply((out + extra).reshape(1024, 256), rand(256), 1e-6)
loss = Loss.apply(
    Gate.apply(x, rand(1024, 256)), rand(4096, 256), torch.randint(4096, (1024,), device="cuda")
)[0]
loss.backward()
print("RESULT", imported, round(loss.item()))
