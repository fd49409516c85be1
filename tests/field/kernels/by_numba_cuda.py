import cfg
import in_c
import mathlib
import numba_probe

cuda = numba_probe.counted_cuda()


def make(captured):
    def build(k=1):
        n = mathlib.scaled(k)

        def fill(x):
            x[0] = n * cfg.N * captured

        capability = divmod(int(in_c.arch().rstrip("a")), 10)
        return cuda.compile_ptx(fill, "void(int32[::1])", cc=capability)[0].encode()

    return build


run = in_c.stored_by
