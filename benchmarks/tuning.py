"""Tuning on a GPU: how good the short benchmark's winners are, and quack's cold start.

    python benchmarks/tuning.py [winners] [quack] [--most N]
    python benchmarks/tuning.py --events CACHE_FOLDER

`--most` thins out quack's lists of candidates. Its RMSNorm backward has several hundred.
`--events` shows where the time of each tuning went, in the cold run that filled that folder.
"""

import argparse
import functools
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

from common import HAS_GPU, PROGRAMS, heading, measure, row


def timed(function):
    import torch

    torch.cuda.synchronize()
    started = time.perf_counter()
    function()
    torch.cuda.synchronize()
    return time.perf_counter() - started


def triton_cases():
    """Each has a kernel, its candidates, and a function that launches a tuned form of it."""
    import torch
    import triton
    from tuning_kernels import matmul, softmax

    tiles = [
        triton.Config({"BM": m, "BN": n, "BK": 64}, num_warps=warps, num_stages=stages)
        for m, n in ((32, 64), (64, 64), (64, 128), (128, 128), (128, 256))
        for warps in (4, 8)
        for stages in (2, 4)
        if (n, warps) != (256, 4)
    ]
    rows = [
        triton.Config({"ROWS": count}, num_warps=warps)
        for count in (1, 2, 4)
        for warps in (2, 4, 8, 16)
    ]
    for size in (512, 2048, 4096):
        a, b, c = torch.randn(3, size, size, device="cuda", dtype=torch.float16)

        def multiply(kernel, label, a=a, b=b, c=c, size=size):
            kernel[lambda given: (size // given["BM"], size // given["BN"])](a, b, c, size, label)

        yield f"matmul {size}", matmul, tiles, multiply
    for count in (256, 16384):
        x, y = torch.randn(2, count, 2048, device="cuda")

        def normalise(kernel, label, x=x, y=y, count=count):
            kernel[lambda given: (count // given["ROWS"],)](x, y, label, 2048)

        yield f"softmax {count} x 2048", softmax, rows, normalise


def compare_winners():
    """Both winners are timed again in turns, since each was chosen partly for its luck."""
    import triton
    import triton.testing

    import kernelcache

    found = []
    for index, (name, kernel, configs, launch) in enumerate(triton_cases()):
        short, full = (triton.autotune(configs, key=["label"])(kernel) for _ in "ab")
        runs = [
            functools.partial(launch, one, 2 * index + n) for n, one in enumerate([short, full])
        ]
        runs[0]()
        with kernelcache.override(full_tuning=True):
            runs[1]()
        times = [
            [triton.testing.do_bench(run, return_mode="median") for run in runs] for _ in "abc"
        ]
        ours, theirs = map(statistics.median, zip(*times, strict=True))
        is_same = short.best_config == full.best_config
        found.append([name, full.bench_time, short.bench_time, ours / theirs - 1, is_same])
    return found


def tune_quack(most):
    import torch
    from quack.gemm_interface import gemm, gemm_tuned
    from quack.rmsnorm import rmsnorm_bwd_tuned

    def thinned(prune, *args, **kwargs):
        configs = prune(*args, **kwargs)
        return configs[:: -(-len(configs) // most)]

    for tuner in (gemm_tuned, rmsnorm_bwd_tuned):
        tuner.early_config_prune = functools.partial(thinned, tuner.early_config_prune)
    x, dout, dx = torch.randn(3, 4096, 4096, device="cuda", dtype=torch.bfloat16)
    weight, rstd = torch.rand(2, 4096, device="cuda")
    partial = torch.empty(128, 4096, device="cuda")
    calls = {
        "GEMM": (gemm_tuned, lambda: gemm(x, dout)),
        "RMSNorm backward": (
            rmsnorm_bwd_tuned,
            lambda: rmsnorm_bwd_tuned(x, weight, dout, rstd, dx, partial, has_dw_partial=True),
        ),
    }
    return {
        name: [timed(call), len(tuner.configs_timings), min(tuner.configs_timings.values())[0]]
        for name, (tuner, call) in calls.items()
    }


def show_phases(folder):
    """A tuning starts with its key, its arguments and the fork, and ends with its benchmark."""
    lines = [line for path in Path(folder).glob("events-v1/*") for line in path.open()]
    events = [SimpleNamespace(**json.loads(line)) for line in lines]
    for event in events:
        event.start = event.time - event.wall_ms / 1e3
    names = ("start", "kernels", "benchmark", "sum of kernels", "longest kernel")
    print(f"{'seconds':44}{'count':>6}", *(f"{name:>14}" for name in names))
    totals, seen = [0.0] * len(names), set()
    for tuning in (event for event in events if event.op.startswith("tuning of")):
        inner = [
            event
            for event in events
            if event.pid == tuning.pid and tuning.start < event.start < event.time < tuning.time
        ]
        seen |= {*map(id, inner), id(tuning)}
        first = min((event.start for event in inner), default=tuning.time)
        last = max((event.time for event in inner), default=tuning.time)
        each = [event.wall_ms / 1e3 for event in inner] or [0]
        times = first - tuning.start, last - first, tuning.time - last, sum(each), max(each)
        totals = [total + seconds for total, seconds in zip(totals, times, strict=True)]
        name = tuning.op.rpartition(".")[2]
        print(f"{name:44.44}{len(inner):6}", *(f"{seconds:14.2f}" for seconds in times))
    print(f"{'all tunings':50}", *(f"{seconds:14.2f}" for seconds in totals))
    others = [event.own_ms / 1e3 for event in events if id(event) not in seen]
    print(f"{'outside tunings':44}{len(others):6} {'':14} {sum(others):14.2f}")


def cold(*args, ours):
    cached = ["-m", "kernelcache", "run", "--", sys.executable] if ours else []
    with tempfile.TemporaryDirectory() as empty:
        names = ("KERNELCACHE_DIR", "TRITON_CACHE_DIR", "QUACK_CACHE_DIR", "CUTE_DSL_CACHE_DIR")
        folders = {name: f"{empty}/{name}" for name in names}
        return measure(*cached, __file__, *args, path=[PROGRAMS], **folders)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["winners", "quack"])
    parser.add_argument("--most", type=int, default=24)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--events", metavar="CACHE_FOLDER")
    given = parser.parse_args()
    if given.events:
        show_phases(given.events)
        return
    if given.inside:
        import probe

        probe.report(compare_winners() if given.parts == ["winners"] else tune_quack(given.most))
        return
    if not HAS_GPU:
        print("needs a GPU")
        return
    if "winners" in given.parts:
        heading("full")
        for name, full, short, slower, is_same in cold("winners", "--inside", ours=True):
            verdict = f"{'the same' if is_same else 'another'} winner, {slower:+.1%} (at most 3%)"
            row(f"Benchmark of {name}", full, short, "s", verdict)
    if "quack" in given.parts:
        heading("quack")
        inside = ("quack", "--inside", "--most", given.most)
        theirs, ours = cold(*inside, ours=False), cold(*inside, ours=True)
        for name, (seconds, count, ms) in theirs.items():
            verdict = f"1x; winners of {ms:.4f} and {ours[name][2]:.4f} ms"
            row(f"Cold {name}, {count} candidates", seconds, ours[name][0], "s", verdict)


if __name__ == "__main__":
    main()
