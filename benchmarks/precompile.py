"""Compiles quack's kernels: one after another, by `precompile`, and by quack's own pool."""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time

from common import environment, heading, measure, row

OURS = ("-m", "kernelcache")


def calls(count):
    """About one in six is a GEMM, as long as there are new ones, and the rest are softmaxes."""
    import cutlass
    from quack.gemm import RoundingMode, _compile_gemm
    from quack.softmax import Softmax

    kinds = itertools.product((cutlass.BFloat16, cutlass.Float16), "km", "kn", (128, 256, 192, 64))
    gemms = [
        (_compile_gemm, (
            half, half, half, None, a, b, "n", None, (128, tile), (1, 1, 1), False, True, False,
            None, None, 0, 0, 0, False, (), False, False, False, False, False, (9, 0),
            RoundingMode.RN, 0, None,
        ))
        for half, a, b, tile in itertools.islice(kinds, count // 6)
    ]  # fmt: skip
    half, sizes = cutlass.BFloat16, range(64, 64 * (count - len(gemms)) + 1, 64)
    return gemms + [(Softmax.compile, (half, half, size)) for size in sizes]


def in_turn(count):
    return len([function(*args) for function, args in calls(count)])


def in_pool(count, jobs):
    from quack.cache import async_compile

    pool, left = async_compile.activate(jobs), calls(count)

    def is_pending(call):
        try:
            call[0](*call[1])
        except async_compile.CompilePending:
            return True
        return False

    while left := list(filter(is_pending, left)):
        time.sleep(0.1)
    return pool.stats()["failed"]


def timed(*args, **variables):
    """The whole process, imports included."""
    started = time.perf_counter()
    result = measure(*args, **variables)
    return time.perf_counter() - started, result


def one_after_another(work, count):
    """It is the run that gets recorded, too."""
    command = (*OURS, "run", "--record", f"{work}/kernels.jsonl", "--", sys.executable)
    seconds, _ = timed(*command, __file__, "in_turn", count, KERNELCACHE_DIR=f"{work}/in-turn")
    print(f"one after another: {seconds:.1f} s", flush=True)
    return seconds


def by_precompile(work, count, jobs):
    command = [sys.executable, *OURS, "precompile", "--json", f"{work}/kernels.jsonl", f"-j{jobs}"]
    started = time.perf_counter()
    output = subprocess.check_output(command, env=environment(KERNELCACHE_DIR=f"{work}/ours"))
    seconds, report = time.perf_counter() - started, json.loads(output)
    assert report["compiled"] == count
    memory = max(kernel["worker_bytes"] for kernel in report["kernels"]) / 2**20
    print(f"precompile: {seconds:.1f} s on {jobs} workers of {memory:.0f} MiB at most", flush=True)
    return seconds


def by_pool(work, count, jobs):
    seconds, failed = timed(__file__, "in_pool", count, jobs, QUACK_CACHE_DIR=f"{work}/theirs")
    print(f"quack's pool: {seconds:.1f} s, {failed} failed", flush=True)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", type=int, default=200)
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        serial = one_after_another(work, options.kernels)
        ours = by_precompile(work, options.kernels, options.jobs)
        pool = by_pool(work, options.kernels, options.jobs)
    heading("peer")
    row(f"{options.kernels} kernels, beside one after another", serial, ours, "s", "10x on 16")
    row("... beside quack's pool", pool, ours, "s")


if __name__ == "__main__":
    if sys.argv[1:2] in (["in_turn"], ["in_pool"]):
        import probe

        probe.report(globals()[sys.argv[1]](*map(int, sys.argv[2:])))
    else:
        main()
