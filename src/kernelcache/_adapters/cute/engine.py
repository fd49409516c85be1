"""Runs a stored object: as a linked library, or in the DSL's own JIT linker."""

from __future__ import annotations

import _ctypes
import contextlib
import ctypes
import functools
import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

from kernelcache._adapters.cute.toolchain import RUNTIME
from kernelcache.adapter import (
    Artifact,
    Inputs,
    Miss,
    memory_file,
    path_for_loader,
)

LIBRARY, OBJECT, MODULE = "library", "object", "module"

_BEFORE_NAME = tuple(
    start + prefix
    for start in ("@", '@"', 'sym_name = "')
    for prefix in ("", "_mlir_ciface_", "__tvm_ffi_", "_mlir_ciface___tvm_ffi_", "__")
)
_AFTER_NAME = r"_cuda_state|[^\w$.]"
_PACKED = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@functools.cache
def _load_runtime(path: str) -> None:
    ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    # Host code may call into these, for mathematics and for 16-bit floats.
    for name in ("libm.so.6", "libgcc_s.so.1"):
        with contextlib.suppress(OSError):
            ctypes.CDLL(name, ctypes.RTLD_GLOBAL)


class _LoadedLibrary:
    """A shared library, which stays loaded for as long as this object lives.

    Its copy is in anonymous memory, so trimming, a network file system or a `noexec` mount cannot
    take it away, and a kill leaves nothing behind.
    """

    _handle = 0

    def __init__(self, data: bytes) -> None:
        descriptor = memory_file(data)
        try:
            self._handle = _ctypes.dlopen(path_for_loader(descriptor), os.RTLD_NOW | os.RTLD_LOCAL)
        finally:
            os.close(descriptor)

    def lookup(self, symbol: str) -> int | None:
        try:
            return int(_ctypes.dlsym(self._handle, symbol))
        except OSError:
            return None

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._handle and not is_finalizing():
            _ctypes.dlclose(self._handle)


class Engine:
    """Stands where the DSL expects its ExecutionEngine.

    A function's name holds the example values of its arguments, so one entry serves several
    names. `names` are the one in the stored code and the one that the DSL will ask for.
    """

    def __init__(
        self,
        files: Artifact | dict[str, bytes],
        libraries: Sequence[str],
        names: tuple[str, str],
        *,
        tvm_ffi: bool,
    ) -> None:
        self._names = names
        if tvm_ffi:
            __import__("tvm_ffi")  # which loads its own library for all to see
        # Other libraries stay private to a JIT linker, where their symbols cannot collide.
        if LIBRARY in files and [os.path.basename(path) for path in libraries] == [RUNTIME]:
            with contextlib.suppress(OSError, AttributeError):
                _load_runtime(libraries[0])
                self._code: Any = _LoadedLibrary(files[LIBRARY])
                return
        from cutlass._mlir._mlir_libs._cutlass_ir._execution_engine import BinaryExecutionEngine

        self._code = BinaryExecutionEngine(files[OBJECT], list(libraries), True)
        # It links when first asked, and we want to hear of a failure now.
        if not self.address(names[1]):
            raise OSError("the object does not link")

    @classmethod
    def of(
        cls, artifact: Artifact, libraries: Sequence[str], name: str, *, tvm_ffi: bool
    ) -> Engine:
        meta = artifact.meta
        if "cpu" in meta and meta["cpu"] != Inputs().cpu():
            raise Miss("its host code was made for another CPU")
        return cls(artifact, libraries, (meta["name"], name), tvm_ffi=tvm_ffi)

    def address(self, symbol: str) -> int | None:
        stored, wanted = self._names
        if symbol.endswith(wanted):
            symbol = symbol.removesuffix(wanted) + stored
        try:
            return self._code.lookup(symbol)  # type: ignore[no-any-return]
        except RuntimeError:
            return None

    def raw_lookup(self, name: str) -> int | None:
        return self.address(f"_mlir_{name}")

    def lookup(self, name: str) -> Any:
        return _PACKED(self.raw_lookup(f"_mlir_ciface_{name}") or 0)

    def tvm_ffi_function(self) -> Any:
        import tvm_ffi

        address = self.address(f"__tvm_ffi_{self._names[1]}")
        if not address:
            raise OSError("the object has no tvm-ffi function")
        return tvm_ffi.Function.__from_extern_c__(address, keep_alive_object=self)


def lowered_module(bytecode: bytes, names: tuple[str, str]) -> Any:
    """In the current MLIR context. The DSL exports from this."""
    from cutlass._mlir import ir

    module = ir.Module.parse(bytecode)
    if names[0] == names[1]:
        return module
    return ir.Module.parse(renamed(str(module), *names))


def renamed(text: str, old: str, new: str) -> str:
    """Replaces a host function's name in the symbols made from it, and nowhere else."""
    first, *rest = text.split(old)
    pieces = [first]
    for after in rest:
        is_symbol = pieces[-1].endswith(_BEFORE_NAME) and re.match(_AFTER_NAME, after)
        pieces += [new if is_symbol else old, after]
    return "".join(pieces)
