"""`show` of the kernels that Inductor and Helion generate."""

import pytest
import triton_harness
from command_line import cli, data
from harness import needs

project = triton_harness.project
pytestmark = needs("torch", "triton")
WITH_TORCH = {"WITH_TORCH": 1}


@pytest.mark.slow
def test_a_graphs_pickle_is_read_and_never_loaded(project):
    """With no GPU, Inductor makes no Triton kernel. So a CPU graph's bundle is given one."""
    project.program(
        """
        import torch
        from torch._inductor import triton_bundler as bundler
        no_gpu()

        @triton.jit
        def total(x):
            tl.store(x, tl.sum(tl.load(x + tl.arange(0, 1024))))

        class Trap(str):
            def __reduce__(self):
                return touch, (os.path.abspath("loaded"),)

        kernel = total.warmup(Pointer(), grid=(1,))
        cubin = bundler.TritonKernelArtifact(Trap(), kernel.asm["cubin"])
        bundle = bundler.TritonBundle([bundler.TritonKernelArtifacts("hash", 0, [cubin])], [])
        bundler.TritonBundler.collect = lambda: (bundle, None)

        @torch.compile
        def step(x):
            return x @ x

        step(torch.ones(4, 4))
        report([kernel.asm["ptx"], kernel.metadata.shared])
        """
    )
    ptx, shared = project.run(env=WITH_TORCH).result
    (project.root / "loaded").unlink(missing_ok=True)
    shown = data("show", "step", "--ir", "--ptx", "--sass")
    assert [(one["kernel"], one["shared"]) for one in shown["kernels"]] == [("total", shared)]
    assert "extern_kernels.mm" in shown["ir"] and shown["ptx"] == ptx and "SHFL" in shown["sass"]
    assert not (project.root / "loaded").exists()


@pytest.mark.slow
@needs("helion")
def test_a_helion_kernel_goes_by_its_authors_name(project):
    project.program(
        """
        import helion, helion.language as hl, torch
        no_gpu()
        no_launches()

        @helion.kernel(config=helion.Config(block_sizes=[64]))
        def fill(out):
            for tile in hl.tile(out.size(0)):
                out[tile] = 111

        fill(torch.zeros(256, dtype=torch.int32))
        """
    )
    project.run(env=WITH_TORCH)
    project.edit("main.py", "111", "222")
    project.run(env=WITH_TORCH)
    assert data("show", "fill")["kernels"][0]["kernel"] == "_helion_fill"
    assert "dense<222>" in cli("diff", "fill", "--ir")
    assert data("rm", "fill")["removed_files"] == 2


@pytest.mark.gpu
def test_resources_are_those_that_the_driver_reports(project):
    project.program(
        """
        import torch
        import torch._inductor.config
        torch._inductor.config.compile_threads = 1

        @triton.jit
        def softmax(x, N: tl.constexpr):
            a = tl.exp(tl.load(x + tl.arange(0, N)))
            tl.store(x + tl.arange(0, N), a / tl.sum(a))

        @torch.compile
        def step(x):
            return x.softmax(0)

        step(x := torch.ones(8192, device="cuda"))
        kernel = softmax[(1,)](x, 8192, maxnreg=32)
        report([kernel.n_regs, kernel.n_spills * 4, kernel.metadata.shared])
        """
    )
    expected = project.run(env=WITH_TORCH).result
    (kernel,) = data("show", "main.softmax")["kernels"]
    assert [kernel[name] for name in ("registers", "stack", "shared")] == expected
    graph = data("show", "step", "--ir", "--ptx")
    assert graph["kernels"] and all(one["kernel"] in graph["ptx"] for one in graph["kernels"])
