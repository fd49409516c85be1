"""Tuning results of `@triton.autotune`, alone and in jobs of several ranks."""

import gc
import weakref
from importlib.util import find_spec
from pathlib import Path

import pytest
import triton_harness
import tunings as plain
from harness import needs

from kernelcache._host import ranks
from kernelcache._tuning import tuning

project = triton_harness.project
ON_TRITON = [pytest.mark.dsl, needs("triton")]

# The benchmark is the one part that needs a GPU, and Triton takes it as an argument.
TUNED = """
    import cfg
    no_gpu()
    no_launches()
    FASTEST, RANK = int(os.environ.get("FASTEST", 32)), os.environ.get("RANK", "0")
    benchmarked, zeroed = [], []

    def benchmark(launch, quantiles):
        launch()
        benchmarked.append(launched[-1])
        if os.environ.get("BARRIER"):
            touch(f"barrier-{RANK}-{len(benchmarked)}")
            wait_for(*(f"barrier-{rank}-{len(benchmarked)}" for rank in (0, 1)))
        return [1.0 if launched[-1] == FASTEST else 2.0] * 3

    launched = []
    configs = [
        triton.Config({"BLOCK": block}, pre_hook=lambda given: launched.append(given["BLOCK"]))
        for block in (16, 32)
    ]

    @triton.autotune(configs, key=["n"], do_bench=benchmark, reset_to_zero=["out"])
    @triton.heuristics({"EVEN": lambda given: given["n"] % 2 == 0})
    @triton.jit
    def fill(out, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
        tl.store(out + tl.arange(0, BLOCK), cfg.N)

    def launch(n=64):
        out = Pointer()
        out.zero_ = lambda: zeroed.append(n)
        del benchmarked[:], zeroed[:]
        fill[(1,)](out, n)
        report([fill.best_config.kwargs["BLOCK"], len(benchmarked), bool(zeroed)])
"""


@pytest.fixture
def tuned(project):
    project.write("cfg.py", "N = 1")
    project.program(TUNED, "for n in sys.argv[1:] or [64]: launch(int(n))")
    return project


def rank(number, **more):
    return {"RANK": number, "WORLD_SIZE": 2, "FASTEST": (16, 32)[number], **more}


def tunings(project):
    return [event for event in project.events() if event["op"].startswith("tuning of")]


class TestTriton:
    pytestmark = ON_TRITON

    def test_inductors_choice_of_ptxas_does_not_tune_again_but_the_users_does(self, tuned):
        tuned.write("torch/__init__.py", "raise ImportError")
        real = f"{Path(find_spec('triton').origin).parent}/backends/nvidia/bin/ptxas"
        tuned.run()
        benchmarks = []
        for name in ("torch/bin/ptxas", "mine/ptxas"):
            ptxas = tuned.write(name, f'#!/bin/sh\nexec {real} "$@" # {name}\n')
            ptxas.chmod(0o755)
            run = tuned.run(env={"TRITON_PTXAS_PATH": ptxas})
            benchmarks.append((run.result[1], run.compiles))
        assert benchmarks == [(0, 1), (2, 2)]

    def test_a_result_is_reused_until_what_it_depends_on_changes(self, tuned):
        assert tuned.run().result == [32, 2, True]
        tuned.edit("main.py", "no_gpu()", "no_gpu()\n")
        warm = tuned.run("main.py", 64, 128, env={"FASTEST": 16})
        assert warm.results == [[32, 0, True], [16, 2, True]]
        tuned.edit("cfg.py", "1", "2")
        tuned.run()
        assert [(event["outcome"], event["reason"]) for event in tunings(tuned)] == [
            ("compiled", "first compile"),
            ("disk_hit", ""),
            ("compiled", "argument n was 64, now 128"),
            ("compiled", "constant main.cfg.N was 1, now 2"),
        ]
        assert not tuned.tritons.exists()
        # The candidates' own events have their time.
        assert {event["compile_ms"] for event in tunings(tuned)} == {0}

    def test_a_warm_and_a_cold_rank_both_reach_the_barrier_in_the_benchmark(self, tuned):
        tuned.run()
        cold = {"KERNELCACHE_DIR": tuned.base / "cold-cache"}
        ranks = [tuned.start(env=rank(0, BARRIER=1)), tuned.start(env=rank(1, BARRIER=1) | cold)]
        assert [one.finish(timeout=100).result for one in ranks] == [[16, 2, True], [32, 2, True]]

    def test_ranks_on_one_cold_cache_do_not_wait_for_each_other_to_tune(self, tuned):
        other = {"BARRIER": 1, "KERNELCACHE_SHARE_TUNING": "other_*"}
        runs = [
            one.finish(timeout=100) for one in [tuned.start(env=rank(n, **other)) for n in (0, 1)]
        ]
        assert [run.result for run in runs] == [[16, 2, True], [32, 2, True]]
        assert sum(run.compiles for run in runs) == 2

    def test_where_asked_one_rank_tunes_and_all_use_its_winner(self, tuned):
        ranks = [tuned.start(env=rank(n, KERNELCACHE_SHARE_TUNING="x,fi*")) for n in (0, 1)]
        winners, benchmarks, _ = zip(*(one.finish().result for one in ranks), strict=True)
        assert (len(set(winners)), sorted(benchmarks)) == (1, [0, 2])

    def test_compile_only_mode_compiles_every_candidate_and_tunes_nothing(self, tuned):
        tuned.program(
            TUNED,
            """
            with kernelcache.compile_only_mode():
                launch()
            if sys.argv[1:]:
                with kernelcache.no_compile():
                    launch()
            """,
        )
        ahead = tuned.run()
        assert (ahead.result, ahead.compiles, tunings(tuned)) == ([16, 0, False], 2, [])
        later = tuned.run("main.py", "then launch")
        assert (later.results[1], later.compiles) == ([32, 2, True], 0)

    def test_a_benchmark_in_which_nothing_ran_is_not_stored(self, tuned):
        tuned.edit("main.py", "fill[(1,)](out, n)", "fill.run(out, n, grid=(1,), warmup=True)")
        tuned.run()
        tuned.edit("main.py", "warmup=True", "warmup=False")
        tuned.edit("main.py", "1.0 if launched[-1] == FASTEST else 2.0", "float('inf')")
        assert tuned.run().result[1] == 2
        assert [event["outcome"] for event in tunings(tuned)] == ["uncacheable"]


def tune_counting(calls, result=7):
    def tune():
        calls.append(1)
        return result, result

    return plain.tuned("kernels.gemm", tune, int)


@pytest.fixture
def alone(monkeypatch):
    for rank_variable, sizes in ranks._LAUNCHERS.items():
        for name in (rank_variable, *sizes):
            monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("variables", "reused"),
    [
        ({}, True),
        ({"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}, True),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "1"}, True),
        ({"SLURM_PROCID": "0"}, True),
        ({"RANK": "0"}, False),
        ({"WORLD_SIZE": "8"}, False),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "2"}, False),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, False),
        ({"PMI_SIZE": "2"}, False),
        ({"WORLD_SIZE": "8", "KERNELCACHE_SHARE_TUNING": "*"}, True),
        ({"WORLD_SIZE": "8", "KERNELCACHE_SHARE_TUNING": "kernels.*"}, True),
        ({"WORLD_SIZE": "8", "KERNELCACHE_SHARE_TUNING": "gemm"}, True),
        ({"WORLD_SIZE": "8", "KERNELCACHE_SHARE_TUNING": "gemv"}, False),
        ({"KERNELCACHE_DISABLE": "1"}, False),
        ({"KERNELCACHE_RECOMPILE": "1"}, False),
    ],
)
def test_when_a_result_is_reused(alone, monkeypatch, variables, reused):
    calls = []
    tune_counting(calls)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert (tune_counting(calls), len(calls)) == (7, 1 if reused else 2)


def test_another_gpu_model_tunes_again(alone, monkeypatch):
    from kernelcache import capture
    from kernelcache._host.device import Gpu

    monkeypatch.delitem(tuning.sys.modules, "torch.cuda", raising=False)
    with capture() as events:
        for model in ("H100", "H200", "H100"):
            monkeypatch.setattr(tuning.target, "gpus", lambda model=model: (Gpu(model, 9, 0),))
            tune_counting([])
    assert [event.reason for event in events] == [
        "first compile",
        "GPU model was H100, now H200",
        "",
    ]


@needs("torch")
def test_ranks_that_only_torch_knows_of_count_too(project):
    project.write(
        "main.py",
        """
        import probe, torch.distributed as dist
        from torch.testing._internal.distributed.fake_pg import FakeStore
        from kernelcache._tuning import tuning

        before = tuning.is_shared("kernel")
        dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
        probe.report([before, tuning.is_shared("kernel")])
        """,
    )
    assert project.run().result == [True, False]


@needs("quack")
def test_quacks_autotuner_shares_the_mechanism(project):
    project.write(
        "main.py",
        """
        import os, probe, torch, kernelcache, quack.cache
        from quack import autotuner

        if not torch.cuda.is_available():
            autotuner._gpu_warmup = lambda: None
        ran, TILES, broken, build = [], [16, 32], None, int

        def benchmark(launch, quantiles):
            launch()
            return [1.0 if ran[-1] == fastest else 2.0] * 3

        def launch(rows=4, flag=False):
            @autotuner.autotune(
                [autotuner.AutotuneConfig(tile=tile) for tile in TILES], do_bench=benchmark
            )
            def scale(x, flag, tile):
                assert tile != broken
                build(tile)
                ran.append(tile)

            del ran[:]
            scale(torch.zeros(rows, 8), flag)
            probe.report(ran)

        fastest = 32
        with kernelcache.compile_only_mode():
            launch()
        launch()
        fastest = 16
        launch()
        launch(rows=8)
        os.environ["QUACK_FORCE_CACHE_UPDATE"] = "1"
        launch()
        del os.environ["QUACK_FORCE_CACHE_UPDATE"]
        launch()
        probe.report(os.path.exists(os.environ["QUACK_HOME"]))
        os.environ["WORLD_SIZE"] = "2"
        launch()
        os.environ["KERNELCACHE_SHARE_TUNING"] = "scale"
        launch()

        TILES += [64]
        launch()
        launch(flag=True)
        broken = 16
        launch()
        launch()

        @quack.cache.jit_cache
        def build(tile):
            probe.compiled()
            assert tile != 64, "too wide"
            return b"kernel"

        broken, fastest = None, 32
        with kernelcache.compile_only_mode():
            launch(rows=2)
        build.cache_clear()
        with kernelcache.no_compile():
            launch(rows=2)
            TILES += [128]
            try:
                launch(rows=2)
            except kernelcache.CompileForbidden:
                probe.report("forbidden")
        """,
    )
    run = project.run()
    assert run.results == [
        *([16, 32, 16], [16, 32, 32], [32], [16, 32, 16], [16, 32, 16], [16]),
        *(False, [16, 32, 16], [16]),
        *([16, 64, 16], [16], [32, 64, 32], [32]),
        *([16, 32, 16], [16, 32, 32], "forbidden"),
    ]
    assert run.compiles == 3
    assert run.warnings == []
    candidates = project.cli("show", "scale", "--json").json()["candidates"]
    built = {e["entry"] for e in project.events() if e["op"].endswith("build") and e["compiled"]}
    assert {one["entry"] for one in candidates if one["ms"]} == built
    assert "argument x was torch.float32 of shape (4, 8)" in tunings(project)[2]["reason"]


def test_a_tuning_lets_go_of_its_arguments_with_no_garbage_collection(monkeypatch):
    """torch's CUDA graphs raise if a tensor that was benchmarked outlives its call."""

    class Tensor:
        def search(self):
            return "fast", "fast"

    monkeypatch.setattr(tuning, "gpu_model", lambda: "none")
    gc.disable()
    try:
        for _ in ("miss", "hit"):
            held = weakref.ref(tensor := Tensor())
            assert plain.tuned("kernels.fill", tensor.search) == "fast"
            del tensor
            assert held() is None
    finally:
        gc.enable()
