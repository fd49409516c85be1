"""A warm start does no work for a compiler that it never runs, and the job behaves the same."""

import sys

import pytest
from harness import needs

pytestmark = needs("torch")

FINALIZERS = """
    import gc, sys, probe

    class Cycle:
        def __init__(self, name):
            self.name, self.itself = name, self

        def __del__(self):
            print("finalized", self.name)

    if "freeze" in sys.argv:
        gc.freeze()
    frozen, dropped, kept, collections = gc.get_freeze_count(), Cycle("early"), Cycle("at exit"), []
    gc.callbacks.append(lambda _, about: collections.append(about["generation"]))
    usual = gc.get_threshold()
    import torch

    count = collections.count(2)
    gc.callbacks.pop()
    del dropped
    gc.collect()
    print("collected")
    is_as_usual = gc.isenabled() and gc.get_threshold() == usual
    probe.report([count, is_as_usual, gc.get_freeze_count() >= frozen // 2])
"""
SETS_A_THRESHOLD = """
    import gc, os

    assert gc.get_threshold()[2] > 6
    if not os.fork():
        os._exit(min(gc.get_threshold()[2], 99))
    in_child = os.waitstatus_to_exitcode(os.wait()[1])
    gc.set_threshold(900)
"""


def test_importing_torch_runs_no_full_collection_and_finalizers_still_run(project):
    project.write("main.py", FINALIZERS)
    # The tests' own sitecustomize changes the collector.
    project.write("plain/sitecustomize.py", "")
    env = {"PYTHONPATH": f"{project.root / 'plain'}:{project.env['PYTHONPATH']}"}
    for arguments in ((), ("freeze",)):
        run = project.run_cached("main.py", *arguments, env=env)
        count, is_as_usual, is_still_frozen = run.result
        assert count == 0 and is_as_usual and is_still_frozen
        said = [line for line in run.stdout.splitlines() if not line.startswith("@")]
        # Python never collects a module that the program has frozen.
        assert said == ["finalized early", "collected", "finalized at exit"][: 3 - len(arguments)]


def test_the_thresholds_are_the_programs_own_after_an_import_and_in_a_fork(project):
    project.write("transformers.py", SETS_A_THRESHOLD)
    start = "import gc, probe; gc.set_threshold(500, 5, 6); import transformers"
    project.write("main.py", f"{start}; probe.report([transformers.in_child, gc.get_threshold()])")
    assert project.run_cached("main.py").result == [6, [900, 5, 6]]


# With no GPU, the program does by hand what torch does for a graph on one.
WORKERS = """
    import sys, torch, probe
    from torch._inductor import async_compile, codecache, compile_fx

    hashed, hash_source = [], codecache.build_code_hash.__code__
    sys.setprofile(lambda frame, *_: frame.f_code is hash_source and hashed.append(1))
    key = async_compile.torch_key().hex()
    sys.setprofile(None)

    compiler = async_compile.AsyncCompile()
    compiler.wakeup()
    kernel = codecache.LambdaFuture(lambda: "stored")
    async_compile.CompiledTritonKernels.save("source", kernel)
    assert compiler.triton("name", "source") == "stored"
    torch.compile(lambda x: x @ x)(torch.ones(2, 2))
    pools = list(async_compile._pool_set)
    probe.report([len(pools), bool(hashed), key == codecache.torch_key.__wrapped__().hex()])
    for pool in pools:  # they would take seconds to start, only to be told to end
        pool.running = False
        pool.process.kill()
"""


@pytest.mark.slow
def test_workers_start_and_torch_is_hashed_only_where_something_compiles(project):
    project.write("main.py", WORKERS)
    env = {"TORCHINDUCTOR_COMPILE_THREADS": 2, "TORCHINDUCTOR_CACHE_DIR": project.base / "torch"}
    assert project.run_cached(env=env).result == [1, True, True]
    warm = project.run_cached(env=env)
    assert (warm.result, warm.warnings) == ([0, False, True], [])


@pytest.mark.slow
@needs("cutlass", "quack")
def test_a_cold_job_prints_no_error_at_its_exit(project):
    """On torch 2.11, a class of the compiler keeps fake tensors, whose end needs torch."""
    main = """
        import atexit, gc, cutlass, quack, torch
        atexit.register(setattr, gc, "freeze", int)  # or the tests' own handler would hide it
        from quack.softmax import Softmax
        Softmax.compile(cutlass.BFloat16, cutlass.BFloat16, 512)
        torch.compile(lambda x: x @ x)(torch.ones(2, 2))
        Softmax.compile(cutlass.BFloat16, cutlass.BFloat16, 256)
    """
    project.write("main.py", main)
    command = ("-m", "kernelcache", "run", "--", sys.executable, "main.py")
    run = project.run(*command, env={"TORCHINDUCTOR_CACHE_DIR": project.base / "torch"})
    assert "Exception ignored" not in run.stderr
