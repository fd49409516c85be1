"""With COUNT_COMPILES set, each compiler of a benchmarked job writes a line for each run."""

import functools
import os

# A module, the function in it, and what a call counts as.
COUNTED = (
    ("triton.backends.nvidia.compiler", "CUDABackend.make_cubin", "Triton"),
    ("triton.runtime.autotuner", "Autotuner._bench", "benchmark"),
    ("torch._inductor.graph", "GraphLowering.compile_to_module", "Inductor"),
    ("torch._inductor.runtime.benchmarking", "benchmarker.benchmark_gpu", "benchmark"),
    ("torch.utils.cpp_extension", "_run_ninja_build", "ninja"),
    ("cupy.cuda.compiler", "_NVRTCProgram.compile", "NVRTC"),
    ("jax._src.compiler", "backend_compile_and_load", "XLA"),
)


def count(path, kind, module):
    *above, name = path.split(".")
    owner = functools.reduce(getattr, above, module)
    original = getattr(owner, name)

    @functools.wraps(original)
    def counted(*args, **kwargs):
        os.write(2, f"\n@count {kind}\n".encode())
        return original(*args, **kwargs)

    setattr(owner, name, counted)


if os.environ.get("COUNT_COMPILES"):
    import probe  # which counts CuTe DSL's

    probe.COUNTERS |= {module: functools.partial(count, *rest) for module, *rest in COUNTED}
