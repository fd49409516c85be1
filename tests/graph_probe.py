"""Imported by the tests' programs: counts at Inductor's and XLA's own compilers."""

import collections
import functools
import inspect
import sys
import types

import probe

# Each kind of work that this process has done.
counts = collections.Counter()


def _note(kind, is_compile):
    counts[kind] += 1
    if is_compile:
        probe.compiled()


def _replace(owner, name, wrapper):
    """As the library's own code, so that the wrapper is no input."""
    original = getattr(owner, name)
    home = inspect.unwrap(original).__globals__
    code = wrapper.__code__.replace(co_filename=home["__file__"])
    own = types.FunctionType(code, home, closure=wrapper.__closure__)
    functools.update_wrapper(own, original)._kernelcache_hook = original
    setattr(owner, name, staticmethod(own) if inspect.ismethod(original) else own)


def _count(owner, name, kind, is_compile=False):
    """By way of an audit hook, so that the counts are no input."""
    original, audit = getattr(owner, name), sys.audit

    def counted(*args, **kwargs):
        audit("graph_probe.counted", kind, is_compile)
        return original(*args, **kwargs)

    _replace(owner, name, counted)


def avoid_gloos_deadlock():
    """Ranks that agree on a partition can hang in torch itself, with no cache at all.

    Under its Python dispatcher, torch holds the GIL while it takes gloo's lock. A gloo thread
    holds that lock while it takes the GIL to free the previous collective's tensors.
    """
    from torch._dispatch.python import no_python_dispatcher
    from torch._functorch import partitioners

    original = partitioners._sync_decision_cross_ranks

    def agree(*args, **kwargs):
        with no_python_dispatcher():
            return original(*args, **kwargs)

    _replace(partitioners, "_sync_decision_cross_ranks", agree)


sys.addaudithook(lambda event, args: event == "graph_probe.counted" and _note(*args))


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
    _count(AlgorithmSelectorCache, "make_benchmark_fn", "benchmarks")
    _count(type(benchmarking.benchmarker), "benchmark_gpu", "benchmarks")


@functools.cache
def count_dynamo():
    from torch._dynamo import convert_frame

    _count(convert_frame, "trace_frame", "frames")


@functools.cache
def count_aoti():
    from torch._inductor import debug, graph  # noqa: F401 (the first that AOTInductor imports)

    _count(graph.GraphLowering, "codegen_with_cpp_wrapper", "models", is_compile=True)


@functools.cache
def count_xla():
    from jax._src import compiler

    _count(compiler, "backend_compile_and_load", "executables", is_compile=True)


def report(value):
    """The value, and the work since the last report."""
    probe.report([value, dict(counts)])
    counts.clear()
