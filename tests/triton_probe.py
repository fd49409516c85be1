"""Imported by the Triton tests' programs: counts compiles at Triton's back end.

Where there is no GPU to ask, `no_gpu()` tells Triton which one to compile for.
"""

import functools
import os
import sys
import time
import types

import probe

if not os.environ.get("WITH_TORCH") and "torch" not in sys.modules:
    # Triton would spend seconds importing it, only to see that our arguments are no tensors.
    sys.modules["torch"] = types.ModuleType("torch")
    sys.modules["torch"].Tensor = type("Tensor", (), {})
    os.environ.setdefault("KERNELCACHE_ADAPTERS", "-inductor")  # a late enable() would hook it

import triton
import triton.language as tl
from triton.backends import backends
from triton.backends.compiler import GPUTarget

report = probe.report
# What happens when the back end starts, after it has been counted.
during_compile = []


def _count(backend):
    original = backend.make_llir

    @functools.wraps(original)
    def make_llir(*args, **kwargs):
        probe.compiled()
        for action in during_compile:
            action()
        return original(*args, **kwargs)

    make_llir._kernelcache_hook = original  # so that counting is no monkeypatch
    is_static = isinstance(vars(backend)["make_llir"], staticmethod)
    backend.make_llir = staticmethod(make_llir) if is_static else make_llir


for _backend in backends.values():
    _count(_backend.compiler)


class _Driver:
    def __init__(self, target):
        self.get_current_target = lambda: target
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def no_gpu():
    arch = os.environ.get("ARCH", "90")
    target = GPUTarget("hip", arch, 64) if "gfx" in arch else GPUTarget("cuda", int(arch), 32)
    triton.runtime.driver.set_active(_Driver(target))


def no_launches():
    """Stands in for the GPU's part of a launch, and for nothing before it."""
    triton.compiler.CompiledKernel._init_handles = lambda self: None
    triton.compiler.CompiledKernel.run = lambda self, *args: None


class Pointer(triton.MockTensor):
    def __init__(self, dtype=tl.float32, address=0):
        super().__init__(dtype)
        self.data_ptr = lambda: address


def wait_for(*paths):
    deadline = time.monotonic() + 120
    while not all(map(os.path.exists, paths)):
        assert time.monotonic() < deadline, f"waited in vain for {paths}"
        time.sleep(0.01)


def touch(path):
    open(path, "w").close()
