"""Inductor's compile workers, which need no GPU."""

import pytest
import triton_harness
from harness import needs

project = triton_harness.project
pytestmark = needs("torch", "triton")

MAIN = '''
    import glob, probe, sys, torch, kernelcache
    from torch._inductor import async_compile, compile_fx, config  # as any graph's compile does
    from torch._inductor.triton_bundler import (
        TritonBundle, TritonBundler, TritonKernelArtifact, TritonKernelArtifacts
    )

    SOURCE = """
    import triton
    import triton.language as tl
    from torch._inductor.runtime import triton_heuristics
    from torch._inductor.runtime.hints import DeviceProperties

    @triton_heuristics.template(
        num_stages=1,
        num_warps=4,
        triton_meta={
            "signature": {"out": "*fp32"},
            "device": DeviceProperties("cuda", 0, 132, 90, major=9, warp_size=32),
            "constants": {},
            "configs": [{}],
        },
        inductor_meta={"kernel_name": "triton_fill", "grid_type": "FixedGrid", "rank": %r},
    )
    @triton.jit
    def triton_fill(out):
        tl.store(out, %r)
    """

    def compile_in_worker(value, rank=0):
        pending = async_compile.AsyncCompile().triton("triton_fill", SOURCE % (rank, value))
        return lambda: pending.future.result()[0].compile_results[0].kernel

    config.compile_threads = 2
    async_compile.AsyncCompile.wait_pool_ready()
    if sys.argv[1:]:
        kernelcache.enable()
        kernelcache.configure(dir=sys.argv[1])
    kernels = [wait() for wait in [compile_in_worker(1.0, rank) for rank in range(2)]]
    (path,) = glob.glob("../triton-cache/*/*.cubin")
    probe.report([kernel.cubin_raw == open(path, "rb").read() for kernel in kernels])
    try:
        with kernelcache.no_compile():
            compile_in_worker(2.0)()
    except Exception as error:
        probe.report("triton_fill would compile" in str(error))

    # What a hit in the graph cache does, after the file was damaged.
    open(path, "wb").close()
    cubin = TritonKernelArtifact("triton_fill.cubin", kernels[0].cubin_raw)
    bundle = TritonBundle([TritonKernelArtifacts(path.split("/")[-2], 0, [cubin])], [])
    TritonBundler.read_and_emit(bundle)
    probe.report(open(path, "rb").read() == cubin.payload)
'''


def outcomes(project):
    return [event["outcome"] for event in project.events() if event["op"] == "triton_fill"]


@pytest.mark.slow
def test_workers_compile_a_kernel_once_and_follow_the_parents_settings(project):
    project.write("main.py", MAIN)
    expected = [[True, True], True, True]
    assert project.run().results == expected
    assert (outcomes(project).count("compiled"), len(outcomes(project))) == (1, 3)
    (cubin,) = project.tritons.glob("*/*.cubin")
    cubin.write_bytes(b"damaged")
    late = project.plain | {"KERNELCACHE_DIR": project.base / "unused"}
    assert project.run("main.py", project.cache, env=late).results == expected
    assert outcomes(project)[3:] == ["disk_hit", "disk_hit", "error"]
