"""`kernelcache.jit_cache` beside quack's `jit_cache`, on quack's own kernels."""

import argparse
import gc
import importlib.util
import shutil
import sys
import tempfile
import time
import timeit
from pathlib import Path

from common import HAS_GPU, heading, measure, row

IMPORT = """
import resource, sys, time
def resident():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize()
before, started = resident(), time.perf_counter()
exec(sys.argv[1])
print("@result", [time.perf_counter() - started, resident() - before])
"""


def kernels(cache, count):
    """Makes softmax kernels ready, once both libraries and the DSL are imported."""
    import cutlass
    from quack.softmax import Softmax

    gc.collect()  # the imports leave a full collection due, which would hit whoever allocates next
    started = time.perf_counter()
    build = Softmax.compile
    if cache == "ours":
        from kernelcache import jit_cache

        build = jit_cache(build.__wrapped__)
    imported = time.perf_counter()
    for index in range(int(count)):
        build(cutlass.BFloat16, cutlass.BFloat16, 64 * (index + 1))
    return {"ready": time.perf_counter() - imported, "with import": time.perf_counter() - started}


def fastest(*calls):
    """In turns, so that a busy moment hits all alike."""
    rounds = [[timeit.timeit(call, number=2000) / 2000 for call in calls] for _ in range(100)]
    return list(map(min, zip(*rounds, strict=True)))


def hits():
    import cutlass
    import torch
    from quack.gemm import _compile_gemm
    from quack.rounding import RoundingMode
    from quack.softmax import Softmax

    from kernelcache import jit_cache

    half, tile, one, major = cutlass.BFloat16, 128, 1, 9

    def softmax(build):
        return lambda: build(half, half, 1024)

    def gemm(build):
        # The tuples are built for each call, as quack builds them.
        return lambda: build(
            half, half, half, None, "k", "k", "n", None, (tile, tile), (one, one, one), False, True,
            False, None, None, 0, 0, 0, False, (), False, False, False, False, False, (major, 0),
            RoundingMode.RN, 0, None,
        )  # fmt: skip

    ours = jit_cache(Softmax.compile.__wrapped__)
    found = {
        "flat": fastest(softmax(Softmax.compile), softmax(ours)),
        "nested": fastest(gemm(_compile_gemm), gemm(jit_cache(_compile_gemm.__wrapped__))),
    }
    if HAS_GPU:
        x = torch.randn(4, 1024, device="cuda", dtype=torch.bfloat16)
        out, fresh, cached = torch.empty_like(x), softmax(ours.__wrapped__)(), softmax(ours)()
        assert type(fresh) is not type(cached)
        found["launch"] = fastest(lambda: fresh(x, out), lambda: cached(x, out))
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", type=int, default=100)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        shutil.copytree(Path(importlib.util.find_spec("quack").origin).parent, work / "quack")
        folders = {"KERNELCACHE_DIR": work / "ours", "QUACK_CACHE_DIR": work / "theirs"}

        def both():
            return [
                measure(__file__, "kernels", cache, options.kernels, path=[work], **folders)
                for cache in ("theirs", "ours")
            ]

        heading("quack")
        measure(__file__, "kernels", "ours", 0, path=[work], **folders)  # writes bytecode
        theirs, ours = both()
        row(
            f"Cold compile and store, {options.kernels} kernels",
            theirs["ready"],
            ours["with import"],
            "s",
            "1.15x",
        )
        found = measure(__file__, "hits", path=[work], **folders)
        row("Memory hit, flat arguments", *found["flat"], "µs", "1x")
        row("Memory hit, GEMM's arguments", *found["nested"], "µs", "1x")
        if HAS_GPU:
            row("Launch, beside a fresh kernel", *found["launch"], "µs", "1x")
        softmax = work / "quack/softmax.py"
        softmax.write_text("# A comment.\n" + softmax.read_text())
        theirs, ours = both()
        row("All ready after a comment is added", theirs["ready"], ours["ready"], "s", "5x")
    for statement in ("import kernelcache", "from kernelcache import jit_cache"):
        seconds, size = min(measure("-c", IMPORT, statement) for _ in range(10))
        print(f"{statement}: {seconds * 1e3:.1f} ms, {size / 1e6:.1f} MB")


if __name__ == "__main__":
    if sys.argv[1:2] in (["kernels"], ["hits"]):
        import probe

        probe.report(globals()[sys.argv[1]](*sys.argv[2:]))
    else:
        main()
