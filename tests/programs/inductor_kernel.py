"""Tunes one of Inductor's Triton kernels, with no GPU.

Only the GPU's part is stood in for: loading a binary, timing it and launching it.
"""

import contextlib
import os
import pickle
import sys
from pathlib import Path

import graph_probe
import torch
import triton_probe
from torch._dynamo import device_interface
from torch._inductor import codecache
from torch._inductor.runtime import triton_heuristics as heuristics

SOURCE = """
import triton
import triton.language as tl
from torch._inductor.runtime import triton_heuristics
from torch._inductor.runtime.hints import DeviceProperties

GPU = dict(type="cuda", index=0, multi_processor_count=132, cc=90, major=9, warp_size=32)
GPU |= dict(regs_per_multiprocessor=65536, max_threads_per_multi_processor=2048)
GPU |= dict(max_threads_per_block=1024)

@triton_heuristics.pointwise(
    size_hints={"x": 65536},
    filename=__file__,
    triton_meta={
        "signature": {"out": "*fp32", "xnumel": "i32", "XBLOCK": "constexpr"},
        "device": DeviceProperties(**{name: GPU.get(name) for name in DeviceProperties._fields}),
        "constants": {},
        "configs": [{}],
    },
    inductor_meta={
        "kernel_name": "triton_fill", "grid_type": "Grid1D", "coordinate_descent_tuning": %r
    },
)
@triton.jit
def triton_fill(out, xnumel, XBLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, XBLOCK), 1.0)
""" % (sys.argv[1] == "descent")


class Launcher:
    n_regs = n_spills = shared = 0
    store_cubin, cache_hash = False, "hash"

    def __init__(self, result):
        self.config = result.config

    def __call__(self, *args, **kwargs):
        return self.config.kwargs["XBLOCK"]


def bench(self, launcher, *args, **kwargs):
    graph_probe.counts["benchmarks"] += 1
    return 1.0 + abs(launcher() - int(os.environ["FASTEST"]))


triton_probe.no_gpu()
heuristics.triton_helpers.set_driver_to_gpu = lambda: None
heuristics.CachingAutotuner.bench = bench
heuristics.StaticTritonCompileResult.make_launcher = lambda self: Launcher(self)
heuristics.TritonCompileResult.make_launcher = lambda self: Launcher(self)
device_interface.DeviceGuard = lambda *args: contextlib.nullcontext()
device_interface.CudaInterface.synchronize = staticmethod(lambda *args: None)
device_interface.CudaInterface.current_device = staticmethod(lambda: 0)
graph_probe.count_inductor()


def load():
    return codecache.PyCodeCache.load(SOURCE).triton_fill


if os.path.exists(sys.argv[1]):  # as after a hit in the graph cache
    future = codecache.StaticAutotunerFuture(pickle.loads(Path(sys.argv[1]).read_bytes()))
    future.reload_kernel_from_src = load
    kernel = future.result()
else:
    torch._inductor.runtime.compile_tasks._set_triton_ptxas_path()  # as AsyncCompile does
    (kernel := load()).precompile()
    held = kernel.prepare_for_pickle()
    Path(sys.argv[1]).write_bytes(pickle.dumps(kernel))
    kernel.restore_after_unpickle(held)
graph_probe.report([kernel.run(None, 1, stream=0) for _ in range(2)])
