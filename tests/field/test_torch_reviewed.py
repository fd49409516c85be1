"""A new release of torch may bring a switch or a table. These fail until it has been reviewed."""

from field_harness import cold, for_all, only, pytest_generate_tests  # noqa: F401

SWITCHES = r"""
import pathlib, re, torch
from kernelcache._adapters.inductor.beyond_key import switches

states, _, _ = switches.states()
folder, variables = pathlib.Path(torch.__file__).parent, set()
for part in ("_inductor", "_functorch", "_decomp", "_subclasses", "_higher_order_ops", "fx"):
    for path in (folder / part).rglob("*.py"):
        if path.name != "config.py":  # whose options are in torch's key
            read = r'(?:environ\.get\(|environ\[|getenv\()\s*"(\w+)'
            variables.update(re.findall(read, path.read_text()))
unknown = [name for name in variables if not name.startswith(switches.VARIABLES)]
probe.report([sorted(switches.switches.getters()), states, unknown])
"""
# Also the modules that only a GPU's graphs or a job of several ranks load.
UNPATCHED = """
import importlib, torch.distributed.tensor, torch.nn.attention.flex_attention
for name in ("codegen.triton", "codegen.cuda_combined_scheduling", "fx_passes.fuse_attention",
             "cudagraph_trees", "runtime.static_triton_launcher", "runtime.static_cuda_launcher"):
    if importlib.util.find_spec(f"torch._inductor.{name}"):
        importlib.import_module(f"torch._inductor.{name}")
torch.cuda.default_generators = (torch.Generator(),)  # as when CUDA starts
from kernelcache._adapters.inductor.beyond_key import process
probe.report({name: str(code) for name, code in process._look()[0].items()})
"""
# The getters that are asked before each graph, in any supported release.
INPUTS = """
    _are_functorch_transforms_active _get_autograd_fallback_mode _get_blas_preferred_backend
    _get_cpu_allow_fp16_reduced_precision_reduction
    _get_cublas_allow_bf16_reduced_precision_reduction _get_cublas_allow_fp16_accumulation
    _get_cublas_allow_fp16_reduced_precision_reduction _get_cublaslt_prefer_grouped_gemm
    _get_cudnn_benchmark _get_cudnn_depthwise_kernel _get_cudnn_deterministic _get_cudnn_enabled
    _get_cudnn_sdp_enabled _get_default_device _get_deterministic_algorithms
    _get_deterministic_algorithms_warn_only _get_deterministic_fill_uninitialized_memory
    _get_dtensor_allow_implicit_replication _get_fa3_sdp_enabled _get_flash_sdp_enabled
    _get_fp32_precision_getter _get_linalg_preferred_backend _get_math_sdp_allow_fp16_bf16_reduction
    _get_math_sdp_enabled _get_mem_efficient_sdp_enabled _get_miopen_immediate
    _get_mkldnn_deterministic _get_mkldnn_enabled _get_nnpack_enabled _get_onednn_allow_tf32
    _get_overrideable_sdp_enabled _get_privateuse1_backend_name _get_qengine
    _get_rocm_fa_preferred_backend _get_sdp_priority_order _get_sm_carveout_experimental
    _get_torch_function_state _is_any_autocast_enabled _is_fwd_grad_enabled
    _is_grad_layout_enforcement_enabled _is_multithreading_enabled _is_torch_function_all_disabled
    _is_torch_function_enabled _is_torch_function_mode_enabled _is_view_replay_enabled
    get_autocast_dtype get_default_dtype is_anomaly_check_nan_enabled is_anomaly_enabled
    is_autocast_cache_enabled is_autocast_enabled is_grad_enabled is_inference_mode_enabled
    _get_fa4_sdp_enabled _get_native_aot_enabled _get_native_aot_unconditional_masked
    _is_cudnn_attention_decode_disabled
"""
# Variables that are no inputs of a graph.
HARMLESS = {
    "they choose the C++ or CUDA toolchain, which counts by itself": """
        ATEN_CPU_CAPABILITY CONDA_EXE CONDA_PREFIX CPLUS_INCLUDE_PATH CUDACXX CUDA_HOME CXX
        LD_LIBRARY_PATH OMP_PREFIX KMP_DUPLICATE_LIB_OK TORCH_CUDA_ARCH_LIST PYTORCH_ROCM_ARCH
        TORCH_INDUCTOR_INSTALL_GXX TRITON_INTERPRET TRITON_LIBDEVICE_PATH TRITON_PTXAS_PATH
        LEVEL_ZERO_V1_SDK_PATH ONEAPI_ROOT ProgramFiles WINDOWS_CUDA_HOME HALIDE_INCLUDE HALIDE_LIB
        HSA_OVERRIDE_GFX_VERSION
    """,
    "they log, debug or check": """
        CI FX_GRAPH_SHOW_DEVICE FX_GRAPH_SHOW_META FX_GRAPH_SHOW_STRIDE HALIDE_REPRO
        PYTORCH_MATCHER_LOGLEVEL TORCH_COMPILE_DEBUG TORCH_FAKE_TENSOR_DEBUG TORCH_TNT_IN_USE
        TORCHDYNAMO_EXTENDED_ADVICE TORCHDYNAMO_EXTENDED_DEBUG_CPP TORCHDYNAMO_TRANSLATION_NO_BISECT
        TORCHDYNAMO_NO_DATA_DEPENDENT_GRAPH_BREAK TORCHDYNAMO_TRANSLATION_VALIDATION
        TORCHDYNAMO_TRANSLATION_VALIDATION_TIMEOUT TORCHEXPORT_EXTENDED_DEBUG_CURRENT_LOC
        TORCHDYNAMO_EXTENDED_DEBUG_GUARD_ADDED TORCHDYNAMO_EXTENDED_DEBUG_CREATE_SYMBOL
    """,
    "they act at run time, or outside torch.compile": """
        AOTI_RUNTIME_CHECK_INPUTS CUBLAS_WORKSPACE_CONFIG PYTORCH_JIT TORCH_WARM_POOL
        TRITON_CACHE_DIR _TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR TORCH_CUSTOM_PYTHONPATH
        FLYDSL_RUNTIME_CACHE_DIR
    """,
}


@for_all
@only("inductor")
def test_every_switch_of_torch_is_an_input_or_has_been_reviewed(cold):
    run = cold.job(SWITCHES)
    getters, states, variables = run.result
    assert sorted(set(getters) - set(INPUTS.split())) == []
    assert [name for name, state in states.items() if " at 0x" in state or "TypeE" in state] == []
    assert sorted(set(variables) - set(" ".join(HARMLESS.values()).split())) == []
    assert states["switch flash_sdp_enabled"] == "True" and "Warning" not in run.stderr


@for_all
@only("inductor")
def test_torch_by_itself_holds_no_outside_code(cold):
    """Or graphs would be keyed by which of its modules happen to be loaded."""
    assert cold.job(UNPATCHED).result == {}
