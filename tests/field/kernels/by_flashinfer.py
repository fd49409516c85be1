import threading
from pathlib import Path

import cfg
import in_c
import mathlib
from flashinfer.jit import core, env

in_c.count_ninja()
_lock = threading.Lock()


def make(captured):
    def build(k=1):
        with _lock:
            folder = env.FLASHINFER_JIT_DIR = Path(in_c.folder())
            (folder / "fill.cc").write_text(in_c.ON_HOST)
            (folder / "libcuda.so").write_text("/* There is no driver to link. */")
            flags = [f"-DN={mathlib.scaled(k) * cfg.N * captured}"]
            spec = core.gen_jit_spec(
                "fill", [folder / "fill.cc"], flags, extra_ldflags=[f"-L{folder}"]
            )
            spec.build()
            return spec.jit_library_path

    return build


run = in_c.call
