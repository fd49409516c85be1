"""A CUDA extension that torch builds with ninja and nvcc on first use."""

import time

import torch
from torch.utils.cpp_extension import load_inline

imported = time.time()
CUDA = """
__global__ void twice_kernel(float* x, int n) {
  int i = blockIdx.x * 256 + threadIdx.x;
  if (i < n) x[i] *= 2;
}
void twice(torch::Tensor x) {
  twice_kernel<<<(x.numel() + 255) / 256, 256>>>(x.data_ptr<float>(), x.numel());
}
"""
module = load_inline("twice", "void twice(torch::Tensor x);", CUDA, functions=["twice"])
x = torch.ones(1000, device="cuda")
module.twice(x)
print("RESULT", imported, x.sum().item())
