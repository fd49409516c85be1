import cfg
import mathlib
import numba
import numba_probe  # noqa: F401


def make(captured):
    def build(k=1):
        n = mathlib.scaled(k)

        @numba.njit("int64()")
        def fill():
            return n * cfg.N * captured

        return fill

    return build


def run(kernel):
    return kernel()
