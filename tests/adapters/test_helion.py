"""Helion's kernels and tuning results, as far as they go without a GPU."""

import textwrap

import pytest
import triton_harness
from harness import HAS_GPU, needs

project = triton_harness.project
pytestmark = [needs("helion"), pytest.mark.skipif(HAS_GPU, reason="test_triton_gpu.py covers it")]

ADD = """
    sys.modules["jax"] = None  # Helion would import it for another back end
    import torch, helion, helion.language as hl
    from helion.autotuner import FiniteSearch
    from kernelcache.instrument import instrumented_helion_kernel
    no_gpu()
    no_launches()
    x, searches = torch.zeros(256), []
    CONFIGS = [helion.Config(block_sizes=[size]) for size in (32, 64)]

    def search(self):
        \"""Timing needs a GPU. Candidates are compiled as in a real search, and the last wins.\"""
        searches.append(1)
        for config in self.configs:
            self.kernel.compile_config(config)(*self.args)
        return config

    FiniteSearch.autotune = search

    def add(x):
        out = torch.empty_like(x)
        for tile in hl.tile(x.size(0)):
            out[tile] = x[tile] + STEP
        return out

    STEP = 1

    def call(kernel, x=x):
        del searches[:]
        with kernelcache.capture() as events:
            kernel(x)
        config = kernel.bind((x,))._config
        report([config and config.block_sizes, len(searches), [e.outcome for e in events]])
"""


OWN_CACHE = """
    from helion.autotuner import base_cache, local_cache

    # Its key asks for the GPU's name, and its search for timings.
    os.environ["HELION_AUTOTUNER"] = "PatternSearch"  # the default needs scikit-learn
    own = local_cache.LocalAutotuneCache
    own._generate_key = lambda self: base_cache.LooseAutotuneCacheKey((), (), "", "", "", "")
    own._run_autotune_trials = lambda self: searches.append(1) or CONFIGS[0]
    for folder in ("first", "second"):
        with kernelcache.override(dir=folder):
            call(helion.kernel(add))
"""


@pytest.fixture(autouse=True)
def with_torch(project):
    project.env["WITH_TORCH"] = "1"


@pytest.mark.slow
def test_the_winner_and_its_kernel_are_stored_and_no_candidate_is(project):
    project.program(
        ADD,
        """
        tuned = lambda: helion.kernel(add, configs=CONFIGS)
        call(tuned())
        if sys.argv[1:]:
            call(tuned(), torch.zeros(512))
            os.environ["WORLD_SIZE"] = "2"
            call(tuned())
            del os.environ["WORLD_SIZE"]
            exec(sys.argv[1])
        """,
    )
    cold = project.run()
    assert cold.result == [[64], 1, ["compiled", "compiled"]]
    assert (cold.compiles, len(project.entries("result")), cold.warnings) == (3, 2, [])
    project.edit("main.py", "no_gpu()", "no_gpu()\n")
    elsewhere = dict.fromkeys(("HELION_CACHE_DIR", "TRITON_CACHE_DIR"), project.base / "new")
    warm = project.run("main.py", textwrap.dedent(OWN_CACHE), env=elsewhere)
    assert [result[:2] for result in warm.results[:3]] == [[[64], 0], [[64], 1], [[64], 1]]
    searched, in_helions_cache = warm.results[3:]
    assert (searched[1], searched[2][0]) == (1, "compiled")
    assert (in_helions_cache[1], in_helions_cache[2][0]) == (0, "disk_hit")
    assert warm.results[0][2] == ["disk_hit", "disk_hit"]
    assert project.events()[4]["reason"].startswith("argument x was (float32, ([256])")


@pytest.mark.slow
def test_instrumented_kernels_and_the_modes(project):
    project.program(
        ADD,
        """
        regular = instrumented_helion_kernel("aten::add", configs=CONFIGS)(add)
        assert isinstance(regular.helion_kernel, helion.Kernel) and regular.name == "add"
        try:
            with kernelcache.no_compile():
                regular(x)
        except kernelcache.CompileForbidden as error:
            report([error.op, len(searches)])
        launch = triton.compiler.CompiledKernel.run
        del triton.compiler.CompiledKernel.run
        with kernelcache.compile_only_mode():
            call(regular)
        triton.compiler.CompiledKernel.run = launch
        call(regular)
        call(regular)

        aot = instrumented_helion_kernel(
            "aten::aot", aot=True, key_fn=lambda x: x.numel(), config=CONFIGS[0]
        )(add)
        assert aot.settings.autotune_cache == "AOTAutotuneCache"
        aot(x)
        """,
    )
    assert project.run().results == [
        ["aten::add", 0],
        [None, 0, ["compiled"]],
        [[64], 1, ["compiled"]],
        [[64], 0, ["memory_hit"]],
    ]
    last = project.events()[-1]
    assert [last[name] for name in ("op", "dsl", "key", "compiled")] == [
        "aten::aot",
        "helion",
        "256",
        True,
    ]


@pytest.mark.slow
def test_a_newcomer_meets_only_the_winner_and_a_winner_that_fails_is_dropped(project):
    project.program(
        ADD,
        """
        def search(self):
            searches.extend(self.configs)
            return [one for one in self.configs if one.block_sizes[0] <= most][-1]

        def launch(kernel, *args):
            if f"{most * 2}" in kernel.asm["ttir"].partition("make_range")[2][:20]:
                raise triton.OutOfResources(2, 1, "shared memory")

        FiniteSearch.autotune, triton.compiler.CompiledKernel.run, most = search, launch, 128
        call(helion.kernel(add, configs=CONFIGS))
        CONFIGS.append(helion.Config(block_sizes=[128]))
        call(helion.kernel(add, configs=CONFIGS))
        most = 64
        call(helion.kernel(add, configs=CONFIGS))
        call(helion.kernel(add, configs=CONFIGS))
        """,
    )
    results = [result[:2] for result in project.run().results]
    assert results == [[[64], 2], [[128], 2], [[64], 3], [[64], 0]]
