"""quack and the copy of it in torch, under `kernelcache run`."""

import pytest
from cute_programs import traced
from harness import HAS_GPU, TESTS, needs

pytestmark = [pytest.mark.dsl, needs("cutlass", "tvm_ffi")]
PROGRAMS = TESTS / "programs"


@needs("quack")
@pytest.mark.slow
def test_quacks_kernels_under_our_decorator(project):
    program = PROGRAMS / "quack_kernels.py"
    project.env |= {"RANK": "0", "WORLD_SIZE": "2"}  # where the most is refused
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
@pytest.mark.slow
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
@pytest.mark.slow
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
            # The entry is there a moment before its worker has finished.
            while pool.stats()["done"] + pool.stats()["failed"] < 1:
                time.sleep(0.05)
            probe.report([pool.stats(), os.getpid()])
    """
    stats, pid = project.run_cached("main.py", polling, env={"QUACK_COMPILE_WORKERS": 1}).result
    assert stats == {"submitted": 1, "done": 1, "failed": 0, "errors": []}
    worker, caller = sorted(project.events(), key=lambda event: event["pid"] == pid)
    assert (worker["outcome"], worker["pid"] != pid) == ("compiled", True)
    assert (caller["outcome"], caller["reason"]) == ("disk_hit", "")


@pytest.mark.slow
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


@needs("quack")
def test_a_hit_loads_few_of_our_modules(project):
    """Each one costs every process about a third of a millisecond."""
    project.write("main.py", "import sys; sys.modules['jax'] = None" + QUACK)
    imported = "[n for n, m in sys.modules.items() if n.startswith('kernelcache') and m.__spec__]"
    code = f"build(256); probe.report({imported})"
    cold, warm = (project.run_cached("main.py", code) for _ in range(2))
    assert (cold.compiles, warm.compiles) == (1, 0)
    assert len(warm.result) <= 91, sorted(warm.result)
