"""Bare CuTe DSL in unchanged programs, under `kernelcache run`."""

import importlib.metadata
import socket

import pytest
from cute_programs import cute_project, traced
from harness import HAS_GPU, TESTS, needs

pytestmark = [pytest.mark.dsl, needs("cutlass", "tvm_ffi")]
PROGRAMS = TESTS / "programs"


BARE = """
        import random
        from cutlass.base_dsl.compiler import OptLevel
        from scale import *

        class Scaler:
            def __init__(self, k):
                self.k, self.stages = k, None

            @cute.jit
            def __call__(self, x: cute.Tensor, a: cutlass.Float32):
                self.stages = (self.k, cutlass.Float16)
                x[0] = x[0] * a * self.k * factor()

        class Keeper(Scaler):
            @cute.jit
            def __call__(self, x: cute.Tensor, a: cutlass.Float32):
                self.layout = x.layout
                x[0] = x[0] + a

        def note(rank):
            global seen
            seen = rank

        @cute.jit
        def noting(x: cute.Tensor):
            note(cute.rank(x))

        @cute.jit
        def direct(x: cute.Tensor, a: cutlass.Float32):
            x[0] = x[0] * a * factor()

        def result(kernel, *args, wrap=lambda x: x):
            x = numpy.ones(2, numpy.float32)
            kernel(wrap(x), *args)
            return float(x[0])

        example, scaler, keeper = random.random(), Scaler(5), Keeper(0)
        sample = dynamic(numpy.ones(random.randint(2, 99), numpy.float32))
        probing = object.__new__(cutlass.utils.HardwareInfo)._host_function
        cubin = cute.compile(probing, options="--dump-dir=. --keep-cubin").artifacts.CUBIN
        cute.compile(noting, vector())
        probe.report([
            result(cute.compile(keeper, vector(), example, options=FFI), 1.0),
            hasattr(keeper, "layout") and seen,
            round(result(direct, example, wrap=dynamic) / example),
            result(direct, 3.0, wrap=lambda x: cute.runtime.from_dlpack(x)),
            result(cute.compile(scale, sample, 1), wrap=dynamic),
            result(cute.compile(scale, vector(), k=2, options=FFI)),
            result(cute.compile[cute.EnableTVMFFI](scale, vector(), 3)),
            result(cute.compile[cute.EnableTVMFFI, OptLevel(1)](scale, vector(), 3)),
            result(cute.compile(scaler, vector(), example, options=FFI), 3.0),
            scaler.stages == (5, cutlass.Float16) and cubin.startswith(b"\\x7fELF"),
        ])
"""


def test_bare_compiles_and_direct_calls_compile_once_ever(project):
    cute_project(project, BARE)
    expected = [2, 1, 2, 6, 2, 4, 6, 6, 30, True]
    cold = project.run_cached()
    assert (cold.result, cold.compiles, cold.warnings) == (expected, 10, [])
    warm = project.run_cached(env={"KERNELCACHE_ON_COMPILE": "error"})
    assert (warm.result, warm.compiles, warm.warnings) == (expected, 0, [])
    assert traced(project, 5) == [False] * 5
    reasons = [event["reason"] for event in project.events()[-9:-7]]
    assert "the trace changes main.seen" in reasons[0]
    assert "the trace sets self.layout" in reasons[1]
    project.edit("mathlib/__init__.py", "2", "3")
    project.edit("main.py", "Scaler(5)", "Scaler(6)")
    assert project.run_cached().result == [2, 1, 3, 9, 3, 6, 9, 9, 54, False]
    assert project.reason().startswith("argument self.k was 5, now 6")


SWITCHING = """
        from scale import *
        exec(sys.argv[1])
        for k in map(int, sys.argv[2:]):
            (kernelcache.enable if k > 0 else kernelcache.disable)()
            x = numpy.ones(1, numpy.float32)
            cute.compile(scale, vector(), abs(k), options=FFI)(x)
            probe.report(float(x[0]))
"""


def test_enable_and_disable_after_the_import(project):
    cute_project(project, SWITCHING)
    run = project.run("main.py", "", 1, 1, -1, 1)
    assert (run.results, run.compiles) == ([2] * 4, 2)
    assert project.run("main.py", "", 1, env={"KERNELCACHE_ADAPTERS": "triton"}).compiles == 1


def test_a_dsl_with_a_hook_missing_runs_uncached_with_one_warning(project):
    cute_project(project, SWITCHING)
    renamed = (
        "base = cutlass.base_dsl.dsl.BaseDSL; old = base.compile_and_jit;"
        "base.compile_and_jit = lambda self, m, p, libs, function_name: old(self, m, p, libs)"
    )
    run = project.run("main.py", renamed, 1, 1)
    assert (run.results, run.compiles, len(run.warnings), project.entries()) == ([2, 2], 2, 1, [])


@pytest.mark.slow
def test_torchrun_ranks_and_xdist_workers_share_one_compile(project):
    cute_project(project, "\n        from scale import *\n        cute.compile(scale, vector(), 1)")
    ranks = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        "--master-port",
        free_port(),
        "main.py",
    ]
    assert project.run_cached(*ranks).compiles == 1
    assert sorted(event["rank"] for event in project.events()) == [0, 1]
    project.write("test_it.py", "def test_it():\n    import main")
    project.run_cached("-m", "pytest", "--dist=each", "--tx=2*popen", "-p", "no:cacheprovider")
    assert [event["outcome"] for event in project.events()[2:]] == ["disk_hit"] * 2


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


ON_DEVICE = """
import os, probe, torch, cutlass, cutlass.cute as cute

@cute.kernel
def double(x: cute.Tensor):
    i, _, _ = cute.arch.thread_idx()
    x[i] = x[i] * 2

@cute.jit
def launch(x: cute.Tensor, threads: cutlass.Int32):
    double(x).launch(grid=[1, 1, 1], block=[threads, 1, 1])

x = torch.ones(32, device="cuda")
tensor = cute.runtime.from_dlpack(x, enable_tvm_ffi=True)
launch(tensor, 32)
cute.compile(launch, tensor, 32)(tensor, 32)
ffi = cute.compile(launch, tensor, 32, options="--enable-tvm-ffi")
ffi(x, threads=32)
try:
    ffi(x, 4096)
except Exception as error:
    probe.report([x.sum().item(), type(error).__name__])
"""


@pytest.mark.gpu
def test_both_conventions_launch_and_fail_as_fresh_kernels_do(project):
    project.write("main.py", ON_DEVICE)
    fresh, cold, warm = project.run(), project.run_cached(), project.run_cached()
    assert fresh.result[0] == 256
    assert (cold.result, warm.result, warm.compiles) == (fresh.result, fresh.result, 0)
    assert warm.stderr == fresh.stderr.replace("@compile\n", "")


@pytest.mark.gpu
def test_finding_the_target_leaves_cuda_to_forked_children(project):
    main = """
        import ctypes, os, kernelcache, probe
        from kernelcache._host import device
        kernelcache.jit_cache(lambda: b"")()
        if os.fork() == 0:
            cuda = ctypes.CDLL("libcuda.so.1")
            probe.report([cuda.cuInit(0), device._ask_driver(cuda)[0], device._ask_nvml(None)[0]])
            os._exit(0)
        os.wait()
        probe.report(device._ask_helper()[0])
    """
    project.write("main.py", main)
    (status, by_driver, by_nvml), by_helper = project.run().results
    assert (status, by_nvml) == (0, list(by_driver.values()))
    assert by_driver.items() <= by_helper.items()
    assert (
        f'"target":"sm_{by_nvml[1]}{by_nvml[2]}'.encode()
        in project.entries("result")[0].read_bytes()
    )


def test_the_dsls_own_switch_turns_the_cache_off(project):
    cute_project(project, SWITCHING)
    run = project.run("main.py", "", 1, 1, env={"CUTE_DSL_NO_CACHE": 1})
    assert (run.compiles, project.entries(), run.warnings) == (2, [], [])
    assert project.reason().endswith("CuTe DSL's cache is switched off")


LAUNCHING = """
import sys
sys.modules.update(jax=None)
import kernelcache, probe, cutlass, cutlass.cute as cute
exec(sys.argv[1])
BLOCKS = int(sys.argv[2])

@cute.kernel
def idle(): pass

@cute.jit
def launch():
    idle().launch(grid=(1, 1, 1), block=(32, 1, 1), min_blocks_per_mp=BLOCKS)

kernel = cute.compile(launch)
exec(sys.argv[3])
"""


@pytest.mark.skipif(HAS_GPU, reason="compiles with no GPU")
def test_a_trace_that_asks_for_the_gpu_gives_no_shortcut_to_a_host_that_has_one(project):
    if importlib.metadata.version("nvidia-cutlass-dsl") < "4.9":
        pytest.skip("this version does not trace such a kernel with no GPU")
    project.write("main.py", LAUNCHING)
    with_gpu = (
        "from kernelcache._host import device;"
        "device.visible_gpus = lambda visible: (device.Gpu('H100', 9, 0),)"
    )
    for before in ("sys.modules['torch'] = None", "sys.modules['torch'] = None", with_gpu):
        project.run_cached("main.py", before, 2, "")
    assert traced(project, 3) == [True, False, True]
    assert "GPU model was none, now H100" in project.reason()


@needs("quack")
@pytest.mark.slow
def test_a_ptxas_of_the_users_hits_and_counts(project):
    """quack assembles the dumped PTX when the kernel is loaded. Loading it needs a GPU."""
    project.write("main.py", LAUNCHING)
    project.write("ptxas", '#!/bin/sh\necho run >>runs\ncp "$5" "$4"\n').chmod(0o755)
    assemble = (
        "text, path = theirs._get_ptx(kernel); probe.report(len(theirs._compile_ptx(path, text)));"
        "path.unlink()"
    )

    def run():
        start = "import quack.dsl.cute_dsl_ptxas as theirs"
        env = {"CUTE_DSL_PTXAS_PATH": project.root / "ptxas"}
        done = project.run_cached("main.py", start, 1, assemble, env=env)
        assert done.result > 0 and done.warnings == []
        return done.compiles, (project.root / "runs").read_text().count("run")

    assert [run(), run()] == [(1, 1), (0, 1)]
    project.edit("ptxas", "echo", "\necho")
    assert (run(), project.reason()) == ((1, 2), "compiler ptxas changed")


PATCHED = """
import os, sys
sys.modules.update(torch=None, jax=None)

def double(cute):
    original = cute.size
    cute.size = lambda *args, **kwargs: 2 * original(*args, **kwargs)

import cutlass.cute as cute, numpy, probe
if sys.argv[1] == "after the import":
    double(cute)

@cute.jit
def fill(x: cute.Tensor):
    x[0] = float(cute.size(x))

x = numpy.zeros(4, "float32")
tensor = cute.runtime.from_dlpack(x)
cute.compile(fill, tensor)(tensor)
probe.report(int(x[0]))
"""


def test_a_new_monkeypatch_misses_though_the_last_scan_has_a_memo(project):
    project.write("main.py", PATCHED)
    ways = ("none", "after the import", "none")
    assert [project.run_cached("main.py", way).result for way in ways] == [4, 8, 4]


SWAPPED = """
import sys
sys.modules.update(torch=None, jax=None)
import cutlass, cutlass.cute as cute, numpy, probe, kernelcache
from cutlass._mlir.dialects import arith
from cutlass.base_dsl.dsl import BaseDSL

if sys.argv[1] == "operator":
    cutlass.Float32.__mul__ = cutlass.Float32.__sub__
kernelcache.enable()
if sys.argv[1] == "swap":
    arith.mulf = arith.addf
if sys.argv[1] == "operation":
    arith.MulFOp.OPERATION_NAME = "arith.maximumf"
if sys.argv[1] == "default":
    cutlass.base_dsl.compiler.OptLevel._default = 1
if sys.argv[1] == "back end":
    lower = BaseDSL.preprocess_pipeline
    BaseDSL.preprocess_pipeline = lambda *args, **kwargs: lower(*args, **kwargs)

@cute.jit
def scale(x: cute.Tensor):
    x[0] = x[0] * 3.0

x = numpy.full(1, 4, "float32")
tensor = cute.runtime.from_dlpack(x)
cute.compile(scale, tensor)(tensor)
probe.report(int(x[0]))
"""


@pytest.mark.parametrize("how", ["run_cached", "run"])
def test_swapping_one_of_the_dsls_functions_or_patching_its_back_end_recompiles(project, how):
    project.write("main.py", SWAPPED)
    ways = {"none": 12, "swap": 7, "operator": 1, "operation": 4, "default": 12, "back end": 12}
    runs = [getattr(project, how)("main.py", way) for way in ways]
    assert [(run.result, run.compiles) for run in runs] == [(one, 1) for one in ways.values()]
    assert "monkeypatch" in project.reason() or "preprocess_pipeline" in project.reason()


@pytest.mark.parametrize("how", ["run_cached", "run"])
def test_a_function_or_an_operation_that_a_helper_changes_where_it_is_counts(project, how):
    project.write("util.py", "def copy(to, source, name): setattr(to, name, getattr(source, name))")
    edits = """
import inspect, util
mul, sub = map(inspect.unwrap, (cutlass.Float32.__mul__, cutlass.Float32.__sub__))
builders = arith.mulf, arith.divf
if sys.argv[1] == "code":
    util.copy(mul, sub, "__code__")
if sys.argv[1] == "builder":
    util.copy(*builders, "__code__")
if sys.argv[1] == "class":
    util.copy(*(getattr(arith, f"{name}FOp") for name in ("Mul", "Add")), "OPERATION_NAME")
kernelcache.enable()
"""
    project.write("main.py", SWAPPED.replace("kernelcache.enable()", edits))
    ways = ("none", "code", "builder", "class", "none")
    runs = [getattr(project, how)("main.py", way) for way in ways]
    assert [run.result for run in runs] == [12, 1, 1, 7, 12]
    assert (runs[0].compiles, runs[-1].compiles) == (1, 0)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["run_cached", "run"])
def test_a_nameless_function_a_standard_one_and_an_objects_method_count(project, how):
    edits = """
import operator
if sys.argv[1] == "size":
    setattr(cute, sys.argv[1], cute.rank)
if sys.argv[1] == "object":
    provider = cutlass.cutlass_dsl.CuTeDSL._get_dsl().compiler_provider
    provider.compile = lambda *args, **more: sys.exit(probe.report(0))
if sys.argv[1] == "standard":
    mul = operator.mul
    operator.mul = lambda a, b: a - b if "Arith" in type(a).__name__ else mul(a, b)
kernelcache.enable()
"""
    main = SWAPPED.replace("kernelcache.enable()", edits).replace("full(1,", "full(3,")
    project.write("main.py", main.replace("* 3.0", "* float(cute.size(x))"))
    runs = [getattr(project, how)("main.py", way) for way in ("none", "size", "standard", "object")]
    assert [run.result for run in runs] == [12, 4, 1, 0]


@pytest.mark.parametrize("how", ["run_cached", "run"])
def test_data_that_a_program_sets_on_a_class_of_the_dsl_counts(project, how):
    main = """
        import sys
        sys.modules.update(torch=None, jax=None)
        import cutlass, kernelcache, probe
        cutlass.Float16.vec, cutlass.Numeric._tile = map(int, sys.argv[1])
        build = kernelcache.jit_cache(lambda dtype: f"{dtype.vec}{dtype._tile}")
        probe.report([build(cutlass.Float16), build.cache_info().misses])
    """
    project.write("main.py", main)
    runs = [getattr(project, how)("main.py", digits).result for digits in ("11", "21", "12", "11")]
    assert runs == [["11", 1], ["21", 1], ["12", 1], ["11", 0]]


@pytest.mark.slow
def test_a_swap_of_the_same_name_or_a_constant_that_is_older_than_enable_counts(project):
    early = """
if sys.argv[1] == "same name":
    cute.math.exp = cute.arch.exp
if sys.argv[1] == "constant":
    cute.arch.constants.WARP_SIZE = 64
kernelcache.enable()
"""
    project.write("main.py", SWAPPED.replace("kernelcache.enable()", early))
    assert project.run_cached("main.py", "none").compiles == 1
    for way, name in [("none", ""), ("same name", ".exp"), ("constant", "WARP_SIZE")]:
        project.run("main.py", way)
        assert name in project.reason() and bool(name) == bool(project.reason())


WITH_STRINGS = """
import os, sys
sys.modules.update(torch=None, jax=None)
import cutlass, cutlass.cute as cute, numpy, probe

@cute.jit
def fill(x: cute.Tensor, words: cutlass.Constexpr):
    x[0] = float(len(words[1]))

x = numpy.zeros(4, "float32")
tensor = cute.runtime.from_dlpack(x)
cute.compile(fill, tensor, (1, os.environ["HF_TOKEN"]), options="--opt-level 2")(tensor)
probe.report([int(x[0]), "kernelcache._inputs.python.scan" in sys.modules])
"""


def test_strings_among_the_arguments_stay_out_of_the_memo_and_it_still_serves(project):
    project.memos = None
    project.write("main.py", WITH_STRINGS)
    tokens = ("hunter2 it's", "hunter2 it's", "hunter2 longer")
    runs = [project.run_cached("main.py", env={"HF_TOKEN": token}) for token in tokens]
    assert [run.result for run in runs] == [[12, True], [12, False], [14, True]]
    assert runs[1].compiles == 0
    assert not any(b"hunter2" in memo.read_bytes() for memo in project.cache.glob("hashes-v1/*"))


def test_a_class_with_no_shortcut_still_names_each_edit(project):
    cute_project(
        project,
        """
        from scale import *

        class Keeper:
            @cute.jit
            def __call__(self, x: cute.Tensor):
                self.layout = x.layout
                x[0] = x[0] * factor()

        cute.compile(Keeper(), vector(), options=FFI)
        """,
    )
    project.run_cached()
    project.edit("mathlib/__init__.py", "2", "3")
    assert project.run_cached().compiles == 1
    assert project.reason() == (
        "mathlib/__init__.py changed; no shortcut: the trace sets self.layout, "
        "which is not plain data"
    )


TABLE = """
import sys
sys.modules.update(torch=None, jax=None)
import cutlass, cutlass.cute as cute, probe
from cutlass.cute.nvgpu.tcgen05.mma import MmaOp

if sys.argv[1] == "inside":
    MmaOp.admissible_archs.pop()
if sys.argv[1] == "replaced":
    MmaOp.admissible_archs = MmaOp.admissible_archs[2:]
import kernelcache

@kernelcache.jit_cache
def count():
    probe.compiled()
    return str(len(cute.nvgpu.tcgen05.MmaF16BF16Op.admissible_archs))

probe.report(int(count()))
"""


@pytest.mark.slow
def test_a_computed_table_counts_though_it_changed_before_we_were_imported(project):
    project.write("main.py", TABLE)
    usual = project.run("main.py", "none").result
    for how, compiles in (("run", 1), ("run_cached", 0)):
        runs = [getattr(project, how)("main.py", way) for way in ("none", "inside", "replaced")]
        assert [run.result for run in runs] == [usual, usual - 1, usual - 2]
        assert [run.compiles for run in runs] == [0, compiles, compiles]


@pytest.mark.slow
def test_a_table_that_only_the_dsl_can_compute_counts_if_the_program_names_it(project):
    main = """
        import sys
        sys.modules.update(torch=None, jax=None)
        import cutlass.cute as cute, helper, kernelcache, probe

        @kernelcache.jit_cache
        def build():
            probe.compiled()
            return str(cute.nvgpu.tcgen05.MmaF16BF16Op.admissible_archs)

        build()
    """
    project.write("main.py", main), project.write("helper.py", "")
    assert [project.run().compiles for _ in "ab"] == [1, 0]
    swap = "from cutlass._mlir_helpers.vector import Vector\nkinds = Vector._REDUCE_KINDS\n"
    for other in ("mul", "max"):
        project.write("helper.py", f"{swap}kinds['add'] = kinds['{other}']")
        assert [project.run().compiles for _ in "ab"] == [1, 0]
