"""The C extensions that Triton builds to load and launch kernels, at 0.5 s each."""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import inspect
import os
import shutil
import sysconfig
import tempfile
from collections.abc import Callable
from types import ModuleType
from typing import Any

import triton
from triton.runtime import build as builder

from kernelcache._adapters.triton import toolchain
from kernelcache.adapter import (
    Artifact,
    Compile,
    Frame,
    Inputs,
    Output,
    Policy,
    cached,
    cause,
    digest,
    is_on,
    memory_file,
    path_for_loader,
    rebind,
    require,
    wrap,
)

_BUILDERS = ("compile_module_from_src", "compile_module_from_file")
_LIBRARY = "library"

_loaded: dict[Any, Any] = {}
# Triton 3.6 asks for a launcher with each kernel, and these two would be most of what that costs.
_real_path = functools.cache(os.path.realpath)
_signature = functools.cache(inspect.signature)


def install() -> None:
    for name in filter(vars(builder).__contains__, _BUILDERS):
        original = require(builder, name)
        wrap(builder, name, _compile_module, binds=True)
        rebind({original: getattr(builder, name)}, "triton.")


def _compile_module(original: Any, *args: Any, **kwargs: Any) -> Any:
    if is_on("triton") and not toolchain.why_left_to_triton():
        given = _signature(original).bind(*args, **kwargs).arguments
        # A stub links against the GPU's driver, so no warm-up without a GPU can cover it.
        name, policy = given["name"].removeprefix("__triton_"), Policy(helper=True)
        frame = Frame(f"triton.{name}", "triton", policy, text=str)
        if (source := _own_source(given)) and frame.store:
            with frame:
                return cached(
                    _Stub(given, source, lambda: original(*args, **kwargs)), policy, frame
                )
    return original(*args, **kwargs)


def _own_source(given: dict[str, Any]) -> str | None:
    """None for what is not one of Triton's own stubs, and may have headers of its own."""
    home = _real_path(os.path.dirname(triton.__file__)) + os.sep
    paths = [*(given.get("include_dirs") or ()), *filter(None, [given.get("src_path")])]
    is_tritons = all(_real_path(path).startswith(home) for path in paths)
    is_c = given.get("language", "c") == "c" and given.get("src_path", ".c").endswith(".c")
    if not (paths and is_tritons and is_c) or triton.knobs.build.impl:
        return None
    return str(given.get("src") or _real_path(given.get("src_path", "")).removeprefix(home))


class _Stub(Compile[ModuleType]):
    memory = _loaded

    def __init__(self, given: dict[str, Any], source: str, run: Callable[[], ModuleType]) -> None:
        self._given, self._source, self._run = given, source, run
        self.family = f"triton stub {given['name']}"

    def key(self, inputs: Inputs) -> None:
        inputs.argument("source", digest(self._source))
        inputs.value("compiler triton", toolchain.compiler())
        inputs.value("python", sysconfig.get_config_var("EXT_SUFFIX"))
        inputs.value("libc", os.confstr("CS_GNU_LIBC_VERSION") or "")
        inputs.value("flags", [self._given.get(name) or [] for name in ("libraries", "ccflags")])
        # The one that Triton would choose.
        inputs.program(
            os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang") or "gcc"
        )

    def build(self, out: Output, inputs: Inputs) -> ModuleType:
        out.add(_LIBRARY, library := _built(self._given), compress=True)
        out.codec = "triton stub"
        try:
            return _load(self._given["name"], library)
        except (ImportError, OSError) as error:
            out.discard(f"it does not load from memory ({cause(error)})")
            return self._run()

    def load(self, artifact: Artifact) -> ModuleType:
        return _load(self._given["name"], artifact[_LIBRARY])


def _built(given: dict[str, Any]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        path = given.get("src_path") or f"{folder}/{given['name']}.c"
        if "src" in given:
            with open(path, "w", encoding="utf-8") as source:
                source.write(given["src"])
        lists = ("library_dirs", "include_dirs", "libraries", "ccflags")
        built = builder._build(given["name"], path, folder, *(given.get(n) or [] for n in lists))
        with open(built, "rb") as library:
            return library.read()


def _load(name: str, library: bytes) -> ModuleType:
    """From anonymous memory, which neither trimming nor a `noexec` mount can take away."""
    with open(memory_file(library), "rb") as file:
        path = path_for_loader(file.fileno())
        loader = importlib.machinery.ExtensionFileLoader(name, path)
        spec = importlib.machinery.ModuleSpec(name, loader, origin=path)
        module = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
    return module
