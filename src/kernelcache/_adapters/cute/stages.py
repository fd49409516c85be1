"""What `kernelcache show` cannot get back from a kernel's binary. No job reads any of it."""

from __future__ import annotations

import contextlib
import os
import re
import resource
from collections.abc import Iterator
from typing import Any

from kernelcache._adapters.cute import toolchain
from kernelcache._adapters.cute.export import content, scratch

_PASS = "cute-to-nvvm{"
# A dump that cannot be opened fails the compile, so only the versions that were tried get one.
_DUMPS_TO_MEMORY = ("4.7.", "4.8.", "4.9.")
_CONSTANT = re.compile(r"(%\d+) = llvm\.mlir\.constant\((\d+) : i64\)")
# The third field of a cudaLaunchConfig_t is set, and then the kernel is named.
_LAUNCH = re.compile(
    r"\[0, 2\] [^\n]*struct<\(array<3 x i32>, array<3 x i32>, i64,[^\n]*\s+llvm\.store (%\w+)"
    r"|addressof @kernels_(\w+)"
)


@contextlib.contextmanager
def dumping_ptx(pipeline: str, ptx: bytearray) -> Iterator[str]:
    """A pipeline that makes the same code. After the block, `ptx` has its PTX if it could be kept.

    The dump goes to memory, because LLVM aborts the process when a write fails.
    """
    with contextlib.ExitStack() as stack:
        descriptor, path = -1, ""
        has_room = resource.getrlimit(resource.RLIMIT_FSIZE)[0] == resource.RLIM_INFINITY
        if has_room and toolchain.compiler().startswith(_DUMPS_TO_MEMORY):
            with contextlib.suppress(OSError):
                descriptor, path = stack.enter_context(scratch())
        if not os.access(path, os.W_OK) or "dump-ptx-path" in pipeline:
            yield pipeline
            return
        # The DSL adds ".sm_90a.ptx" to the path, and the NUL ends it before that.
        yield pipeline.replace(_PASS, f"{_PASS}dump-ptx-path='{path}\0' ", 1)
        ptx += content(descriptor)


def launch_shared_memory(lowered: Any, name: str) -> dict[str, int]:
    """The bytes that the host function `name` asks for, for each kernel where that is constant."""
    from cutlass._mlir import ir

    host = ir.SymbolTable(lowered.operation)[name].operation
    text = host.get_asm(use_local_scope=True, assume_verified=True)
    constants, found, size = dict(_CONSTANT.findall(text)), dict[str, int](), None
    for value, kernel in _LAUNCH.findall(text):
        if value:
            size = constants.get(value)
        elif size is not None:
            found[kernel], size = max(found.get(kernel, 0), int(size)), None
    return found
