"""Imported by the tests' programs: counts at Inductor's and XLA's own compilers."""

import collections
import functools

import probe

# Each kind of work that this process has done.
counts = collections.Counter()


def _count(owner, name, kind, is_compile=False):
    original = getattr(owner, name)

    @functools.wraps(original)
    def counted(*args, **kwargs):
        counts[kind] += 1
        if is_compile:
            probe.compiled()
        return original(*args, **kwargs)

    setattr(owner, name, counted)


@functools.cache
def count_inductor():
    from torch._functorch import aot_autograd
    from torch._inductor import cpp_builder, graph
    from torch._inductor.runtime import benchmarking, triton_heuristics
    from torch._inductor.select_algorithm import AlgorithmSelectorCache

    _count(graph.GraphLowering, "compile_to_module", "graphs", is_compile=True)
    _count(aot_autograd, "aot_stage1_graph_capture", "traces")
    _count(cpp_builder, "run_compile_cmd", "c++")
    _count(triton_heuristics.CachingAutotuner, "bench", "benchmarks")
    _count(AlgorithmSelectorCache, "autotune", "benchmarks")
    _count(benchmarking.benchmarker, "benchmark_gpu", "benchmarks")


@functools.cache
def count_xla():
    from jax._src import compiler

    _count(compiler, "backend_compile_and_load", "executables", is_compile=True)


def report(value):
    """The value, and the work since the last report."""
    probe.report([value, dict(counts)])
    counts.clear()
