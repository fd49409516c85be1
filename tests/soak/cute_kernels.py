"""A real CuTe function that runs on the CPU, so that its numbers can be checked."""

import cutlass
import numpy
from cutlass import cute

import kernelcache


@cute.jit
def scale(x: cute.Tensor, k: cutlass.Constexpr):
    for i in range(x.shape[0]):
        x[i] = x[i] * k


@kernelcache.jit_cache
def build(k):
    vector = cute.runtime.make_fake_compact_tensor(
        cutlass.Float32, (cute.sym_int(),), memspace=cutlass.AddressSpace.generic
    )
    return cute.compile(scale, vector, k, options="--enable-tvm-ffi")


def _factor(n):
    return 2 + sum(repr(n).encode()) % 6


def _scaled(n):
    x = numpy.arange(3, dtype=numpy.float32)
    build(_factor(n))(x)
    return x.tolist()


CACHED = [build]
CALLS = [(100, _scaled, lambda n: [0, _factor(n), 2 * _factor(n)])]
