"""torch.compile: Inductor's graphs, AOTAutograd's results, tunings and C++ kernels.

This loads with torch, whether or not the program compiles. So each part waits for its first use.
"""

from __future__ import annotations

import functools
import importlib
import sys
import weakref
from types import ModuleType
from typing import Any

from kernelcache.adapter import FirstUse, is_on, require, wrap

# At the first use of each module or function of torch, these of ours are installed.
_PARTS = {
    "torch.compiler._cache:CacheArtifactManager.populate_caches": ["mega_cache"],
    "torch._dynamo.convert_frame:_compile": ["dynamo"],
    "torch._inductor.compile_fx": [
        *("graphs", "cpp", "timings", "winners", "idle", "stored_backward")
    ],
    "torch._inductor.runtime.autotune_cache": ["torchs_winners"],
    "torch._inductor.fx_passes.pad_mm": ["padding"],
}
# By library, operator and dispatch key: each function that the dispatcher was given, and whether
# torch did that. The dispatcher does not give them back, and they come before the first compile.
registered: weakref.WeakKeyDictionary[Any, dict[tuple[str, str], Any]] = weakref.WeakKeyDictionary()
ever_registered: set[tuple[str, str]] = set()


def check(torch: ModuleType) -> None:
    require(torch.library, "Library.impl", ("op_name", "fn", "dispatch_key"))
    require(torch.library, "Library.fallback", ("fn", "dispatch_key"))
    # Only for `doctor`, which has the adapters off. Importing Inductor takes seconds.
    if not is_on("inductor"):
        for place, parts in _PARTS.items():
            importlib.import_module(place.partition(":")[0])
            for part in parts:
                importlib.import_module(f"{__name__}.{part}").check()


@functools.cache
def install(torch: ModuleType) -> None:
    wrap(torch.library.Library, "impl", _impl)
    wrap(torch.library.Library, "fallback", _fallback)
    for place, parts in _PARTS.items():
        for part in parts:
            FirstUse("inductor", [place], functools.partial(_install, part))


def _install(part: str) -> None:
    module = importlib.import_module(f"{__name__}.{part}")
    module.check()
    module.install()


def _impl(
    original: Any, library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **more: Any
) -> None:
    original(library, op_name, fn, dispatch_key, **more)
    name = (op_name if isinstance(op_name, str) else op_name.name()).rpartition("::")[2]
    _note(library, f"{library.ns}::{name}", dispatch_key, fn)


def _fallback(original: Any, library: Any, fn: Any, dispatch_key: str = "", **more: Any) -> None:
    original(library, fn, dispatch_key, **more)
    _note(library, "any operator", dispatch_key, fn)


def _note(library: Any, op: str, key: str, function: Any) -> None:
    # A custom op's kernels refer to their library, which would then never be freed.
    if library.ns in ("aten", "prims", "_") or library.kind == "IMPL":
        place = op, key or library.dispatch_key or "CompositeImplicitAutograd"
        caller: Any = sys._getframe()
        while str(caller.f_globals.get("__name__")).startswith(("kernelcache.", "torch.library")):
            caller = caller.f_back
        is_by_torch = str(caller.f_globals.get("__name__")).startswith("torch.")
        registered.setdefault(library, {})[place] = function, is_by_torch
        ever_registered.add(place)
