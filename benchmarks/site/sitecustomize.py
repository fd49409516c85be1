"""Each compiler of a benchmarked job adds a line to the file in COUNT_COMPILES for each run.

It is a file, since the output of Inductor's workers goes nowhere.
"""

import functools
import os
import types

# For each module: a function in it, and what a call counts as.
COUNTED = {
    "triton.backends.nvidia.compiler": {"CUDABackend.make_cubin": "Triton"},
    "triton.runtime.autotuner": {"Autotuner._bench": "benchmark"},
    "torch._dynamo.output_graph": {"OutputGraph._call_user_compiler": "Dynamo"},
    "torch._inductor.graph": {"GraphLowering.codegen": "Inductor"},
    "torch._inductor.cpp_builder": {"run_compile_cmd": "C++"},
    "torch._inductor.runtime.benchmarking": {
        "TritonBenchmarker.benchmark_gpu": "benchmark",
        "InductorBenchmarker.benchmark_gpu": "benchmark",
    },
    "torch.utils.cpp_extension": {"_run_ninja_build": "ninja"},
    "cupy.cuda.compiler": {"_NVRTCProgram.compile": "NVRTC"},
    "jax._src.compiler": {"backend_compile_and_load": "XLA"},
}


def count(module, path, kind):
    *above, name = path.split(".")
    owner = functools.reduce(getattr, above, module)
    original, line, write = getattr(owner, name), f"{kind}\n".encode(), os.write
    log = os.open(os.environ["COUNT_COMPILES"], os.O_WRONLY | os.O_APPEND)

    def counted(*args, **kwargs):
        write(log, line)
        return original(*args, **kwargs)

    # As the library's own code, or counting would be a monkeypatch, and so an input.
    code = counted.__code__.replace(co_filename=module.__file__)
    counting = types.FunctionType(code, vars(module), closure=counted.__closure__)
    functools.update_wrapper(counting, original)._kernelcache_hook = original
    setattr(owner, name, counting)


def count_all(module):
    for path, kind in COUNTED[module.__name__].items():
        count(module, path, kind)


if os.environ.get("COUNT_COMPILES"):
    import probe  # which counts CuTe DSL's

    probe.COUNTERS |= dict.fromkeys(COUNTED, count_all)
