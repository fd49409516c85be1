"""Turns a lowered module into payloads. It takes the place of the DSL's own code generation."""

from __future__ import annotations

import contextlib
import io
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from typing import Any

from kernelcache._adapters.cute.engine import LIBRARY, MODULE, OBJECT, Engine
from kernelcache._adapters.cute.toolchain import NAME
from kernelcache.adapter import (
    Inputs,
    Output,
    memory_file,
)

# The host code only checks arguments and launches, so the oldest CPU costs it nothing.
_BASELINE_CPU = {"x86_64": "x86-64"}.get(os.uname().machine, "generic")
LINKERS = ("ld", "ld.lld", "ld.gold")
# -Bsymbolic: every object has a `cuda_init`, and must call its own.
_LINK_FLAGS = ("-shared", "-Bsymbolic", "-s", "-z", "noexecstack", "-z", "text")


def export(
    out: Output, module: Any, name: str, libraries: Sequence[str], *, tvm_ffi: bool
) -> Engine:
    """The engine runs the very bytes that are stored."""
    bytecode = io.BytesIO()
    module.operation.write_bytecode(bytecode)

    def attempt(portable: bool) -> Engine:
        with _portable(module) if portable else contextlib.nullcontext():
            code = _tvm_ffi_object(module) if tvm_ffi else _classic_object(module, name, portable)
        library = _link(code)
        made = ({LIBRARY: library} if library else {}) | {OBJECT: code, MODULE: bytecode.getvalue()}
        engine = Engine(made, libraries, (name, name), tvm_ffi=tvm_ffi)
        out.meta = {"name": name} if portable else {"name": name, "cpu": Inputs().cpu()}
        for part, data in made.items():
            out.add(part, data, compress=part != LIBRARY)
        out.codec = NAME
        return engine

    try:
        return attempt(portable=True)
    except OSError:  # for bfloat16 on an old CPU it needs a helper that few systems have
        return attempt(portable=False)


@contextlib.contextmanager
def _portable(module: Any) -> Iterator[None]:
    from cutlass._mlir import ir

    with module.context:
        wanted = {
            "target_cpu": ir.StringAttr.get(_BASELINE_CPU),
            "target_features": ir.Attribute.parse("#llvm.target_features<[]>"),
        }
    functions = [op.operation for op in module.body.operations if op.operation.name == "llvm.func"]
    added = [(op, name) for op in functions for name in wanted if name not in op.attributes]
    for op, name in added:
        op.attributes[name] = wanted[name]
    try:
        yield
    finally:
        for op, name in added:  # the user's own exports must be as without us
            del op.attributes[name]


def _tvm_ffi_object(module: Any) -> bytes:
    from cutlass._mlir._mlir_libs._cutlass_ir import _aot_support

    return bytes(
        _aot_support.export_module_to_bytes(module, format="o", opt_level=3, enable_pic=True)
    )


def _classic_object(module: Any, name: str, portable: bool) -> bytes:
    """This exporter adds the wrappers that take packed arguments."""
    from cutlass._mlir._mlir_libs._cutlass_ir import _mlirExecutionEngine

    host = {"host_cpu": _BASELINE_CPU, "host_triple": f"{os.uname().machine}-unknown-linux-gnu"}
    with scratch() as (descriptor, path):
        _mlirExecutionEngine.dump_object_file_pic(module, path, name, **(host if portable else {}))
        return content(descriptor)


def _link(code: bytes) -> bytes | None:
    linker = next(filter(None, map(shutil.which, LINKERS)), None)
    if linker is None:
        return None
    with (
        contextlib.suppress(OSError, subprocess.SubprocessError),
        scratch(code) as source,
        scratch() as output,
    ):
        subprocess.run(
            [linker, *_LINK_FLAGS, "-o", output[1], source[1]],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            pass_fds=(source[0], output[0]),
            check=True,
            timeout=60,
        )
        return content(output[0])
    return None


@contextlib.contextmanager
def scratch(data: bytes = b"") -> Iterator[tuple[int, str]]:
    """A file in memory: it needs no writable folder, and a kill leaves nothing behind."""
    descriptor = memory_file(data)
    try:
        yield descriptor, f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)


def content(descriptor: int) -> bytes:
    return os.pread(descriptor, os.fstat(descriptor).st_size, 0)
