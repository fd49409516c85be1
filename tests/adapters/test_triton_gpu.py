"""On a GPU: the right numbers cold, warm, and warm from our folder alone."""

import shutil

import pytest
import triton_harness
from harness import needs
from triton_harness import files_in

project = triton_harness.project
pytestmark = [pytest.mark.gpu, needs("torch", "triton")]

START = """
    import torch
    torch.manual_seed(0)
    x, y = torch.randn(2, 1000, 96, device="cuda")
"""
ADD = """
    @triton.jit
    def add(x, y, out, n, BLOCK: tl.constexpr):
        offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        inside = offsets < n
        total = tl.load(x + offsets, mask=inside) + tl.load(y + offsets, mask=inside)
        tl.store(out + offsets, total, mask=inside)

    def is_right(kernel, **options):
        out = torch.zeros_like(x)
        grid = lambda given: (triton.cdiv(x.numel(), given["BLOCK"]),)
        kernel[grid](x, y, out, x.numel(), **options)
        return torch.equal(out, x + y)
"""
AUTOTUNED = """
    from kernelcache.instrument import instrument_triton_kernel
    configs = [triton.Config({"BLOCK": block}) for block in (128, 256, 1024)]
    report(is_right(instrument_triton_kernel("add")(triton.autotune(configs, key=["n"])(add))))
"""
IN_A_GRAPH = """
    from kernelcache.instrument import instrument_triton_kernel
    torch._inductor.config.compile_threads = 1
    configs = [triton.Config({"BLOCK": block}) for block in (128, 256)]
    tuned, named = triton.autotune(configs, key=["n"])(add), instrument_triton_kernel("add")(add)

    @torch.compile(fullgraph=True)
    def twice(x, y):
        first, second, n = torch.empty_like(x), torch.empty_like(x), x.numel()
        tuned[lambda given: (triton.cdiv(n, given["BLOCK"]),)](x, y, first, n)
        wrapped[(triton.cdiv(n, 64),)](first, y, second, n, BLOCK=64)
        return second

    wrapped = named.jit_kernel
    assert torch.library.wrap_triton(wrapped)
    report(torch.equal(twice(x, y), x + y + y))
"""
HELION = """
    import helion, helion.language as hl
    from kernelcache.instrument import instrumented_helion_kernel

    @instrumented_helion_kernel("add", %s)
    def add(x, y):
        out = torch.empty_like(x)
        for tile in hl.tile(x.size()):
            out[tile] = x[tile] + y[tile]
        return out

    if __name__ == "__main__":
        report(torch.equal(add(x, y), x + y))
"""
LISTED = "configs=[helion.Config(block_sizes=[n, 32]) for n in (8, 16, 32)]"
SEARCHED = """autotune_effort="quick", autotune_max_generations=1, autotune_budget_seconds=9"""
MODEL = """
    torch._inductor.config.compile_threads = int(os.environ["THREADS"])
    if torch._inductor.config.compile_threads > 1:
        from torch._inductor.async_compile import AsyncCompile
        AsyncCompile.wait_pool_ready()
    layers = torch.nn.Linear(96, 64), torch.nn.GELU(), torch.nn.LayerNorm(64), torch.nn.Softmax(0)
    model = torch.nn.Sequential(*layers).cuda()
    with torch.no_grad():
        report(torch.allclose(torch.compile(model)(x), model(x), atol=1e-5))
"""


def run_rightly(project, **options):
    """The outcomes of the run's events, whichever of its processes they came from."""
    seen = len(project.events())
    run = project.run(env={"WITH_TORCH": 1}, **options)
    assert (run.result, run.warnings) == (True, [])
    return run, {event["outcome"] for event in project.events()[seen:]} - {"traced"}


def delete_the_libraries_caches(project):
    for folder in project.base.glob("*-cache"):
        shutil.rmtree(folder)


@pytest.mark.parametrize(
    "program",
    [
        pytest.param(ADD + "\n    report(is_right(add, BLOCK=128))", id="plain"),
        pytest.param(ADD + AUTOTUNED, id="autotuned"),
        pytest.param(HELION % LISTED, id="helion-listed", marks=needs("helion")),
        pytest.param(HELION % "aot=True", id="helion-aot", marks=needs("helion")),
        pytest.param(ADD + IN_A_GRAPH, id="own-kernels-in-a-graph"),
        pytest.param(HELION % SEARCHED, id="helion-searched", marks=needs("helion")),
    ],
)
def test_kernels(project, program):
    project.program(START, program)
    assert "compiled" in run_rightly(project)[1]
    if "helion" in program:
        stored = [entry.read_bytes() for entry in project.entries("result")]
        assert sum(b'"codec":"triton",' in entry for entry in stored) == 1
    for prepare in (lambda _: None, delete_the_libraries_caches):
        prepare(project)
        run, outcomes = run_rightly(project)
        assert (run.compiles, outcomes - {"disk_hit"}) == (0, set())


@pytest.mark.parametrize("threads", [1, 2])
def test_a_compiled_model(project, threads):
    project.program(START, MODEL)
    project.env["THREADS"] = threads
    assert "compiled" in run_rightly(project)[1]
    kernels = [event for event in project.events() if event["op"].startswith("triton_")]
    compiled = [event["entry"] for event in kernels if event["compiled"]]
    assert compiled and len(compiled) == len(set(compiled))
    assert len({event["pid"] for event in project.events()}) > 1 or threads == 1
    for path in files_in(project.tritons):  # warm, with the graph cache and a damaged folder
        path.write_bytes(b"")
    assert run_rightly(project)[1] <= {"disk_hit"}
    delete_the_libraries_caches(project)
    assert run_rightly(project)[1] == {"disk_hit"}


def test_compile_only_mode_launches_nothing(project):
    project.program(
        START,
        ADD,
        """
        with kernelcache.compile_only_mode():
            assert not is_right(add, BLOCK=128)
            with kernelcache.override(target="sm_80"):
                assert not is_right(add, BLOCK=128)
        with kernelcache.override(target="sm_80"):
            report(is_right(add, BLOCK=128))
        """,
    )
    assert run_rightly(project)[0].compiles == 2


@needs("quack")
def test_quacks_own_benchmark_runs_once(project):
    project.program(
        START,
        """
        from quack.autotuner import AutotuneConfig, autotune

        @autotune([AutotuneConfig(repeats=n) for n in (20, 1)])
        def add(x, y, out, repeats):
            for _ in range(repeats):
                torch.add(x, y, out=out)

        out = torch.empty_like(x)
        add(x, y, out)
        report(torch.equal(out, x + y) and add.best_config.kwargs == {"repeats": 1})
        """,
    )
    assert [run_rightly(project)[1] for _ in range(2)] == [{"compiled"}, {"disk_hit"}]
