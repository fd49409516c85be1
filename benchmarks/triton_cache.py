"""Triton's kernels under kernelcache, beside Triton's own cache in the same run.

    python benchmarks/triton_cache.py [--rounds 5] [--processes 8] [--only warm race launch]

With a GPU, a kernel is ready when it is loaded and has its launcher. Without one, kernels are
compiled for sm_90, and are ready when Triton has built its kernel object.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

# Three kinds in equal shares, from the smallest kernel to one of a common size.
KERNELS = (
    """
@triton.jit
def kernel_{i}(x, y, out, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < n
    total = tl.load(x + offsets, mask=inside) * {i}.5 + tl.load(y + offsets, mask=inside)
    tl.store(out + offsets, total, mask=inside)
""",
    """
@triton.jit
def kernel_{i}(x, y, out, n, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    start = tl.program_id(0) * n
    row = tl.load(x + start + columns, mask=columns < n, other=-float("inf")).to(tl.float32)
    powers = tl.exp((row - tl.max(row, 0)) * {i}.5)
    tl.store(out + start + columns, powers / tl.sum(powers, 0), mask=columns < n)
""",
    """
@triton.jit
def kernel_{i}(x, y, out, n, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, n, 32):
        inner = start + tl.arange(0, 32)
        left = tl.load(x + rows[:, None] * n + inner[None, :])
        right = tl.load(y + inner[:, None] * n + columns[None, :])
        total = tl.dot(left, right, total)
    tl.store(out + rows[:, None] * n + columns[None, :], total * {i}.5)
""",
)
START = """
import json, os, sys, time
import torch
HAS_GPU = torch.cuda.is_available()
x = torch.zeros(64 * 64, dtype=torch.float16, device="cuda" if HAS_GPU else "cpu")
started = time.perf_counter()
import triton
import triton.language as tl
import_ms = (time.perf_counter() - started) * 1e3

if not HAS_GPU:
    class Driver:
        get_current_target = lambda self: triton.backends.compiler.GPUTarget("cuda", 90, 32)
        get_current_device = lambda self: 0
        get_current_stream = lambda self, device: 0
    triton.runtime.driver.set_active(Driver())
"""
READY = """
from triton.backends.nvidia.compiler import CUDABackend
compiles, make_cubin = [], CUDABackend.make_cubin
CUDABackend.make_cubin = lambda *args: compiles.append(1) or make_cubin(*args)
count, option = int(sys.argv[1]), sys.argv[2]
if option == "imported":
    import triton.experimental.gluon.nvidia.hopper
elif option == "together":
    print("waiting", flush=True)
    sys.stdin.read()

def cpu():
    return sum(os.times()[:4])

started, cpu_before = time.perf_counter(), cpu()
for i in range(count):
    kernel = globals()[f"kernel_{i}"].warmup(x, x, x, 64, BLOCK=64, grid=(1,))
    if HAS_GPU:
        kernel._init_handles()
ms = (time.perf_counter() - started) * 1e3
print(json.dumps(dict(ms=ms, import_ms=import_ms, cpu=cpu() - cpu_before, compiles=len(compiles))))
"""
LAUNCH = """
import timeit
import kernelcache
from kernelcache.instrument import instrument_helion_kernel, instrument_triton_kernel

if not HAS_GPU:
    triton.compiler.CompiledKernel._init_handles = lambda self: None
    triton.compiler.CompiledKernel.run = lambda self, *args: None
tritons = triton.KernelInterface.__getitem__
kernelcache.enable()

class Plain(triton.JITFunction):
    __getitem__ = tritons

def measure(kernels):
    timers = {
        name: timeit.Timer("k[(1,)](x, x, x, 64, BLOCK=64)", globals=dict(k=k, x=x))
        for name, k in kernels.items()
    }
    rounds = [{name: t.timeit(200) * 5e3 for name, t in timers.items()} for _ in range(200)]
    return {name: min(one[name] for one in rounds) for name in kernels}

kernels = {"Triton": Plain(kernel_0.fn), "kernelcache": kernel_0}
kernels["instrumented"] = instrument_triton_kernel("op")(kernel_0)
whole = measure(kernels)
# The difference is too small to see in a whole launch, so it is also timed without Triton's part.
for kernel in kernels.values():
    kernel.run = lambda *args, **kwargs: None
bare = measure(kernels)

class Helion:
    def __call__(self, *args, **kwargs):
        pass

calls = [Helion(), instrument_helion_kernel("op")(Helion())]
timers = [timeit.Timer("k(x, x)", globals=dict(k=k, x=x)) for k in calls]
plain, proxy = map(min, zip(*([t.timeit(200) * 5e3 for t in timers] for _ in range(200))))
print(json.dumps([whole, bare, proxy - plain]))
"""


class Bench:
    def __init__(self, folder):
        self.folder = folder
        kernels = "".join(KERNELS[i % 3].format(i=i) for i in range(50))
        (folder / "ready.py").write_text(START + kernels + READY)
        (folder / "launch.py").write_text(START + KERNELS[0].format(i=0) + LAUNCH)

    def start(self, cache, ours, *args):
        command = [sys.executable, *map(str, args)]
        if ours:
            command = [sys.executable, "-m", "kernelcache", "run", "--", *command]
        variables = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"} | {
            "KERNELCACHE_DIR": str(self.store(cache, True)),
            "TRITON_CACHE_DIR": str(self.store(f"{cache}-unused" if ours else cache, False)),
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return subprocess.Popen(command, cwd=self.folder, env=variables, text=True, **pipes)

    def store(self, cache, ours):
        return self.folder / f"{cache}-{'kernelcache' if ours else 'triton'}"

    def run(self, *args):
        return result(self.start(*args))


def result(process):
    process.stdin.close()
    output = process.stdout.read()
    if process.wait():
        sys.exit("a benchmark process failed")
    return json.loads(output.splitlines()[-1])


def warm(bench, options):
    for filling in [bench.start("warm", ours, "ready.py", 50, "") for ours in (False, True)]:
        result(filling)
    (files, size), (our_files, our_size) = (usage(bench.store("warm", o)) for o in (False, True))
    print(f"Store of 50 kernels: files {files} -> {our_files} ({our_files / files:.0%}), ", end="")
    print(f"bytes {size} -> {our_size} ({our_size / size:.0%}); target 25% or less")
    print("First call to kernel ready, in a new process (median ms; import of Triton apart):")
    for count, option, target in ((1, "", 10), (1, "imported", 10), (50, "", 3)):
        rounds = [
            [bench.run("warm", ours, "ready.py", count, option) for ours in (False, True)]
            for _ in range(options.rounds)
        ]
        assert not any(run["compiles"] for pair in rounds for run in pair)
        theirs, ours, their_import, our_import = (
            statistics.median(pair[side][field] for pair in rounds)
            for field in ("ms", "import_ms")
            for side in (0, 1)
        )
        label = f"{count} kernel(s)" + (", Triton's lazy imports done" if option else "")
        print(
            f"  {label}: Triton {theirs:.0f}, kernelcache {ours:.1f}: {theirs / ours:.2f}x "
            f"(target {target}x); import {their_import:.0f} -> {our_import:.0f}"
        )


def usage(folder):
    sizes = [path.stat().st_size for path in folder.rglob("*") if path.is_file()]
    return len(sizes), sum(sizes)


def race(bench, options, count=12):
    print(f"{options.processes} processes want {count} kernels from a cold cache:")
    for ours in (False, True):
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        racers = [
            bench.start("cold", ours, "ready.py", count, "together")
            for _ in range(options.processes)
        ]
        for racer in racers:
            racer.stdout.readline()
        for racer in racers:
            racer.stdin.close()
        runs = [result(racer) for racer in racers]
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        whole = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        print(
            f"  {'kernelcache' if ours else 'Triton'}: {sum(run['compiles'] for run in runs)} "
            f"compiles, {sum(run['cpu'] for run in runs):.1f} CPU-s ({whole:.0f} with start-up), "
            f"{max(run['ms'] for run in runs) / 1e3:.1f} s until all are ready"
        )


def launch(bench, options):
    whole, bare, helion = bench.run("launch", False, "launch.py")
    print("One launch (best µs), and what it adds to Triton's (instrumented: target under 0.3):")
    for name in whole:
        print(f"  {name}: {whole[name]:.2f}, {bare[name] - bare['Triton']:+.2f}")
    print(f"  the proxy for Helion, over a call that does nothing: {helion:+.2f}")


def main():
    parts = {part.__name__: part for part in (warm, race, launch)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--processes", type=int, default=8)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder))
        for name in options.only:
            parts[name](bench, options)


if __name__ == "__main__":
    main()
