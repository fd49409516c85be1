"""A disk hit of a cached function that runs gcc, beside one that reads nothing. It needs no GPU."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import heading, measure, row

HEADERS, HITS = 200, 30


def child():
    import probe

    import kernelcache

    @kernelcache.jit_cache
    def with_headers(n):
        return subprocess.check_output(["gcc", "-E", "-P", f"-DN={n}", "k.c"])

    @kernelcache.jit_cache
    def without(n):
        return bytes(n)

    def median(build):
        times = []
        for n in range(HITS):
            started = time.perf_counter()
            build(n)
            times.append(time.perf_counter() - started)
        return statistics.median(times)

    os.chdir(sys.argv[2])
    probe.report([median(without), median(with_headers), with_headers.cache_info().misses])


def main():
    with tempfile.TemporaryDirectory() as folder:
        for n in range(HEADERS):
            Path(folder, f"h{n}.h").write_text(f"int n{n};")
        Path(folder, "k.c").write_text("".join(f'#include "h{n}.h"\n' for n in range(HEADERS)))
        time.sleep(2)  # a younger file's digest is not kept
        for _ in range(2):
            *times, compiles = measure(__file__, "child", folder, KERNELCACHE_DIR=f"{folder}/cache")
    assert not compiles
    heading("no files")
    row(f"A disk hit that checks {HEADERS} headers and gcc", *times, "ms", "5 ms")


child() if sys.argv[1:] else main()
