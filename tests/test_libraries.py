"""Unchanged programs under `kernelcache run`: bare CuTe, quack, torch, FlashAttention and JAX."""

import socket

import pytest
from cute_programs import cute_project
from harness import HAS_GPU, TESTS, needs

pytestmark = [pytest.mark.dsl, needs("cutlass", "tvm_ffi")]
PROGRAMS = TESTS / "programs"


def traced(project, count):
    return [event["trace_ms"] > 0 for event in project.events()[-count:]]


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


@needs("quack")
def test_quacks_kernels_under_our_decorator(project):
    program = PROGRAMS / "quack_kernels.py"
    cold, warm = project.run(program), project.run(program)
    probes = int(HAS_GPU)  # quack asks about the GPU by a compile, outside any cached function
    assert (cold.compiles - probes, warm.compiles - probes) == (4, 0)
    assert cold.warnings + warm.warnings == []
    assert traced(project, 4) == [False] * 4
    assert cold.result == warm.result
    assert not HAS_GPU or max(warm.result) < 1e-2


QUACK = """
import os, sys
import cutlass, kernelcache, probe
import quack.cache
from quack.softmax import Softmax
from quack.cache.async_compile import CompilePending, pool_scope

def build(n):
    return Softmax.compile(cutlass.BFloat16, cutlass.BFloat16, n)

def count():
    return sum(len(files) for _, _, files in os.walk(os.environ["QUACK_CACHE_DIR"] + "/entries-v1"))

exec(sys.argv[1])
"""


@needs("quack")
def test_quacks_switches_and_attributes_keep_their_meaning(project):
    project.write("main.py", QUACK)
    project.write("extra/epilogue.py", "A = 1")
    project.env |= {"QUACK_CACHE_DIR": str(project.cache), "KERNELCACHE_DIR": None}
    first = """if True:
        quack.cache.EXTRA_SOURCE_DIRS.append("extra")
        assert build(256) is build(256)
        probe.report([*Softmax.compile.cache_info(), len(Softmax.compile.cache)])
        stored, quack.cache.CACHE_ENABLED = count(), False
        Softmax.compile.cache_clear()
        build(256)
        probe.report(count() - stored)
        dump = cutlass.cute.compile
        cutlass.cute.compile = lambda *a, options: dump(*a, options=options + " --keep-ptx")
        quack.cache.CACHE_ENABLED = True
        for _ in range(2):
            kernel = Softmax.compile.__wrapped__(cutlass.BFloat16, cutlass.BFloat16, 256)
            probe.report(".entry" in kernel.__ptx__)
    """
    run = project.run_cached("main.py", first)
    assert (run.results, run.compiles) == ([[1, 1, None, 1, 1], 0, True, True], 4)
    assert not list(project.cache.rglob("*.o"))

    project.edit("extra/epilogue.py", "1", "2")
    late = """if True:
        kernelcache.enable()
        quack.cache.EXTRA_SOURCE_DIRS.append("extra")
        build(256)
        kernelcache.disable()
        build(256)
    """
    assert project.run("main.py", late).compiles == 1
    assert project.reason() == "traced again: extra/epilogue.py changed"
    assert len(list(project.cache.rglob("*.o"))) == 1


@needs("quack")
def test_quacks_compile_pool_fills_our_cache(project):
    project.write("main.py", QUACK)
    polling = """if True:
        import time
        with pool_scope() as pool:
            while True:
                try:
                    build(512)
                    break
                except CompilePending:
                    time.sleep(0.05)
            probe.report([pool.stats(), os.getpid()])
    """
    stats, pid = project.run_cached("main.py", polling, env={"QUACK_COMPILE_WORKERS": 1}).result
    assert stats == {"submitted": 1, "done": 1, "failed": 0, "errors": []}
    worker, caller = project.events()
    assert (worker["outcome"], worker["pid"] != pid) == ("compiled", True)
    assert (caller["outcome"], caller["reason"]) == ("disk_hit", "")


def test_torchs_vendored_quack(project):
    import torch

    if torch.__version__ < "2.14":
        pytest.skip("needs torch 2.14")
    main = """
        import os, probe
        from torch._native.ops.topk.cutedsl_kernels import _compile_topk_register as build
        from torch._vendor.quack import cache
        kernel = build(64, 8)
        with cache.compile_only_mode():
            idle = build(64, 8)
        with cache.cache_dir_override("elsewhere"):
            build(128, 8)
        probe.report([idle(1, 2, 3), build(64, 8) is kernel, os.path.isdir("elsewhere/entries-v1")])
    """
    project.write("main.py", main)
    for compiles in (2, 0):
        run = project.run_cached()
        assert (run.result, run.compiles, run.warnings) == ([None, True, True], compiles, [])
    assert traced(project, 1) == [False]


@needs("flash_attn", "quack")
def test_flash_attention_sees_the_globals_of_a_users_mods(project):
    program = PROGRAMS / "attention.py"
    project.env |= {
        "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED": "1",
        "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR": str(project.base / "theirs"),
    }
    if not HAS_GPU:
        project.env |= {"FLASH_ATTENTION_ARCH": "sm_90", "FLASH_ATTENTION_NUM_SMS": "132"}
    runs = [project.run_cached(program, "backward") for _ in range(2)]
    assert (runs[0].compiles, runs[1].compiles, traced(project, 4)) == (4, 0, [False] * 4)
    runs += [project.run_cached(program, env={"GAIN": n, "WINDOW": 64 * n}) for n in (2, 3)]
    assert (runs[2].compiles, runs[3].compiles) == (1, 1)
    assert (
        project.reason()
        == "constant attention.GAIN was 2, now 3; constant attention.WINDOW was 128, now 192"
    )
    assert len(project.entries("shortcut")) == 6
    assert [run.warnings for run in runs] == [[]] * 4
    assert all(error < 2e-2 for run in runs for error in run.result["errors"])


@needs("jax")
def test_cutlass_call_is_persistent_and_byte_for_byte_the_same(project):
    program = PROGRAMS / "jax_calls.py"
    project.env["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    fresh = project.run(program).result["modules"]
    assert len({digest for digest, _ in fresh.values()}) == 6  # a pytree changes no code
    cold, warm = project.run_cached(program), project.run_cached(program)
    assert (cold.result["modules"], warm.result["modules"]) == (fresh, fresh)
    assert (warm.compiles, warm.result["held"], cold.warnings + warm.warnings) == (0, [7, 0], [])
    assert "Compilation failure" in warm.stderr
    # Traced again, for the constant is the same but the file is not.
    edited = project.write("jax_calls.py", program.read_text() + "\nUNUSED = 1\n")
    again = project.run_cached(edited, "plain")
    assert (again.result["modules"]["plain"], again.compiles) == (fresh["plain"], 0)
    changed = project.run_cached(edited, "plain", env={"OFFSET": 1})
    assert changed.compiles == 1
    reasons = [event["reason"] for event in project.events() if event["compiled"]]
    assert reasons[-1] == "constant jax_calls.OFFSET was 0, now 1"
    if HAS_GPU:
        assert [value for _, value in fresh.values()] == [2, 3, 2, 2, 2, 2, 2]
        assert changed.result["modules"]["plain"][1] == 3


@pytest.mark.gpu
@needs("quack")
def test_quacks_own_operations_give_the_right_numbers(project):
    runs = [project.run_cached(PROGRAMS / "quack_unchanged.py") for _ in range(2)]
    assert (runs[0].compiles >= 5, runs[1].compiles, runs[0].warnings + runs[1].warnings) == (
        True,
        0,
        [],
    )
    assert all(case["error"] < 1e-2 for run in runs for case in run.result.values())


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
        from kernelcache._runtime import device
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
    assert (status, by_nvml, by_helper) == (0, by_driver, by_driver)
    assert (
        f'"target":"sm_{by_driver[1]}{by_driver[2]}'.encode()
        in project.entries("result")[0].read_bytes()
    )
