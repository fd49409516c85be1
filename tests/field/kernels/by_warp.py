from pathlib import Path

import cfg
import in_c
import mathlib
from nvrtc_probe import counted_warp

wp = counted_warp()
wp.config.use_precompiled_headers = False  # forks would share them, as any user


def make(captured):
    def build(k=1):
        n = mathlib.scaled(k) * cfg.N * captured

        def fill(x: wp.array(dtype=int)):
            x[0] = n

        module, folder = wp.Module("fill"), in_c.folder()
        wp.Kernel(fill, key="fill", module=module, options={"enable_backward": False})
        arch = int(in_c.arch().rstrip("a"))
        wp.compile_aot_module(module, arch=arch, module_dir=folder, use_ptx=True)
        return next(Path(folder).glob("*.ptx")).read_bytes()

    return build


run = in_c.stored_by
