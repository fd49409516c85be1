from pathlib import Path

import cfg
import in_c
import mathlib
import tvm_ffi.cpp

in_c.count_ninja()


def make(captured):
    def build(k=1):
        (source := Path(in_c.folder(), "fill.cc")).write_text(in_c.ON_HOST)
        flags = [f"-DN={mathlib.scaled(k) * cfg.N * captured}"]
        return tvm_ffi.cpp.build(
            "fill", sources=[source], extra_cflags=flags, build_directory=source.parent
        )

    return build


run = in_c.call
