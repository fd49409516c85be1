"""A new release of torch may bring a switch. These fail until someone has reviewed it."""

from harness import needs

pytestmark = needs("torch")

MAIN = r"""
    import pathlib, re, torch, probe
    from kernelcache._adapters.inductor.beyond_key import switches

    states, _, _ = switches.states()
    folder, variables = pathlib.Path(torch.__file__).parent, set()
    for part in ("_inductor", "_functorch", "_decomp", "_subclasses", "_higher_order_ops", "fx"):
        for path in (folder / part).rglob("*.py"):
            if path.name != "config.py":  # whose options are in torch's key
                read = r'(?:environ\.get\(|environ\[|getenv\()\s*"(\w+)'
                variables.update(re.findall(read, path.read_text()))
    unknown = [name for name in variables if not name.startswith(switches.VARIABLES)]
    probe.report([sorted(switches.getters()), states, unknown])
"""
# The getters that are asked before each graph, in any supported release.
INPUTS = """
@@
"""
# Variables that are no inputs of a graph.
HARMLESS = {
    "they choose the C++ or CUDA toolchain, which counts by itself": """
        ATEN_CPU_CAPABILITY CONDA_EXE CONDA_PREFIX CPLUS_INCLUDE_PATH CUDACXX CUDA_HOME CXX
        LD_LIBRARY_PATH OMP_PREFIX KMP_DUPLICATE_LIB_OK TORCH_CUDA_ARCH_LIST PYTORCH_ROCM_ARCH
        TORCH_INDUCTOR_INSTALL_GXX TRITON_INTERPRET TRITON_LIBDEVICE_PATH TRITON_PTXAS_PATH
        LEVEL_ZERO_V1_SDK_PATH ONEAPI_ROOT ProgramFiles WINDOWS_CUDA_HOME HALIDE_INCLUDE HALIDE_LIB
    """,
    "they log, debug or check": """
        CI FX_GRAPH_SHOW_DEVICE FX_GRAPH_SHOW_META FX_GRAPH_SHOW_STRIDE HALIDE_REPRO
        PYTORCH_MATCHER_LOGLEVEL TORCH_COMPILE_DEBUG TORCH_FAKE_TENSOR_DEBUG TORCH_TNT_IN_USE
        TORCHDYNAMO_EXTENDED_ADVICE TORCHDYNAMO_EXTENDED_DEBUG_CPP TORCHDYNAMO_TRANSLATION_NO_BISECT
        TORCHDYNAMO_NO_DATA_DEPENDENT_GRAPH_BREAK TORCHDYNAMO_TRANSLATION_VALIDATION
        TORCHDYNAMO_TRANSLATION_VALIDATION_TIMEOUT TORCHEXPORT_EXTENDED_DEBUG_CURRENT_LOC
    """,
    "they act at run time, or outside torch.compile": """
        AOTI_RUNTIME_CHECK_INPUTS CUBLAS_WORKSPACE_CONFIG PYTORCH_JIT TORCH_WARM_POOL
        TRITON_CACHE_DIR _TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR
    """,
}


def test_every_switch_of_torch_is_an_input_or_has_been_reviewed(project):
    project.write("main.py", MAIN)
    run = project.run()
    getters, states, variables = run.result
    assert sorted(set(getters) - set(INPUTS.split())) == []
    assert [name for name, state in states.items() if " at 0x" in state or "TypeE" in state] == []
    assert sorted(set(variables) - set(" ".join(HARMLESS.values()).split())) == []
    assert states["switch flash_sdp_enabled"] == "True" and "Warning" not in run.stderr
