"""TileLang's own cache beside ours: three processes that race, and then warm loads.

Arguments name back ends. Without a GPU, the default is the C target and tvm_ffi.
"""

import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import hook_time
from common import HAS_GPU, heading, measure, row

RACERS, ROUNDS = 3, 5


def child(backend, barrier):
    import probe
    import tilelang
    import torch
    from tilelang_probe import C, compiles, for_cuda, gemm, scale

    if HAS_GPU:
        torch.zeros(1, device="cuda")
    options = C if backend == "c" else for_cuda(backend) | {"out_idx": [2]}
    funcs = [scale(n=n) if backend == "c" else gemm(n) for n in (256, 512)]
    if barrier:
        open(f"{barrier}/{os.getpid()}", "w").close()
        while len(os.listdir(barrier)) < RACERS:
            time.sleep(0.01)
    wall, cpu, installing = [], [], sum(hook_time.so_far().values())
    for func in funcs:
        started = time.perf_counter(), sum(os.times()[:4])
        tilelang.compile(func, **options)
        wall.append(time.perf_counter() - started[0])
        cpu.append(sum(os.times()[:4]) - started[1])
    assert barrier or not compiles
    probe.report({"wall": wall, "cpu": cpu, "install": installing})


def compare(backend, folder):
    variables = {"KERNELCACHE_DIR": f"{folder}/ours", "TILELANG_CACHE_DIR": f"{folder}/theirs"}
    variables["TMPDIR"] = folder
    if "CUDA_HOME" not in os.environ and os.path.isdir("/usr/local/cuda"):
        variables["CUDA_HOME"] = "/usr/local/cuda"

    def run(side, barrier=""):
        return measure(__file__, "--child", backend, side, barrier, **variables)

    def race(side):
        with ThreadPoolExecutor(RACERS) as pool:
            runs = pool.map(run, [side] * RACERS, [tempfile.mkdtemp(dir=folder)] * RACERS)
        return sum(sum(done["cpu"]) for done in runs)

    row(f"{backend}: CPU time of {RACERS} racers", race("theirs"), race("ours"), "s", "2.5x")
    rounds = [(run("theirs"), run("ours")) for _ in range(ROUNDS)]
    for index, which in enumerate(("a process's first warm load", "its next warm load")):
        medians = [statistics.median(r[side]["wall"][index] for r in rounds) for side in (0, 1)]
        row(f"{backend}: {which}", *medians, "ms", "1x")
    added = statistics.median(ours["install"] for _, ours in rounds)
    print(f"{backend}: we add {added * 1e3:.0f} ms to `import tilelang`", flush=True)


if sys.argv[1:2] == ["--child"]:
    if sys.argv[3] == "ours":
        hook_time.start()
    child(sys.argv[2], sys.argv[4])
else:
    heading("TileLang")
    usual = ["tvm_ffi", "cython", "nvrtc", "cutedsl"] if HAS_GPU else ["c", "tvm_ffi"]
    for name in sys.argv[1:] or usual:
        with tempfile.TemporaryDirectory() as base:
            compare(name, base)
