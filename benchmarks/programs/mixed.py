"""Two ranks, each with quack, Triton, torch.compile, a CUDA extension, CuPy and JAX."""

import os
import time

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
import cupy
import jax
import quack
import torch
from liger_kernel.ops.swiglu import LigerSiLUMulFunction as Gate
from quack.linear import linear_func
from torch import distributed
from torch.utils.cpp_extension import load_inline

imported = time.time()
CUDA = """
__global__ void halve_kernel(float* x) { x[blockIdx.x * 256 + threadIdx.x] /= 2; }
void halve(torch::Tensor x) { halve_kernel<<<x.numel() / 256, 256>>>(x.data_ptr<float>()); }
"""
distributed.init_process_group("gloo")
extension = load_inline("halve", "void halve(torch::Tensor x);", CUDA, functions=["halve"])
torch.manual_seed(distributed.get_rank())
x, weight = torch.randn(2, 512, 512, device="cuda", dtype=torch.bfloat16)
x = linear_func(quack.rmsnorm(x, torch.ones(512, device="cuda")), weight / 23, tuned=False)
x = torch.compile(lambda x: x.float().sin() + x.float().mean(-1, keepdim=True))(Gate.apply(x, x))
extension.halve(x := quack.softmax(x))
rows = cupy.sqrt(cupy.from_dlpack(x)).cumsum(1).get()
total = torch.tensor(float(jax.jit(lambda a: jax.nn.gelu(a @ a.T / 64).mean())(rows)))
distributed.all_reduce(total)
if distributed.get_rank() == 0:
    print("RESULT", imported, round(total.item()))
distributed.destroy_process_group()
