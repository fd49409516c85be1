import cfg
import in_c
import mathlib
from nvrtc_probe import through_bindings


def make(captured):
    def build(k=1):
        options = [f"-DN={mathlib.scaled(k) * cfg.N * captured}", f"-arch=sm_{in_c.arch()}"]
        return through_bindings(in_c.ON_GPU, options)["PTX"]

    return build


run = in_c.stored_by
