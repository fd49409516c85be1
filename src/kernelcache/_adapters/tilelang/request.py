"""All that one compile is given."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import tilelang
from tilelang import tvm
from tilelang.transform.pass_config import normalize_pass_configs

from kernelcache._model.errors import Unencodable
from kernelcache._model.lazy import lazy

DEVICE_FLAGS = "tl.device_compile_flags"
# TileLang's other back ends keep its own cache.
_SUPPORTED = ("cuda", "cutedsl", "cpu")


@dataclasses.dataclass
class Request:
    """`cache` is TileLang's cache for the back end, and `context` holds the resolved targets."""

    cache: Any
    context: Any
    func: Any
    out_idx: Any
    pass_configs: dict[str, Any]
    compile_flags: Any
    verbose: bool = False

    @classmethod
    def of(cls, func: Any, given: Mapping[str, Any]) -> Request:
        """From the keywords of `tilelang.compile`."""
        merge = sys.modules["tilelang.jit"]._merge_func_compile_args
        out_idx, configs, compile_flags = merge(
            func, *map(given.get, ("out_idx", "pass_configs", "compile_flags"))
        )
        cache, context, verbose = resolve(given)
        configs = normalize_pass_configs(configs)
        return cls(cache, context, func, out_idx, configs, compile_flags, verbose)

    @property
    def backend(self) -> str:
        return str(self.context.execution_backend.name)

    @lazy
    def symbol(self) -> str:
        return str((self.func.attrs or {}).get("global_symbol", "kernel"))

    @property
    def op(self) -> str:
        """Most kernels are called `main`, so the file helps to tell them apart."""
        span = self.func.span or self.func.body.span
        path = str(span.source_name.name) if span else ""
        stem = os.path.basename(path).removesuffix(".py")
        return f"{stem}.{self.symbol}" if stem.isidentifier() else self.symbol

    @lazy
    def arguments(self) -> dict[str, str]:
        shown, buffers = {}, self.func.buffer_map
        for parameter in self.func.params:
            buffer = buffers.get(parameter)
            if buffer is None:
                shown[str(parameter.name)] = str(parameter.dtype)
            else:
                shape = ", ".join(str(getattr(size, "value", size)) for size in buffer.shape)
                shown[str(buffer.name)] = f"{buffer.dtype}[{shape}]"
        return shown

    def text(self) -> str:
        return ", ".join(f"{name}={shown}" for name, shown in self.arguments.items())

    def compile(self) -> Any:
        """Past every cache."""
        return tilelang.JITKernel(
            self.func,
            out_idx=self.out_idx,
            execution_backend=self.backend,
            target=self.context.target,
            target_host=self.context.target_host,
            verbose=self.verbose,
            pass_configs=self.pass_configs,
            compile_flags=self.compile_flags,
            backend_context=self.context,
        )


def is_supported(context: Any) -> bool:
    return context.module.name in _SUPPORTED


def resolve(given: Mapping[str, Any]) -> tuple[Any, Any, bool]:
    """TileLang's cache, context and verbosity for these keywords."""
    names = ("target", "target_host", "execution_backend", "verbose")
    cache, context, verbose = tilelang.cache._resolve_cache_dispatch(*map(given.get, names))
    return cache, context, verbose


def plain(value: Any) -> Any:
    """An option as JSON data. Those that come from a function's attributes are TVM objects."""
    if isinstance(value, (tvm.tirx.IntImm, tvm.tirx.FloatImm, tvm.tirx.StringImm)):
        return bool(value.value) if value.dtype == "bool" else plain(value.value)
    if value is None or isinstance(value, (bool, int, float)):
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, Mapping):
        return {plain(name): plain(item) for name, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return [plain(item) for item in value]
    raise Unencodable(f"an option holds a {type(value).__name__}")


def listed(compile_flags: Any) -> list[str]:
    given = plain(compile_flags) or []
    return [given] if isinstance(given, str) else [str(flag) for flag in given]
