"""TileLang's autotuner."""

import pytest
import tilelang_harness
from harness import needs
from tilelang_harness import program

from kernelcache._model.entry import Entry

pytestmark = needs("tilelang")
project = tilelang_harness.project

TUNED = """
    import pickle, cloudpickle, settings
    from tilelang.autotuner import AutoTuner

    pickle.load = pickle.loads = cloudpickle.load = cloudpickle.loads = None

    def kernel(n=8):
        assert n < 12, "only two candidates compile"
        return scale(settings.FACTOR, n)

    def tune(**profile):
        trials = []
        tuner = AutoTuner.from_kernel(kernel, [{"n": n} for n in (4, 8, 12, 16)])
        tuner.set_compile_args(**C).set_profile_args(backend="wall", **profile)
        options = {"on_trial": lambda trial: trials.append(trial["status"])}
        if not hasattr(tilelang.autotuner.tuner, "TrialReporter"):  # nor a clock for the CPU
            options = {}
            tuner._benchmark_target = lambda **_: (trials.append("ok") or len(trials), None)
        best = tuner.run(warmup=1, rep=1, **options)
        value = best.kernel(torch.ones(best.config["n"]))[0]
        assert best.latency is None or best.kernel.get_tuner_result()["config"] == best.config
        return {"won": [best.config, best.latency], "value": value, "trials": trials.count("ok")}
"""


@pytest.fixture
def tuned(project):
    project.write("settings.py", "FACTOR = 2.0")
    program(project, TUNED + "    probe.report(tune())")
    return project


def results(project):
    entries = (Entry(path.read_bytes()) for path in project.entries())
    return [entry for entry in entries if entry.header.codec == "tuning"]


def test_the_winner_is_kept_as_data_and_follows_what_the_kernel_is(tuned):
    cold, warm = tuned.forked(), tuned.forked()
    assert (cold.compiles, cold.result["trials"], cold.warnings) == (2, 2, [])
    assert (warm.compiles, warm.result) == (0, cold.result | {"trials": 0})
    (entry,) = results(tuned)
    assert b'"latency"' in entry.payload("result") and "GPU model" in entry.header.parts
    assert not [path for path in (tuned.base / "own").rglob("*") if path.is_file()]

    tuned.edit("main.py", "def tune", "other = 'code'\ndef tune")
    assert tuned.forked().result == warm.result
    tuned.edit("settings.py", "2", "3")
    changed = tuned.forked().result
    assert (changed["value"], changed["trials"]) == (3, 2)


def test_a_job_of_several_ranks_shares_only_what_is_named(tuned):
    rank = {"RANK": 0, "WORLD_SIZE": 2}
    assert [tuned.forked(env=rank).result["trials"] for _ in "ab"] == [2, 2]
    assert results(tuned) == []
    rank["KERNELCACHE_SHARE_TUNING"] = "kernel"
    assert [tuned.forked(env=rank).result["trials"] for _ in "ab"] == [2, 0]
    again = tuned.forked(env={"TILELANG_AUTO_TUNING_DISABLE_CACHE": 1})
    assert (again.result["trials"], again.compiles) == (2, 0)


@pytest.mark.slow
def test_failures_are_remembered_newcomers_are_timed_and_ranks_reuse_a_plain_kernel(project):
    program(
        project,
        """
    import sys
    from tilelang.autotuner import AutoTuner

    @T.prim_func
    def only_for_gpus(A: T.Tensor((8,), "float32"), B: T.Tensor((8,), "float32")):
        with T.Kernel(1):
            T.sync_grid()

    def kernel(n=8):
        return scale(2.0, n) if n else only_for_gpus

    def tune(*sizes):
        timed = []
        tuner = AutoTuner.from_kernel(kernel, [{"n": n} for n in sizes])
        tuner.set_compile_args(**C).set_profile_args(backend="wall")

        def benchmark(jit_kernel, **_):
            timed.append(int(jit_kernel.params[0].shape[0]))
            return 1 / timed[-1], None

        tuner._benchmark_target = benchmark
        before = len(compiles)
        probe.report([tuner.run().config["n"], sorted(timed), len(compiles) - before])

    exec(sys.argv[1])
    """,
    )
    project.forked("main.py", "with kernelcache.compile_only_mode(): tune(4, 8, 0)")
    strict = project.forked("main.py", "with kernelcache.no_compile(): tune(4, 8, 0)")
    assert strict.result == [8, [4, 8], 0]
    assert project.forked("main.py", "tune(12, 4, 8, 0)").result == [12, [8, 12], 1]
    # Nothing is known of what the failing candidate's operation waits for.
    rank = project.forked("main.py", "tune(4, 8, 0); tune(4, 12); tune(12, 4)", env={"RANK": 0})
    assert rank.results == [[8, [4, 8], 0], [12, [4, 12], 0], [12, [], 0]]


def test_compile_only_mode_compiles_every_candidate_and_tunes_nothing(tuned):
    program(
        tuned,
        TUNED
        + """
    try:
        with kernelcache.no_compile():
            tune()
    except kernelcache.CompileForbidden as error:
        probe.report(error.reason)
    with kernelcache.compile_only_mode():
        probe.report(tune()["won"])
    """,
        "ahead.py",
    )
    ahead = tuned.forked("ahead.py")
    assert (ahead.results, ahead.compiles) == (["first compile", [{"n": 4}, None]], 2)
    assert results(tuned) == []
    program(
        tuned,
        TUNED
        + """
    for reference in (lambda a: a * 2, lambda a: a * 2, lambda a: a + a):
        supply = lambda params: [torch.ones(int(params[0].shape[0]))]
        probe.report(tune(ref_prog=reference, supply_prog=supply)["trials"])
    """,
    )
    later = tuned.forked()
    assert (later.results, later.compiles) == ([2, 0, 2], 0)


DECORATED = """
    @tilelang.autotune(configs=[{"block": 64}, {"block": 128}], warmup=1, rep=3)
    @tilelang.jit(out_idx=[2])
    def matmul(n, block=32):
        return gemm(n, block)

    a, b = torch.randn(2, 256, 256, device="cuda", dtype=torch.float16)
    for kernel in (matmul(256), matmul(256, block=64)):
        assert torch.allclose(kernel(a, b), a @ b, rtol=1e-2, atol=1e-1)
    probe.report(matmul(256).get_tuner_result())
"""


@pytest.mark.gpu
def test_the_decorator_tunes_once_on_the_gpu(project):
    program(project, DECORATED)
    cold, warm = project.run_cached(), project.run_cached()
    assert (cold.compiles, warm.compiles, warm.result) == (2, 0, cold.result)
    assert "Tuned Latency" in cold.stdout and "Tuned Latency" not in warm.stdout
    (entry,) = results(project)
    assert entry.header.parts["GPU model"].startswith("NVIDIA")


@pytest.mark.gpu
def test_an_eager_kernel_with_given_inputs_and_grouped_compiles_tune_once(project):
    program(
        project,
        """
    from tilelang.autotuner import AutoTuner, set_autotune_inputs

    @tilelang.autotune(configs=[{"block": 128}, {"block": 256}], warmup=1, rep=3)
    @tilelang.jit
    def double(A, block: int = 128):
        n = T.const("n")
        A: T.Tensor[[n], T.float32]
        B = T.empty([n], T.float32)
        with T.Kernel(n // block) as x:
            for i in T.Parallel(block):
                B[x * block + i] = A[x * block + i] * 2
        return B

    ones = torch.ones(1024, device="cuda")
    with set_autotune_inputs(ones):
        probe.report(double(ones).sum())

    def kernel(n=8):
        return scale(3.0, n)

    tuner = AutoTuner.from_kernel(kernel, [{"n": 4}, {"n": 8}]).set_compile_args(out_idx=[1])
    best = tuner.run(warmup=1, rep=3, enable_grouped_compile=True)
    probe.report(best.kernel(ones[: best.config["n"]])[0])
    """,
    )
    cold, warm = project.run_cached(), project.run_cached()
    assert (cold.results, warm.results, cold.warnings) == ([2048, 3], [2048, 3], [])
    assert len(results(project)) == 2 and "Tuned Latency" not in warm.stdout


def test_the_decorator_forgets_a_stand_in_and_leaves_given_arguments_alone(project):
    program(
        project,
        """
    @tilelang.autotune(configs=lambda factor, **given: [{"n": 4}, {"n": 8}])
    @tilelang.jit(**C)
    def kernel(factor, n=4):
        return scale(factor, n)

    with kernelcache.compile_only_mode():
        kernel(2.0)
    probe.report([len(compiles), len(kernel._tuner_cache), kernel(2.0, n=8)(torch.ones(8))[0]])
    """,
    )
    run = project.forked()
    assert (run.result, run.compiles, results(project)) == ([2, 0, 2], 2, [])


@pytest.mark.slow
def test_a_long_list_is_timed_briefly_and_its_close_candidates_in_full(project):
    program(
        project,
        """
    from tilelang.autotuner import AutoTuner

    def kernel(n=8, label=0):
        return scale(2.0, n)

    def benchmark(jit_kernel, rep, **_):
        timed.append([int(jit_kernel.params[0].shape[0]), rep])
        return 1 / timed[-1][0], None

    configs = [{"n": 4, "label": label} for label in range(7)] + [{"n": 8}]
    tuner, timed = AutoTuner.from_kernel(kernel, configs), []
    tuner.set_compile_args(**C)._benchmark_target = benchmark
    probe.report([tuner.run().config, sorted(timed)])
    """,
    )
    # Some are timed again, to see how steady the timings are.
    assert project.forked().result == [{"n": 8}, [*[[4, 10]] * 10, [8, 10], [8, 100]]]
