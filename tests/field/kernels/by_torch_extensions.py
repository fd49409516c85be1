import threading

import cfg
import in_c
import mathlib
from torch.utils import cpp_extension

in_c.count_ninja()
_lock = threading.Lock()


def make(captured):
    def build(k=1):
        with _lock:
            cpp_extension.JIT_EXTENSION_VERSIONER.entries.clear()  # or torch renames the module
            return cpp_extension.load_inline(
                "fill",
                in_c.ON_HOST,
                extra_cflags=[f"-DN={mathlib.scaled(k) * cfg.N * captured}"],
                build_directory=in_c.folder(),
                is_python_module=False,
                no_implicit_headers=True,
            )

    return build


run = in_c.call
