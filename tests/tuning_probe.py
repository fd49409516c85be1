"""For tuning tests: a driver whose GPU has a limit on shared memory and a clock that we set.

Triton's compiler, its loader with its checks, and its autotuner are the real ones.
"""

import os
import types

from triton_probe import GPUTarget, report, triton

# What each launch had as BLOCK, and each benchmark with its length in ms.
launched, timed = [], []


class Driver:
    shared_memory = 1 << 20
    # The time of a launch, by its BLOCK and the length of the benchmark.
    clock = staticmethod(lambda block, rep: 1 / block)

    def __init__(self):
        self.utils = types.SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": self.shared_memory},
            load_binary=lambda *args: (1, 1, 32, 0, int(os.environ.get("MAX_THREADS", 1024))),
            unload_module=lambda module: None,
        )
        self.get_current_target = lambda: GPUTarget("cuda", 90, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0
        self.get_benchmarker = lambda: self.benchmark

    def launcher_cls(self, src, metadata):
        block = src.constants[src.fn.arg_names.index("BLOCK"),]
        return lambda *args: launched.append(block)

    def benchmark(self, launch, warmup=25, rep=100, quantiles=None):
        launch()
        os.write(2, b"@timed\n")
        timed.append([launched[-1], rep])
        return [self.clock(launched[-1], rep)] * 3


gpu = Driver()
triton.runtime.driver.set_active(gpu)


def blocks(*sizes, **options):
    return [triton.Config({"BLOCK": size}, **options) for size in sizes]


def outcome(kernel):
    """Reports the winner, and the candidates that were timed since the last report."""
    report([kernel.best_config.kwargs["BLOCK"], sorted({block for block, _ in timed})])
    timed.clear()
