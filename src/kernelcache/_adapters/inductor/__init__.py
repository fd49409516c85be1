"""torch.compile: Inductor's graphs, AOTAutograd's results, tunings and C++ kernels.

This loads with torch, whether or not the program compiles. So each hook waits for its module.
"""

from __future__ import annotations

import functools
import importlib
from types import ModuleType

from kernelcache._engine import hooks
from kernelcache._host import imports

# After each module of torch, these of ours are installed.
_PARTS = {
    "torch.compiler._cache": ["mega_cache"],
    "torch._dynamo.convert_frame": ["dynamo"],
    "torch._inductor.compile_fx": ["graphs", "cpp", "timings", "winners", "idle"],
    "torch._inductor.fx_passes.pad_mm": ["padding"],
}


def check(torch: ModuleType) -> None:
    """Only for `doctor`, which has the adapters off. Importing Inductor takes seconds."""
    if not hooks.is_on("inductor"):
        for module, parts in _PARTS.items():
            importlib.import_module(module)
            for part in parts:
                importlib.import_module(f"{__name__}.{part}").check()


@functools.cache
def install(torch: ModuleType) -> None:
    for module, parts in _PARTS.items():
        for part in parts:
            hook = functools.partial(_install, part)
            imports.when_imported(module, functools.partial(hooks.guarded, "inductor", hook))


def _install(part: str, _: ModuleType) -> None:
    module = importlib.import_module(f"{__name__}.{part}")
    module.check()
    module.install()
