"""Compiles quack's softmax kernels: one after another, by `precompile`, and by quack's pool."""

import argparse
import json
import os
import sys
import tempfile
import time

from common import heading, measure, row

IN_POOL = """
import sys, time, cutlass, probe
from quack.cache import async_compile
from quack.softmax import Softmax
pool = async_compile.activate(int(sys.argv[2]))
sizes = [64 * (i + 1) for i in range(int(sys.argv[1]))]
while sizes:
    for size in list(sizes):
        try:
            Softmax.compile(cutlass.BFloat16, cutlass.BFloat16, size)
            sizes.remove(size)
        except async_compile.CompilePending:
            pass
    time.sleep(0.1)
probe.report(pool.stats()["failed"])
"""
REPLAY = """
import json, subprocess, sys, probe
command = [sys.executable, "-m", "kernelcache", "precompile", "--json", *sys.argv[1:]]
report = json.loads(subprocess.check_output(command))
probe.report([report["compiled"], max(kernel["worker_bytes"] for kernel in report["kernels"])])
"""


def timed(*args, **variables):
    """The whole process, imports included."""
    started = time.perf_counter()
    result = measure(*args, **variables)
    return time.perf_counter() - started, result


def by_precompile(work, count, jobs):
    half = ["class", "cutlass.base_dsl.typing:BFloat16"]
    with open(f"{work}/kernels.jsonl", "w") as file:
        for size in range(64, 64 * count + 1, 64):
            request = {
                "function": "quack.softmax:Softmax.compile",
                "args": ["tuple", half, half, size],
                "kwargs": ["dict"],
            }
            line = {"version": 1, "kind": "jit_cache", "op": "softmax", "target": "sm_90a"}
            print(json.dumps(line | {"request": request}), file=file)
    seconds, (compiled, memory) = timed(
        "-c", REPLAY, file.name, "-j", jobs, KERNELCACHE_DIR=f"{work}/ours"
    )
    assert compiled == count
    print(
        f"precompile: {seconds:.1f} s on {jobs} workers of {memory / 2**20:.0f} MiB at most",
        flush=True,
    )
    return seconds


def by_pool(work, count, jobs):
    seconds, failed = timed("-c", IN_POOL, count, jobs, QUACK_CACHE_DIR=f"{work}/theirs")
    print(f"quack's pool: {seconds:.1f} s, {failed} failed", flush=True)
    return seconds


def in_turn(work, count):
    script = os.path.join(os.path.dirname(__file__), "cute.py")
    return timed(script, "kernels", "ours", count, KERNELCACHE_DIR=f"{work}/in-turn")[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", type=int, default=200)
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--keep", help="a folder for the caches, in place of a temporary one")
    options = parser.parse_args(sys.argv[1:])
    with tempfile.TemporaryDirectory() as temporary:
        work = options.keep or temporary
        ours = by_precompile(work, options.kernels, options.jobs)
        pool = by_pool(work, options.kernels, options.jobs)
        heading("peer")
        row(f"{options.kernels} kernels, beside quack's pool", pool, ours, "s")
        row(
            "... beside one after another",
            in_turn(work, options.kernels),
            ours,
            "s",
            "10x on 16 cores",
        )
