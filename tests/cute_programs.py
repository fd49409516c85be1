"""Sources for programs whose CuTe functions run on the CPU, so that tests can check numbers."""

# torch and JAX would be imported on the off chance, and take seconds.
START = """\
import sys
sys.modules.update(torch=None, jax=None)
import kernelcache, numpy, probe
"""

HOST = """\
import cutlass, cutlass.cute as cute

FFI = "--enable-tvm-ffi"

def vector(size=None, dtype=cutlass.Float32):
    shape = (cute.sym_int() if size is None else size,)
    space = cutlass.AddressSpace.generic
    return cute.runtime.make_fake_compact_tensor(dtype, shape, memspace=space)

def dynamic(array):
    return cute.runtime.from_dlpack(array).mark_layout_dynamic()
"""

SCALE = """\
from host import *
from mathlib import factor

@cute.jit
def scale(x: cute.Tensor, k: cutlass.Constexpr):
    for i in range(x.shape[0]):
        x[i] = x[i] * k * factor()
"""


def cute_project(project, main):
    project.write("host.py", HOST)
    project.write("scale.py", SCALE)
    project.write("mathlib/__init__.py", "def factor():\n    return 2\n")
    project.write("start.py", START)
    project.write("main.py", "\n        from start import *" + main)


def traced(project, count):
    return [event["trace_ms"] > 0 for event in project.events()[-count:]]
