"""cuTile (cuda.tile): the step from a kernel's bytecode to its cubin, in place of its own cache."""

from __future__ import annotations

import functools
import inspect
import os
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from cuda.tile import _compile as tile

from kernelcache._adapters.below import PatchesBelow
from kernelcache._adapters.native import answers, nvrtc
from kernelcache.adapter import Artifact, Compile, Inputs, Output, cached, require, wrap

NAME = "cutile"
# The kernel being compiled: its name, and its bytecode without source paths and lines.
_kernel: ContextVar[tuple[str, bytes] | None] = ContextVar("kernel", default=None)


def check(_: Any) -> None:
    require(tile, "compile_cubin", ["fname_bytecode", "sm_arch", "linker_inputs", "debug_info"])
    require(tile, "_get_bytecode", ["ir_keeper", "compiler_options", "anonymize_debug_info"])


def install(_: Any) -> None:
    wrap(tile, "_get_bytecode", _bytecode)
    wrap(tile, "compile_cubin", _compile, binds=True)
    for name in ("cache_lookup", "cache_store", "evict_lru"):
        wrap(tile, name, lambda own, *args: None if _is_on() else own(*args))
    for name in ("_get_max_supported_bytecode_version", "_get_compiler_version_string"):
        wrap(tile, name, functools.cache(_ask))


def _is_on() -> bool:
    return nvrtc.is_wanted(NAME) and tile.default_tile_context.config.cache_dir is not None


def _programs() -> tuple[str, str]:
    """tileiras, and a program of the toolkit from which it takes ptxas and NVVM."""
    try:
        found = tile._find_compiler_bin()
    except FileNotFoundError:
        return "tileiras", "tileiras"
    if found.pass_cuda_home_var and (home := os.environ.get("CUDA_HOME")):
        return found.path, f"{home}/bin/nvcc"
    return found.path, found.path if Path(found.path).with_name("ptxas").exists() else "ptxas"


def _ask(original: Any, *args: Any, **kwargs: Any) -> Any:
    """cuTile runs tileiras to learn its version, and which bytecode it takes."""
    run = functools.partial(original, *args, **kwargs)
    if not _is_on():
        return run()
    question = f"{original.__name__} {kwargs} of cuTile {tile.cutile_version}"
    answer = answers.of_program(NAME, question, _programs()[0], run)
    return tile.BytecodeVersion(answer) if isinstance(answer, int) else answer


def _bytecode(original: Any, ir_keeper: Any, options: Any, anonymize_debug_info: bool) -> Any:
    plain = original(ir_keeper, options, anonymize_debug_info=True) if _is_on() else None
    _kernel.set(plain and (ir_keeper.ann_func.pyfunc.__name__, bytes(plain.bytecode)))
    return original(ir_keeper, options, anonymize_debug_info=anonymize_debug_info)


def _compile(original: Any, *args: Any, **kwargs: Any) -> Any:
    call, kernel = inspect.signature(original).bind(*args, **kwargs), _kernel.get()
    call.apply_defaults()
    _kernel.set(None)
    return (
        cached(_TileCubin(original, call.arguments, *kernel))
        if kernel
        else original(*args, **kwargs)
    )


class _TileCubin(Compile[Path]):
    dsl = NAME

    def __init__(self, original: Any, given: dict[str, Any], name: str, bytecode: bytes) -> None:
        self._original, self._given, self.op, self._bytecode = original, given, name, bytecode
        self._path, self._patches = Path(given["fname_bytecode"]), PatchesBelow("cuda", original)

    def key(self, inputs: Inputs) -> None:
        given = self._given
        is_for_debugger = given["debug_info"] == "full"
        inputs.value("traced code", self._path.read_bytes() if is_for_debugger else self._bytecode)
        inputs.value("target", given["sm_arch"])
        level = given["compiler_options"].opt_level_for_target(given["sm_arch"])
        inputs.value("options", [level, given["debug_info"], *given["preview_features"]])
        inputs.program(*_programs())
        self._patches.add(inputs)
        for path in given["linker_inputs"]:
            inputs.file(path)

    def build(self, out: Output, inputs: Inputs) -> Path:
        with self._patches.running(inputs):
            path = Path(self._original(**self._given))
        out.add("cubin", path.read_bytes())
        return path

    def load(self, artifact: Artifact) -> Path:
        (path := self._path.with_suffix(".cubin")).write_bytes(artifact["cubin"])
        return path
