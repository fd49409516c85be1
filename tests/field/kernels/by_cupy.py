import cfg
import in_c
import mathlib
from nvrtc_probe import cupy_without_gpu

compiler = cupy_without_gpu()


def make(captured):
    def build(k=1):
        options = (f"-DN={mathlib.scaled(k) * cfg.N * captured}",)
        return compiler._compile_module_with_cache(in_c.ON_GPU, options).code

    return build


run = in_c.stored_by
