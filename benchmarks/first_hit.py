"""A new process's first kernels from a warm cache, beside each library's own.

Our time includes our imports and hooks, wherever in the process they fall.
"""

import argparse
import gc
import importlib.util
import os
import runpy
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from common import PROGRAMS, heading, measure, row, start_hooks

WAYS = ("theirs", "run", "jit_cache")


def calls(name):
    """A cached function of quack's, and the arguments of each call."""
    import cutlass

    half = cutlass.BFloat16
    if name == "GEMM":
        from quack.gemm import RoundingMode, _compile_gemm

        return _compile_gemm, [(
            half, half, half, None, "k", "k", "n", None, (128, 128), (1, 1, 1), False, True, False,
            None, None, 0, 0, 0, False, (), False, False, False, False, False, (9, 0),
            RoundingMode.RN, 0, None,
        )]  # fmt: skip
    if name == "RMSNorm":
        from quack.rmsnorm import _compile_rmsnorm_fwd

        return _compile_rmsnorm_fwd, [(half, half, None, half, None, None, 1024, *[False] * 4)]
    from quack.softmax import Softmax

    sizes = [1024] if name == "softmax" else range(64, 6401, 64)
    return Softmax.compile, [(half, half, size) for size in sizes]


def further_tilelang_kernel():
    import tilelang
    from tilelang_probe import for_cuda, gemm

    seconds = []
    for func in [gemm(n) for n in (256, 512, 768, 1024)]:
        started = time.perf_counter()
        tilelang.compile(func, **for_cuda() | {"out_idx": [2]})
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[1:])


def child(name, way):
    hooks = start_hooks() if way == "run" else []
    if name == "TileLang":
        return dict.fromkeys(("call", "all"), further_tilelang_kernel())
    if name == "FlashAttention":
        import cutlass  # noqa: F401

        seconds = runpy.run_path(str(PROGRAMS / "attention.py"))["seconds"]
        return {"call": seconds, "all": seconds + sum(hooks)}
    build, arguments = calls(name)
    gc.collect()  # the imports leave a full collection due, which would hit whoever allocates next
    started = time.perf_counter()
    if way == "jit_cache":
        from kernelcache import jit_cache

        build = jit_cache(build.__wrapped__)
    for each in arguments:
        build(*each)
    seconds = time.perf_counter() - started
    return {"call": seconds, "all": seconds + sum(hooks)}


def compare(name, repeat, work):
    folders = ("KERNELCACHE_DIR", "QUACK_CACHE_DIR", "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR")
    folders += ("TILELANG_CACHE_DIR",)
    ways = WAYS[:2] if name in ("FlashAttention", "TileLang") else WAYS

    def run(way):
        variables = {folder: f"{work}/{name}/{way}/{folder}" for folder in folders}
        variables["FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED"] = 1
        variables["CUDA_HOME"] = os.environ.get("CUDA_HOME", "/usr/local/cuda")
        return measure(__file__, "--child", name, way, **variables)

    with ThreadPoolExecutor(len(ways)) as pool:
        list(pool.map(run, ways))
    rounds = [{way: run(way) for way in ways} for _ in range(repeat)]

    def median(way, part):
        return statistics.median(results[way][part] for results in rounds)

    theirs = median("theirs", "all")
    if name == "TileLang":
        return [("TileLang, each further kernel", theirs, median("run", "call"))]
    return [
        (f"{name}, under run, the call alone", theirs, median("run", "call")),
        *((f"{name}, {way}, with our imports", theirs, median(way, "all")) for way in ways[1:]),
    ]


def main():
    names = ["softmax", "RMSNorm", "GEMM", "100 kernels"]
    names += ["FlashAttention"] * bool(importlib.util.find_spec("flash_attn"))
    names += ["TileLang"] * bool(importlib.util.find_spec("tilelang"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=names, help=f"some of {', '.join(names)}")
    parser.add_argument("--repeat", type=int, default=5)
    parser.add_argument("--together", type=int, default=1, help="how many to measure at once")
    options = parser.parse_args()
    targets = {"100 kernels": "3x", "FlashAttention": "10 ms later", "TileLang": "0.67x"}
    heading("its own")
    with tempfile.TemporaryDirectory() as work, ThreadPoolExecutor(options.together) as pool:
        results = pool.map(lambda name: compare(name, options.repeat, work), options.names)
        for name, rows in zip(options.names, results, strict=True):
            for each in rows:
                row(*each, "ms", targets.get(name, "1x"))


if sys.argv[1:2] == ["--child"]:
    result = child(*sys.argv[2:])
    __import__("probe").report(result)
else:
    main()
