"""Imported by the tests' programs: what vLLM's engine sets up around a model."""

import contextlib

import torch
from vllm.config import CompilationMode, CUDAGraphMode, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context


@contextlib.contextmanager
def serving(*, piecewise, rank=0):
    """`piecewise` selects the back end that GPUs use. The CPU's platform has turned it off."""
    config = VllmConfig()
    config.parallel_config.rank = rank
    if piecewise:
        options = config.compilation_config
        options.mode, options.backend = CompilationMode.VLLM_COMPILE, "inductor"
        options.splitting_ops, options.cudagraph_mode = ["toy::attention"], CUDAGraphMode.NONE
        options.ir_enable_torch_wrap, options.compile_sizes = True, []
    with set_current_vllm_config(config), set_forward_context(None, config), torch.no_grad():
        yield config
