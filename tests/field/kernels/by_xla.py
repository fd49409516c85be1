import cfg
import graph_probe
import jax
import mathlib
import numpy

graph_probe.count_xla()


def make(captured):
    def build(k=1):
        def fill(x):
            return x * (mathlib.scaled(k) * cfg.N * captured)

        x = numpy.ones((mathlib.scaled(k), 2), "int32")
        return jax.jit(fill).lower(x).compile(), x

    return build


def run(kernel):
    return int(numpy.asarray(kernel[0](kernel[1]))[0, 0])
