"""All that one compile is given."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tilelang
from tilelang import tvm
from tilelang.transform.pass_config import normalize_pass_configs

from kernelcache.adapter import Uncacheable, lazy

DEVICE_FLAGS = "tl.device_compile_flags"


class BackEnd(NamedTuple):
    """Where a kernel is to run, as TileLang has resolved it. `cache` is its cache for that."""

    cache: Any
    name: str
    target: Any
    target_host: Any
    # TileLang's own object for all this, from 0.1.14 on.
    context: Any = None

    @classmethod
    def of(cls, cache: Any, context: Any) -> BackEnd:
        name = str(context.execution_backend.name)
        return cls(cache, name, context.target, context.target_host, context)

    @property
    def device(self) -> str:
        if self.context is not None:
            return str(self.context.module.name)
        kind = str(self.target.kind.name)
        return "cpu" if kind in ("c", "llvm") else kind

    @property
    def is_supported(self) -> bool:
        """TileLang's other back ends keep its own cache."""
        return self.device in ("cuda", "cutedsl", "cpu")

    def keywords(self) -> dict[str, Any]:
        """For `tilelang.compile`."""
        targets = {"target": self.target, "target_host": self.target_host}
        return targets | {"execution_backend": self.name}

    def own_keywords(self) -> dict[str, Any]:
        """For the methods of TileLang's cache."""
        return self.keywords() if self.context is None else {"backend_context": self.context}


def back_end_for(given: Mapping[str, Any]) -> tuple[BackEnd, bool]:
    """The back end and the verbosity that follow from the keywords of `tilelang.compile`."""
    ask = tilelang.cache._resolve_cache_dispatch
    cache, *found, verbose = ask(*map(given.get, _parameters(ask)))
    if len(found) == 1:
        return BackEnd.of(cache, *found), verbose
    (target, name), host = found, given.get("target_host")
    return BackEnd(cache, name, target, host and tvm.target.Target(host)), verbose


@functools.cache
def _parameters(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters)


@dataclasses.dataclass
class Request:
    back_end: BackEnd
    func: Any
    out_idx: Any
    pass_configs: dict[str, Any]
    compile_flags: Any
    verbose: bool = False

    @classmethod
    def of(cls, func: Any, given: Mapping[str, Any]) -> Request:
        """From the keywords of `tilelang.compile`.

        Before 0.1.16, options in the function's attributes count only as a part of its code.
        """
        options = [given.get(name) for name in ("out_idx", "pass_configs", "compile_flags")]
        merge = getattr(sys.modules["tilelang.jit"], "_merge_func_compile_args", None)
        out_idx, configs, compile_flags = merge(func, *options) if merge else options
        back_end, verbose = back_end_for(given)
        return cls(back_end, func, out_idx, normalize_pass_configs(configs), compile_flags, verbose)

    @lazy
    def symbol(self) -> str:
        return str((self.func.attrs or {}).get("global_symbol", "kernel"))

    @property
    def op(self) -> str:
        """Most kernels are called `main`, so the file helps to tell them apart."""
        span = getattr(self.func, "span", None) or getattr(self.func.body, "span", None)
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
            verbose=self.verbose,
            pass_configs=self.pass_configs,
            compile_flags=self.compile_flags,
            **self.back_end.keywords() | self.back_end.own_keywords(),
        )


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
    raise Uncacheable(f"an option holds a {type(value).__name__}")


def listed(compile_flags: Any) -> list[str]:
    given = plain(compile_flags) or []
    return [given] if isinstance(given, str) else [str(flag) for flag in given]
