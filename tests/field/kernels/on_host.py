"""For CuTe functions that run on the CPU."""

import cutlass
import numpy
from cutlass import cute

FFI = "--enable-tvm-ffi"


def vector():
    space = cutlass.AddressSpace.generic
    return cute.runtime.make_fake_compact_tensor(cutlass.Float32, (1,), memspace=space)


def run(kernel, *args, dtype="float32", **keywords):
    x = numpy.zeros(1, dtype)
    kernel(x, *args, **keywords)
    return int(x[0])
