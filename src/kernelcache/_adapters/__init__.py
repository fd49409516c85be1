"""One module or folder for each library. Only adapters import a compiler.

These declarations are the entry points that pyproject.toml registers.
"""

from kernelcache.adapter import Adapter

CUTE = Adapter(
    "cute",
    f"{__name__}.cute",
    after="cutlass",
    patchable=["cutlass"],
    aliases=["cutedsl", "cute_dsl", "cutlass"],
    compilers={"cutlass": "nvidia_cutlass_dsl", "tvm_ffi": "apache_tvm_ffi"},
    replays={"cute_hardware_probe": f"{__name__}.cute.hardware:replay"},
    traces=True,
)
QUACK = Adapter(
    "quack",
    f"{__name__}.quack",
    after=["quack.cache.jit", "torch._vendor.quack.cache.jit"],
    needs=["cutlass"],
)
FLASH_ATTENTION = Adapter(
    "flash_attention",
    f"{__name__}.flash_attention",
    after="flash_attn.cute.cache_utils",
    aliases=["flash_attn", "flashattention"],
    needs=["cutlass"],
)
CUTE_JAX = Adapter(
    "cute_jax",
    f"{__name__}.cute_jax",
    after="cutlass.jax.primitive",
    first_use=[f"cutlass.jax.{name}:get_or_compile_kernel" for name in ("primitive", "compile")],
    aliases=["jax", "cutlass_jax"],
    needs=["jax"],
)
TRITON = Adapter(
    "triton",
    f"{__name__}.triton",
    after="triton",
    patchable=["triton"],
    first_use=[
        "the target",
        "triton:compile",
        "triton.compiler:compile",
        "triton.compiler.compiler:compile",
        "triton.runtime.jit:JITFunction.create_binder",
        "triton.runtime.jit:JITFunction._do_compile",
        "triton.runtime.jit:KernelInterface.__getitem__",
        "triton.runtime.autotuner:Autotuner.run",
        "triton.runtime.cache:triton_key",
        "triton.runtime.build:compile_module_from_src",
        "triton.backends.nvidia.driver:CudaUtils.__init__",
        "triton.backends.amd.driver:HIPUtils.__init__",
        "torch._inductor.async_compile",
        "torch._inductor.triton_bundler",
    ],
    compilers={"triton": "triton"},
    replays={"triton": f"{__name__}.triton.recording:replay"},
)
INDUCTOR = Adapter(
    "inductor",
    f"{__name__}.inductor",
    after="torch",
    patchable=[
        f"torch._{name}"
        for name in ("inductor", "functorch", "decomp", "refs", "prims", "prims_common")
    ],
    slow_imports=[
        *("torch", "torch._dynamo", "torch._functorch.aot_autograd", "torch._inductor.compile_fx"),
        # Each collection in these would search all of torch's objects.
        *("transformers", "transformers.generation.utils", "transformers.modeling_utils"),
        "torchvision",
    ],
    aliases=["torch_compile", "torchinductor"],
)
DYNAMO = Adapter(
    "dynamo",
    f"{__name__}.dynamo",
    after="torch._inductor.compile_fx",
    patchable=["torch._dynamo"],
)
XLA = Adapter(
    "xla",
    f"{__name__}.xla",
    after="jax._src.compiler",
    patchable=["jax._src.compiler"],
    slow_imports=["jax"],
)
HELION = Adapter(
    "helion",
    f"{__name__}.helion",
    after="helion",
    first_use=[
        "helion.runtime.kernel:BoundKernel.autotune",
        "helion.runtime.kernel:BoundKernel.ensure_config_exists",
        "helion.autotuner.benchmark_provider:LocalBenchmarkProvider._decide_num_jobs",
    ],
    compilers={"helion": "helion"},
)
TILELANG = Adapter(
    "tilelang",
    f"{__name__}.tilelang",
    after="tilelang",
    patchable=["tilelang", "tvm"],
    first_use=[
        "the target",
        "tvm_ffi.core:_register_global_func",
        "tilelang.backend.target:auto_detect_target",
        "tilelang.cuda.target:_detect_torch_cuda_arch",
        "tilelang:par_compile",
        "tilelang.jit:par_compile",
        "tilelang.cache.kernel_cache:KernelCache.cached",
        "tilelang.jit.kernel:JITKernel.__init__",
        "tilelang.contrib.nvcc:get_target_arch_and_code",
        "tilelang.autotuner.tuner:AutoTuner.run",
        "tilelang.autotuner.tuner:AutoTuneImpl.__call__",
    ],
    compilers={"tilelang": "tilelang"},
    replays={"tilelang": f"{__name__}.tilelang.recording:replay"},
)
TORCH_EXTENSIONS = Adapter(
    "torch_extensions",
    f"{__name__}.torch_extensions",
    after="torch.utils.cpp_extension",
    first_use=["torch.utils.cpp_extension:_jit_compile"],
    aliases=["cpp_extension", "torch_extension", "torch_utils_cpp_extension"],
)
FLASHINFER = Adapter("flashinfer", f"{__name__}.flashinfer", after="flashinfer.jit.core")
TVM_FFI = Adapter(
    "tvm_ffi",
    f"{__name__}.tvm_ffi",
    after="tvm_ffi.cpp.extension",
    first_use=["tvm_ffi.cpp.extension:_build_impl", "tvm_ffi.cpp.extension:build_ninja"],
)
CUPY = Adapter("cupy", f"{__name__}.cupy", after="cupy.cuda.compiler")
WARP = Adapter("warp", f"{__name__}.warp", after="warp")
NVRTC = Adapter(
    "nvrtc",
    f"{__name__}.nvrtc_bindings",
    after="cuda.bindings.nvrtc",
    # A caller may keep any of these under a name of its own, and after a hit all must be ours.
    first_use=[
        f"cuda.bindings.nvrtc:nvrtc{name}"
        for name in (
            *("CreateProgram", "AddNameExpression", "CompileProgram", "GetLoweredName"),
            *(f"Get{output}" for output in ("PTX", "CUBIN", "LTOIR", "OptiXIR", "ProgramLog")),
            *(f"Get{output}Size" for output in ("PTX", "CUBIN", "LTOIR", "OptiXIR", "ProgramLog")),
        )
    ],
)
CUDA_CORE = Adapter("cuda_core", f"{__name__}.cuda_core", after="cuda.core")
CUTILE = Adapter("cutile", f"{__name__}.cutile", after="cuda.tile._compile", aliases=["cuda_tile"])
BYTECODE = Adapter("bytecode", f"{__name__}.bytecode", after=[], at_start=True, aliases=["pyc"])
AOTI = Adapter(
    "aoti",
    f"{__name__}.aoti",
    after="torch._inductor.compile_fx",
    first_use=["torch._inductor.compile_fx:compile_fx_aot"],
    aliases=["aot_inductor", "aotinductor"],
)
VLLM = Adapter(
    "vllm",
    f"{__name__}.vllm",
    after="vllm.compilation.decorators",
    first_use=["vllm.compilation.decorators:_try_load_aot_compiled_fn"],
    slow_imports=["vllm", "vllm.config", "vllm.entrypoints.llm", "vllm.model_executor.models"],
)
NUMBA = Adapter(
    "numba",
    f"{__name__}.numba.cpu",
    after="numba",
    patchable=["numba", "llvmlite"],
    first_use=[
        "numba.core.dispatcher:Dispatcher.compile",
        "numba.core.ccallback:CFunc.compile",
        "numba.np.ufunc.ufuncbuilder:UFuncDispatcher._compile_core",
        "llvmlite.binding:set_option",
    ],
    compilers={"numba": "numba", "llvmlite": "llvmlite"},
)
NUMBA_CUDA = Adapter(
    "numba_cuda",
    f"{__name__}.numba.gpu",  # numba-cuda takes over any module with "numba.cuda" in its name
    after="numba.cuda",
    first_use=[
        "numba.cuda.dispatcher:CUDADispatcher.compile",
        "numba.cuda.dispatcher:CUDADispatcher.compile_device",
        "numba.cuda.compiler:compile",
        "numba.cuda:compile",
    ],
    needs=["numba_cuda"],
)
# Programs, which no import starts.
NINJA = Adapter(
    "ninja", f"{__name__}.native.ninja_process", after=[], programs=["ninja"], aliases=["sglang"]
)
NVCC = Adapter("nvcc", f"{__name__}.native.nvcc", after=[], aliases=["deepgemm", "deep_gemm"])
