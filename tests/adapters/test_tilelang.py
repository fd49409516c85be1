"""TileLang's kernels, on each back end."""

import shutil

import pytest
import tilelang_harness
from harness import HAS_GPU, TESTS, needs
from tilelang_harness import allow_linking_without_a_driver, needs_nvcc, program

from kernelcache._model.entry import Entry

pytestmark = needs("tilelang")
project = tilelang_harness.project


def outcomes(project):
    return [event["outcome"] for event in project.events()]


@pytest.mark.parametrize(
    "backend",
    [
        "c",
        pytest.param("tvm_ffi", marks=needs_nvcc),
        pytest.param("cython", marks=[needs_nvcc, pytest.mark.slow]),
        pytest.param("cutedsl", marks=[needs_nvcc, needs("cutlass"), pytest.mark.slow]),
        pytest.param("nvrtc", marks=pytest.mark.gpu),
    ],
)
def test_a_kernel_is_compiled_once_and_a_hit_is_as_good(project, backend):
    allow_linking_without_a_driver(project)
    script = TESTS / "programs/tilelang_back_end.py"
    # TileLang calls no callback for the C target.
    has_callback, right = backend != "c", True if HAS_GPU or backend == "c" else None
    hit = {"compiles": 0, "calls": 0, "marked": has_callback, "right": right}
    miss = hit | {"compiles": 1, "calls": int(has_callback)}

    # A fork can neither use the GPU nor find the stand-in for its driver.
    may_fork = backend == "c" or (backend == "tvm_ffi" and not HAS_GPU)
    cold = (project.forked if may_fork else project.run_cached)(script, backend, "cold")
    assert (cold.result, cold.warnings) == ({"first": miss, "memory cleared": hit}, [])
    entries = {e.header.codec: e for e in map(Entry, (p.read_bytes() for p in project.entries()))}
    is_launched = HAS_GPU and backend == "cutedsl"
    assert len(project.entries("result")) == cold.compiles == 1 + is_launched
    assert not [path for path in (project.base / "own").rglob("*") if path.is_file()]

    shutil.rmtree(project.base / "own", ignore_errors=True)  # a fork does not make it
    warm = project.run_cached(script, backend, "warm")
    assert warm.warnings == []
    if right is None:  # with no numbers to check, the program saves itself the compiles
        miss = "would compile"
    assert warm.result == {
        "new process": hit,
        "again": hit,
        "another folder": miss,
        "changed": miss,
    }
    if backend == "tvm_ffi":
        stored = entries["tilelang"].payload("executable.so")
        assert (project.root / "exported.so").read_bytes() == stored
    assert not list((project.base / "tmp").glob("kernelcache-*"))


@needs_nvcc
@needs("cutlass")
@pytest.mark.slow
def test_the_cubin_of_cutedsl_is_kept_and_is_made_in_compile_only_mode(project):
    allow_linking_without_a_driver(project)
    program(
        project,
        """
    with kernelcache.compile_only_mode():
        kernel = tilelang.compile(scale(), **for_cuda("cutedsl"))
    with open(kernel.adapter.libpath.replace(".py", ".cubin"), "rb") as file:
        probe.report(file.read().hex())
    """,
    )
    cold, warm = project.forked(), project.forked()
    assert (cold.compiles, warm.compiles, cold.warnings) == (2, 0, [])
    assert cold.result == warm.result and cold.result.startswith(b"\x7fELF".hex())
    assert outcomes(project) == ["compiled", "compiled", "disk_hit", "disk_hit"]


@pytest.mark.slow
def test_jit_is_cached_in_both_styles_with_sizes_left_open(project):
    program(
        project,
        """
    @tilelang.jit(**C)
    def lazy(factor):
        n = T.dynamic("n")

        @T.prim_func
        def main(A: T.Tensor((n,), "float32"), B: T.Tensor((n,), "float32")):
            with T.Kernel(1):
                for i in T.serial(n):
                    B[i] = A[i] * factor

        return main

    @tilelang.jit(target="c", execution_backend="cython")
    def eager(A, step: float = 1.0):
        n = T.const("n")
        A: T.Tensor[[n], T.float32]
        B = T.empty([n], T.float32)
        with T.Kernel(1):
            for i in T.serial(n):
                B[i] = A[i] + step
        return B

    try:
        lazy(3.0)(torch.ones(2, dtype=torch.int32))
    except Exception as error:
        probe.report(str(error))
    two, three = torch.ones(2), torch.ones(3)
    probe.report([lazy(3.0)(two), lazy(3.0)(three), eager(two, step=4.0)])
    """,
    )
    cold, warm = project.forked(), project.forked()
    assert (cold.compiles, warm.compiles) == (2, 0)
    assert cold.results == warm.results
    assert "dtype" in warm.results[0] and warm.results[1] == [[3, 3], [3, 3, 3], [5, 5]]


@pytest.mark.slow
def test_process_workers_fill_the_cache_after_a_late_enable(project):
    program(
        project,
        """
    if __name__ == "__main__":
        kernelcache.enable()
        funcs = [scale(2.0), calling("not C++"), scale(2.0), scale(3.0)]
        kernels = tilelang.par_compile(
            funcs, executor="process", num_workers=1, ignore_error=True, **C
        )
        probe.report([kernel and kernel(torch.ones(8))[0] for kernel in kernels])
        clear_memory()
        with kernelcache.no_compile():
            tilelang.par_compile(funcs[2:], executor="process", **C)
        probe.report(compiles)
    """,
    )
    run = project.run()
    assert run.results == [[2, None, 2, 3], []]
    assert (run.compiles, len(project.entries("result"))) == (3, 2)


def test_a_failed_compile_raises_as_usual_and_stores_nothing(project):
    program(
        project,
        """
    try:
        on_cpu(calling("not C++"))
    except RuntimeError as error:
        probe.report(str(error)[:18])
    """,
    )
    run = project.forked()
    assert (run.result, run.compiles, project.entries()) == ("Compilation Failed", 1, [])
    assert outcomes(project) == ["error"]


def test_no_compile_names_the_argument_also_in_par_compile(project):
    program(
        project,
        """
    on_cpu(scale(n=8))
    try:
        with kernelcache.no_compile():
            tilelang.par_compile([scale(n=16)], **C)
    except kernelcache.CompileForbidden as error:
        probe.report([error.op, error.reason])
    """,
    )
    run = project.forked()
    op, reason = run.result
    assert (op, run.compiles) == ("tilelang_probe.main", 1)
    assert reason.startswith("argument A was float32[8], now float32[16]")


@pytest.mark.slow
def test_our_switches(project):
    program(project, "    probe.report([on_cpu(scale()), on_cpu(scale())])")
    assert project.forked(env={"KERNELCACHE_DISABLE": 1}).compiles == 1
    assert not (project.entries() or project.events())
    assert project.forked(env={"KERNELCACHE_ADAPTERS": "-tilelang"}).compiles == 1
    assert not project.entries() and list((project.base / "own").rglob("kernel_lib.so"))
    assert project.forked().compiles == 1
    assert project.forked(env={"KERNELCACHE_RECOMPILE": 1}).compiles == 1
    assert "KERNELCACHE_RECOMPILE" in project.reason()


def test_tilelangs_own_switches_keep_their_meaning(project):
    program(
        project,
        """
    def count():
        clear_memory()
        before = len(compiles)
        assert on_cpu(scale()) == 2
        return len(compiles) - before

    usual = tilelang.env.TILELANG_CACHE_DIR
    counts = [count()]
    tilelang.disable_cache()
    counts += [count()]
    tilelang.enable_cache()
    tilelang.env.TILELANG_CACHE_DIR = os.path.abspath("isolated")
    counts += [count(), count()]
    tilelang.env.TILELANG_CACHE_DIR = usual
    counts += [count()]
    os.environ["TILELANG_DISABLE_CACHE"] = "1"
    probe.report([*counts, count()])
    """,
    )
    assert project.forked().result == [1, 1, 1, 0, 0, 1]
    assert project.reason() == "TileLang's cache is switched off"
    assert len(project.entries("result")) == 1
    assert len(project.entries()) == len(list(project.root.glob("isolated/*/entries-v1/*/*")))


@needs_nvcc
def test_a_host_without_the_gpu_compiles_for_the_target_and_launches_nothing(project):
    program(
        project,
        """
    with kernelcache.compile_only_mode():
        kernel = tilelang.compile(scale(), out_idx=[1])
        probe.report([kernel.target.attrs["arch"], kernel(torch.ones(8)).shape])
        tilelang.compile(scale(), out_idx=1, target="cuda")
    with kernelcache.no_compile(), kernelcache.override(target="sm_100a"):
        try:
            tilelang.compile(scale(), out_idx=[1])
        except kernelcache.CompileForbidden as error:
            probe.report(error.reason)
    """,
    )
    run = project.forked(env={"KERNELCACHE_TARGET": "sm_80"})
    assert run.results == [["sm_80", [8]], "target was sm_80, now sm_100a"]
    assert run.compiles == 1


def test_a_described_compile_is_replayed_in_another_checkout(project):
    project.write("include/change.h", 'extern "C" float change(float x) { return x * 5; }')
    project.write("marks.py", "def mark(code, target):\n    return code")
    program(
        project,
        """
    import json, marks
    from kernelcache._adapters.tilelang.description import describe
    from kernelcache._adapters.tilelang.request import Request

    tilelang.register_c_postproc(marks.mark)
    func = calling('#include "change.h"')
    options = {"compile_flags": ["-I", os.path.abspath("include")]}
    options["pass_configs"] = {"tl.disable_safe_memory_legalize": True}
    if os.path.exists("described.json"):
        probe.report(on_cpu(func, **options))
    else:
        with open("described.json", "w") as file:
            json.dump(describe(Request.of(func, C | options)), file)
    """,
    )
    project.write(
        "replay.py",
        """
        import json
        from kernelcache._adapters.tilelang.recording import replay

        replay(json.load(open("described.json")))
        """,
    )
    assert project.forked().compiles == 0
    described = (project.root / "described.json").read_text()
    assert str(project.base) not in described and str(TESTS) not in described
    other = shutil.copytree(project.root, project.base / "other")
    assert project.forked("replay.py", cwd=other).compiles == 1
    run = project.forked()
    assert (run.result, run.compiles) == (5, 0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "backend", ["tvm_ffi", "cython", pytest.param("cutedsl", marks=needs("cutlass"))]
)
def test_a_kernel_replayed_with_no_gpu_runs_on_one(project, backend):
    program(
        project,
        f"""
    import json, sys
    from kernelcache._adapters.tilelang.description import describe
    from kernelcache._adapters.tilelang.recording import replay
    from kernelcache._adapters.tilelang.request import Request

    options = for_cuda({backend!r}) | {{"out_idx": [2]}}
    if sys.argv[1] == "describe":
        with open("described.json", "w") as file:
            json.dump(describe(Request.of(gemm(), options)), file)
    elif sys.argv[1] == "replay":
        replay(json.load(open("described.json")))
    else:
        a, b = torch.randn(2, 256, 256, device="cuda", dtype=torch.float16)
        found = tilelang.compile(gemm(), **options)(a, b)
        probe.report(torch.allclose(found, a @ b, rtol=1e-2, atol=1e-1))
    """,
    )
    project.run_cached("main.py", "describe")
    project.run_cached("main.py", "replay", env={"CUDA_VISIBLE_DEVICES": ""})
    assert project.run_cached("main.py", "run", env={"KERNELCACHE_ON_COMPILE": "error"}).result


def test_a_version_that_does_not_fit_runs_as_without_us(project):
    program(
        project,
        """
    del tilelang.autotuner.tuner.AutoTuner._load_result_from_disk
    kernelcache.enable()
    probe.report(on_cpu(scale()))
    """,
    )
    run = project.run()
    (warning,) = run.warnings
    assert (run.result, project.entries()) == (2, []) and "_load_result_from_disk" in warning
