"""`instrument_triton_kernel` and `instrumented_triton_cache`."""

import subprocess
import sys

import pytest
import triton_harness
from harness import needs

project = triton_harness.project
pytestmark = [pytest.mark.dsl, needs("triton")]

KERNELS = """
    from kernelcache.instrument import instrument_triton_kernel, instrumented_triton_cache
    no_gpu()
    no_launches()

    @instrumented_triton_cache("aten::fill", key_fn=lambda out, BLOCK: f"block {BLOCK}")
    def fill(out, BLOCK: tl.constexpr):
        tl.store(out + tl.arange(0, BLOCK), 1.0)

    @instrument_triton_kernel("aten::zero")
    @triton.autotune(
        [triton.Config({"BLOCK": block}) for block in (16, 32)],
        key=[],
        do_bench=lambda launch, quantiles: [launch() or 1.0],
    )
    @triton.heuristics({"ONE": lambda given: 1})
    @triton.jit
    def zero(out, BLOCK: tl.constexpr, ONE: tl.constexpr):
        tl.store(out + tl.arange(0, BLOCK), 0.0)

    def heard(launches):
        with kernelcache.capture() as events:
            launches()
        return [event for event in events if event.op.startswith("aten::")]
"""


@pytest.mark.parametrize("cache", ["on", "disabled", "never enabled"])
@pytest.mark.slow
def test_each_launch_is_one_event_that_tells_a_compile_from_a_disk_hit(project, cache):
    project.program(
        KERNELS,
        """
        def launches():
            for _ in range(2):
                fill[(1,)](Pointer(), BLOCK=16)
                zero[(1,)](Pointer())

        report([[e.op, e.dsl, e.outcome, e.compiled, e.hits, e.misses] for e in heard(launches)])
        """,
    )
    env = {"on": {}, "disabled": {"KERNELCACHE_DISABLE": 1}, "never enabled": project.plain}[cache]
    cold, warm = project.run(env=env), project.run(env=env)
    assert (cold.compiles, warm.compiles) == (3, 0)
    compiled, ops = "compiled" if cache == "on" else "uncacheable", ("aten::fill", "aten::zero")
    assert cold.result == [
        *([op, "triton", compiled, True, 0, 1] for op in ops),
        *([op, "triton", "memory_hit", False, 1, 1] for op in ops),
    ]
    assert [event[:4] for event in warm.result] == [
        [op, "triton", outcome, False] for outcome in ("disk_hit", "memory_hit") for op in ops
    ]


def test_with_no_listener_a_compile_still_bears_its_name_and_key(project):
    project.program(
        KERNELS,
        """
        @triton.jit
        def other(out):
            tl.store(out, 2.0)

        for block in (16, 16, 16, 32):
            fill[(1,)](Pointer(), BLOCK=block)
        fill.add_pre_run_hook(lambda *args, **kwargs: other[(1,)](Pointer()))
        fill[(1,)](Pointer(), BLOCK=16)
        (event,) = heard(lambda: fill[(1,)](Pointer(), BLOCK=16))
        report([event.outcome, event.key, event.hits, event.misses])
        """,
    )
    assert project.run().result == ["memory_hit", "block 16", 4, 2]
    assert [(event["op"], event["key"]) for event in project.events()] == [
        ("aten::fill", "block 16"),
        ("aten::fill", "block 32"),
        ("main.other", "out=*fp32:16, num_warps=4, num_stages=3"),
    ]


def test_the_proxy_is_the_kernel_in_every_other_way(project):
    project.program(
        KERNELS,
        """
        import copy

        assert isinstance(fill.jit_kernel, triton.JITFunction)
        assert isinstance(zero.jit_kernel, triton.runtime.Autotuner)
        assert (fill.__name__, fill.cache_key) == ("fill", fill.jit_kernel.cache_key)
        assert copy.copy(fill).jit_kernel is fill.jit_kernel
        zero.configs = zero.configs[:1]
        assert len(zero.jit_kernel.configs) == 1
        assert fill.warmup(Pointer(), BLOCK=16, grid=(1,)) is fill[(1,)](Pointer(), BLOCK=16)

        def fails():
            try:
                fill[(1,)](Pointer(), 15, "one too many for key_fn")
            except TypeError:
                pass
            try:
                fill[(1,)](Pointer(), BLOCK=15)
            except triton.CompilationError:
                pass

        report([[event.outcome, event.compiled] for event in heard(fails)])
        """,
    )
    assert project.run().result == [["error", False]] * 2


def test_importing_the_instruments_imports_no_dsl():
    program = (
        "import sys, kernelcache.instrument; print({'triton', 'helion', 'torch'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
