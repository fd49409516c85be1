"""NVRTC through cuda.bindings, cuda.core, CuPy and Warp."""

import shutil

import pytest
from harness import CUDA_HOME, needs, with_native_libraries
from native_harness import TRUST, edit_unseen

START = """
import hashlib, io, os, kernelcache, nvrtc_probe, probe
if not os.environ.get("PLAIN"):
    kernelcache.enable()
include = os.path.abspath("include")
SOURCE = '''#include <n.h>
template <class T> __global__ void fill(T* x) { int unused; *x = N; }'''
NAMES = ["fill<int>", "fill<short>"]

def tell(code, *more):
    probe.report([hashlib.sha256(code).hexdigest(), repr(more)])
"""
CALLERS = {
    "cuda.bindings": """
source, options = '#include "given.h"\\n' + SOURCE, ["-arch=sm_90", f"-I{include}"]
told = nvrtc_probe.through_bindings(source, options, {"given.h": "// text"}, NAMES)
tell(told.pop("CUBIN") + told.pop("PTX"), told)
""",
    "cuda.core": """
core, log = nvrtc_probe.counted_core(), io.StringIO()
program = core.Program(SOURCE, "c++", core.ProgramOptions(arch="sm_90", include_path=include))
code = program.compile("cubin", name_expressions=NAMES, logs=log)
tell(code.code, code.symbol_mapping, code.name, code.code_type, log.getvalue())
""",
    "cupy": """
compiler, log = nvrtc_probe.cupy_without_gpu(), io.StringIO()
module = compiler._compile_module_with_cache(
    SOURCE, (f"-I{include}",), name_expressions=NAMES, log_stream=log
)
tell(module.code, module.mapping, "unused" in log.getvalue())
""",
}

SLOW = {"cuda.core": [pytest.mark.slow]}


@pytest.mark.parametrize(
    "caller", [pytest.param(name, marks=[needs(name), *SLOW.get(name, ())]) for name in CALLERS]
)
def test_a_hit_elsewhere_tells_what_nvrtc_would_and_an_edited_header_misses(project, caller):
    with_native_libraries(project).env["CUPY_CACHE_DIR"] = str(project.base / "cupy")
    project.write("main.py", START + CALLERS[caller])
    project.write("include/n.h", "#define N 111")
    first = project.run()
    assert first.compiles == 1 and "_Z4fillIsEvPT_" in first.result[1]
    if caller != "cupy":  # its code names a temporary file
        assert first.result == project.run(env={"PLAIN": 1}).result and "unused" in first.result[1]
    project.root = shutil.copytree(project.root, project.base / "other")
    hit = project.run()
    assert (hit.result, hit.compiles) == (first.result, 0)
    edit_unseen(project, "include/n.h", "111", "222")
    assert project.run().result[0] != first.result[0] and project.reason() == "n.h changed"


WITH_A_FLAG = """
nvrtc = nvrtc_probe.cupy_without_gpu().nvrtc
theirs = nvrtc.compileProgram
if os.environ.get("PATCHED"):
    nvrtc.compileProgram = lambda program, options: theirs(program, [*options, "-DM=222"])
SOURCE = "#ifndef M\\n#define M 111\\n#endif\\n__global__ void fill(int* x) { *x = M; }"
code = nvrtc_probe.cupy_without_gpu()._compile_module_with_cache(SOURCE).code
probe.report(b" 222;" in code)
"""


@needs("cupy")
def test_a_monkeypatch_between_cupy_and_nvrtc_counts(project):
    with_native_libraries(project).write("main.py", START + WITH_A_FLAG)
    runs = [project.run(env={"PATCHED": value}) for value in ("", "1", "")]
    assert [(run.result, run.compiles) for run in runs] == [(0, 1), (1, 1), (0, 0)]


IN_ONE_PROCESS = """
def number(source=SOURCE + "template __global__ void fill(int*);"):
    told = nvrtc_probe.through_bindings(source, ["-Iinclude"])
    return told["ProgramLog"].decode() if "PTX" not in told else b" 222;" in told["PTX"]

outer = kernelcache.jit_cache(lambda: str(number()))
probe.report([number(), outer()])
open("include/n.h", "w").write("#define N 222")
probe.report([number(), "error" in number("oops")])
"""


@needs("cuda.bindings")
def test_an_edit_within_a_process_an_error_and_a_cached_function_around_it(project):
    project.write("main.py", START + IN_ONE_PROCESS)
    project.write("include/n.h", "#define N 111")
    assert project.run().results == [[False, "False"], [True, True]]
    again = project.run()
    assert (again.results[0], again.compiles) == ([True, "True"], 1)


@needs("cuda.bindings", "nvcc")
def test_a_host_without_the_toolkits_headers(project):
    (project.root / "toolkit").symlink_to(f"{CUDA_HOME}/include")
    source = "#include <cuda_fp16.h>\\n__global__ void k() {}"
    call = f"nvrtc_probe.through_bindings('{source}', ['-I' + os.path.abspath('toolkit')])"
    project.write("main.py", f"{START}probe.report({call}['status'])")
    project.run()
    (project.root / "toolkit").unlink()
    refused = project.run()
    assert refused.result == "NVRTC_ERROR_COMPILATION" and "is absent" in refused.warnings[0]
    trusted = project.run(env=TRUST)
    assert (trusted.result, trusted.compiles) == ("NVRTC_SUCCESS", 0)


WARP = """
wp = nvrtc_probe.counted_warp()
text = "#include <n.h>"
build = wp.ModuleBuildOptions(extra_cuda_include_dirs=[include], extra_cuda_preamble=text)
wp.set_module_options({"extra_build_options": build, "enable_backward": False})

@wp.func_native("return N;")
def number() -> int: ...

@wp.kernel
def fill(x: wp.array(dtype=int)):
    x[0] = number()

wp.compile_aot_module(fill.module, arch=90, module_dir="../warp", use_ptx=True)
(name,) = [name for name in os.listdir("../warp") if name.endswith(".ptx")]
probe.report(" 222;" in open(f"../warp/{name}").read())
"""


@pytest.mark.slow
@needs("warp")
def test_warps_own_folder_does_not_serve_the_old_kernel_after_a_header_edit(project):
    with_native_libraries(project).env["WARP_CACHE_PATH"] = str(project.base / "own")
    project.write("main.py", START + WARP)
    project.write("include/n.h", "#define N 111")
    assert [project.run().compiles for _ in range(2)] == [1, 0]
    edit_unseen(project, "include/n.h", "111", "222")
    assert (project.run().result, project.reason()) == (True, "n.h changed")


ON_GPU = """
import cupy
from cupy.cuda import compiler
compiler.nvrtc.compileProgram = nvrtc_probe.counting(compiler.nvrtc.compileProgram)
from cuda import core
x, y = cupy.zeros(1, "int32"), cupy.zeros(1, "int32")
module = cupy.RawModule(code=SOURCE, options=(f"-I{include}",), name_expressions=NAMES)
module.get_function(NAMES[0])((1,), (1,), (x,))
(device := core.Device()).set_current()
options = core.ProgramOptions(arch="sm_%d%d" % device.compute_capability, include_path=include)
kernel = core.Program(SOURCE, "c++", options).compile("cubin", NAMES).get_kernel(NAMES[0])
core.launch(device.default_stream, core.LaunchConfig(grid=1, block=1), kernel, y.data.ptr)
device.sync()
probe.report((x + y).item())
"""


@pytest.mark.gpu
@needs("cupy", "cuda.core")
def test_cupy_and_cuda_core_launch_what_they_load(project):
    with_native_libraries(project).env["CUPY_CACHE_DIR"] = str(project.base / "cupy")
    project.write("main.py", START + ON_GPU)
    project.write("include/n.h", "#define N 111")
    assert project.run().result == 222
    before, hit = len(project.events()), project.run()
    assert (hit.result, hit.compiles) == (222, 0)
    outcomes = {(event["dsl"], event["outcome"]) for event in project.events()[before:]}
    assert outcomes >= {("cupy", "disk_hit"), ("cuda_core", "disk_hit")}
    project.edit("include/n.h", "111", "222")
    assert project.run().result == 444
