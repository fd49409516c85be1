"""Imported by the tests' programs: counts the functions that numba's own pipeline compiles."""

import functools
import os
import sys

import probe

# What numba-cuda's .pth file does, which Python reads only in a site folder.
__import__("_numba_cuda_redirector")
names = []


def _count(pipeline):
    original, audit = pipeline.compile_extra, sys.audit

    @functools.wraps(original)
    def compile_extra(self, function):
        audit("numba_probe.compiled", function)
        return original(self, function)

    compile_extra._kernelcache_hook = original
    pipeline.compile_extra = compile_extra


def _note(event, args):
    """numba's own helpers are parts of the compile of their caller."""
    if event == "numba_probe.compiled":
        function = getattr(args[0], "py_func", args[0])
        if not function.__globals__.get("__name__", "numba.").startswith("numba."):
            names.append(function.__name__)
            probe.compiled()


@functools.cache
def counted_cuda():
    import numpy

    vars(numpy).setdefault("row_stack", numpy.vstack)  # numba-cuda 0.30 needs it, and 2.5 has none
    from numba import cuda

    _count(cuda.core.compiler.CompilerBase)
    return cuda


def without_a_gpu(cuda):
    """`@cuda.jit` asks for the device and loads its cubin. The rest of its compile is real."""
    import types

    capability = divmod(int(os.environ.get("ARCH", 90)), 10)
    device = types.SimpleNamespace(compute_capability=capability)
    cuda.dispatcher.get_current_device = lambda: device
    cuda.codegen.devices.get_context = lambda: types.SimpleNamespace(device=device)
    cuda.dispatcher._Kernel.bind = lambda kernel: kernel.library.get_cubin()


_count(__import__("numba").core.compiler.CompilerBase)
sys.addaudithook(_note)
