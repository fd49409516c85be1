"""Skips Dynamo's trace of a frame that an earlier process has traced.

`recording` looks on during a trace, and `saving` turns that into `facts`. `loading` checks them
against the live frame, and has Dynamo build its usual guards. The graphs are the entries of the
inductor adapter, which also holds the hook in Dynamo's compiler.
"""

from __future__ import annotations

from types import ModuleType

from kernelcache.adapter import require


def check(torch: ModuleType) -> None:
    from torch._dynamo import convert_frame, guards

    from kernelcache._adapters.dynamo import graphs, recording

    require(convert_frame, "_compile", ("closure", "compiler_fn", "hooks", "cache_size"))
    require(guards, "CheckFunctionManager", ("shape_code_parts",))
    recording.check()
    graphs.check()


def install(torch: ModuleType) -> None:
    from kernelcache._adapters.dynamo import shortcut
    from kernelcache._adapters.inductor import dynamo

    dynamo.shortcut = shortcut.compile_frame
