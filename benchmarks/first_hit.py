"""A new process's first kernels from a warm cache, beside each library's own.

Our time includes our imports and hooks, wherever in the process they fall. The ratio is our time
divided by the peer's.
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

import hook_time
from common import PROGRAMS, measure

WAYS = ("theirs", "run", "jit_cache")
TARGETS = {
    "softmax": "2x",
    "RMSNorm": "2x",
    "GEMM": "3x",
    "100 kernels": "0.4x",
    "FlashAttention": "54 ms",
    "TileLang": "1.5x",
}
OPTIONAL = {"FlashAttention": "flash_attn", "TileLang": "tilelang"}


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


def first_calls(name, way):
    """Imports the library. Returns a function that makes the calls and returns their seconds."""
    if name == "TileLang":
        return further_tilelang_kernel
    if name == "FlashAttention":
        import flash_attn.cute.interface  # noqa: F401
        import torch._subclasses.fake_tensor  # noqa: F401

        return lambda: runpy.run_path(str(PROGRAMS / "attention.py"))["seconds"]
    theirs, arguments = calls(name)

    def run():
        started = time.perf_counter()
        build = theirs
        if way == "jit_cache":
            from kernelcache import jit_cache

            build = jit_cache(theirs.__wrapped__)
        for each in arguments:
            build(*each)
        return time.perf_counter() - started

    return run


def profiled(run):
    import cProfile
    import io
    import pstats

    (profile := cProfile.Profile()).runcall(run)
    stats = pstats.Stats(profile, stream=(text := io.StringIO())).strip_dirs()
    stats.sort_stats("tottime").print_stats(20)
    stats.sort_stats("cumtime").print_stats(60)
    return text.getvalue()


def child(name, way):
    started = time.perf_counter()
    if way in ("run", "profile"):
        hook_time.start()
    run = first_calls(name, way)
    importing, hooks = time.perf_counter() - started, hook_time.so_far()
    gc.collect()  # the imports leave a full collection due, which would hit whoever allocates next
    if way == "profile":
        listed = ", ".join(f"{label} {seconds * 1e3:.1f}" for label, seconds in hooks.items())
        # An import hook that we do not know makes the search for monkeypatches look everywhere.
        finders = [finder.__module__ for finder in sys.meta_path]
        return f"{name}: ms before the call: {listed}\nimport hooks: {finders}\n{profiled(run)}"
    seconds = run()
    return {"call": seconds, "all": seconds + sum(hooks.values()), "job": seconds + importing}


def compare(name, options, work):
    folders = ("KERNELCACHE_DIR", "QUACK_CACHE_DIR", "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR")
    folders += ("TILELANG_CACHE_DIR",)
    ways = WAYS[:2] if name in OPTIONAL else WAYS

    def run(way):
        home = f"{work}/{name}/{way.replace('profile', 'run')}"
        variables = {folder: f"{home}/{folder}" for folder in folders}
        variables["FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED"] = 1
        variables["CUDA_HOME"] = os.environ.get("CUDA_HOME", "/usr/local/cuda")
        return measure(__file__, "--child", name, way, **variables)

    with ThreadPoolExecutor(len(ways)) as pool:
        list(pool.map(run, ways))
    rounds = [{way: run(way) for way in ways} for _ in range(options.repeat)]

    def line(what, way, part, target=""):
        theirs, ours = (
            statistics.median(results[one][part] for results in rounds) * 1e3
            for one in ("theirs", way)
        )
        return (
            f"{f'{name}, {what}':52}{theirs:10.1f} {ours:10.1f} ms {ours / theirs:6.2f}x  {target}"
        )

    if name == "TileLang":
        return [line("each further kernel", "run", "call", TARGETS[name])]
    return [
        line("under run, the call alone", "run", "call"),
        *(line(f"{way}, with our imports", way, "all", TARGETS[name]) for way in ways[1:]),
        line("run, with the libraries' imports", "run", "job"),
        *([run("profile")] if options.profile else []),
    ]


def main():
    names = [name for name in TARGETS if importlib.util.find_spec(OPTIONAL.get(name, "quack"))]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=names, help=f"some of {', '.join(names)}")
    parser.add_argument("--repeat", type=int, default=5)
    parser.add_argument("--together", type=int, default=1, help="how many to measure at once")
    parser.add_argument("--profile", action="store_true", help="show where our time goes")
    options = parser.parse_args()
    print(f"{'':52}{'its own':>10} {'ours':>10}    {'ratio':>7}  target", flush=True)
    with tempfile.TemporaryDirectory() as work, ThreadPoolExecutor(options.together) as pool:
        for lines in pool.map(lambda name: compare(name, options, work), options.names):
            print(*lines, sep="\n", flush=True)


if sys.argv[1:2] == ["--child"]:
    result = child(*sys.argv[2:])
    __import__("probe").report(result)
elif __name__ == "__main__":
    main()
