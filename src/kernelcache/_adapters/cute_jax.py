"""`cutlass.jax.cutlass_call`, whose own cache is in memory only."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import sys
from types import ModuleType
from typing import Any

from kernelcache._adapters import cute
from kernelcache.adapter import (
    Inputs,
    Text,
    Tracer,
    Unsupported,
    fields_of,
    is_on,
    require,
    scan_as,
    shortcut,
    wrap,
)

_COMPILE = "cutlass.jax.compile"
_RESULT_FIELDS = {"module", "fingerprint", "spec", "workspace_requirements"}


def check(primitive: ModuleType) -> None:
    require(primitive, "get_or_compile_kernel", ("fn", "spec"))
    module = sys.modules.get(_COMPILE)
    require(module, "_CUTLASS_COMPILE_CACHE")
    unknown = {
        field.name for field in dataclasses.fields(require(module, "CompileResult"))
    } - _RESULT_FIELDS
    if unknown:
        raise Unsupported(f"its CompileResult has {', '.join(sorted(unknown))}")
    cute.check(sys.modules["cutlass"])


def install(primitive: ModuleType) -> None:
    wrap(primitive, "get_or_compile_kernel", _get_or_compile)
    wrap(sys.modules[_COMPILE], "get_or_compile_kernel", _get_or_compile)


class _Codec:
    """The workspace requirements on one line, then the module as it is."""

    __slots__ = ("spec",)

    def __init__(self, spec: Any) -> None:
        self.spec = spec

    def encode(self, result: Any) -> bytes:
        needs = [
            dataclasses.astuple(need) for need in getattr(result, "workspace_requirements", ())
        ]
        return b"%b\n%b" % (json.dumps(needs).encode(), result.module)

    def decode(self, data: bytes) -> Any:
        jax_compile = sys.modules[_COMPILE]
        line, _, module = data.partition(b"\n")
        needs = tuple(jax_compile.WorkspaceRequirement(*need) for need in json.loads(line))
        extra = {"workspace_requirements": needs} if needs else {}
        fingerprint = hashlib.sha256(module).digest()
        return jax_compile.CompileResult(
            module=module, fingerprint=fingerprint, spec=self.spec, **extra
        )


scan_as(_Codec)


def _arguments(spec: Any, keywords: dict[str, Any]) -> dict[str, object]:
    arguments = fields_of(spec) | {
        name: value for name, value in keywords.items() if value is not None
    }
    arguments |= {f"kwargs[{name}]": value for name, value in arguments.pop("kwargs")}
    # Said again on their own, so that a reason can show them.
    for side in ("in", "out"):
        arrays = ", ".join(
            f"{array.dtype}{list(array.shape)}" for array in arguments[f"{side}_args"]
        )
        arguments[f"{side}puts"] = Text(arrays)
    return arguments


def _get_or_compile(original: Any, fn: Any, spec: Any, **keywords: Any) -> Any:
    if not is_on("cute_jax"):
        return original(fn, spec, **keywords)
    return shortcut(_JaxCall(original, fn, spec, keywords))


class _JaxCall(Tracer[Any]):
    dsl = cute.NAME

    def __init__(self, original: Any, fn: Any, spec: Any, keywords: dict[str, Any]) -> None:
        self._original, self.function, self._spec, self._keywords = original, fn, spec, keywords
        self.code, self.arguments = (fn, sys.modules["cutlass"]), _arguments(spec, keywords)
        self.codec = _Codec(spec)
        # Its own memory holds our results too, so that `release_compile_cache()` frees them.
        self.memory = self._own_memory = sys.modules[_COMPILE]._CUTLASS_COMPILE_CACHE

    def key(self, inputs: Inputs) -> None:
        # The DSL exports the module's host code for this very CPU.
        inputs.cpu()

    def run(self) -> Any:
        """Past its own memory, which could answer with a kernel from before a global changed."""
        original, fn, spec, memory = self._original, self.function, self._spec, self._own_memory
        if not self.has_key:  # its own rules for memory are then the best there are
            self.always_compiles = False
            return original(fn, spec, **self._keywords)
        token = object()
        if hasattr(sys.modules[_COMPILE], "CompileCacheKey"):
            try:
                return original(fn, spec, compile_key=token)  # which also spares it a trace
            finally:
                for key in [k for k in list(memory) if getattr(k, "compile_key", None) is token]:
                    memory.pop(key, None)
        memory.pop((fn, spec), None)
        try:
            return original(fn, spec)
        finally:
            memory.pop((fn, spec), None)
