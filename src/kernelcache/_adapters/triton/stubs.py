"""The C extensions that Triton builds to load and launch kernels, at 0.5 s each."""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import inspect
import os
import sys
import sysconfig
import tempfile
from types import ModuleType
from typing import Any

import triton
from triton.runtime import build as builder

from kernelcache import _cache
from kernelcache._adapters import hooks
from kernelcache._adapters.triton import toolchain
from kernelcache._config import settings
from kernelcache._core.key import Key, digest
from kernelcache._lookup import Lookup
from kernelcache._runtime.memory_file import memory_file, path_for_loader
from kernelcache._runtime.messages import cause
from kernelcache._store.tiers import open_store

_BUILDERS = ("compile_module_from_src", "compile_module_from_file")
_LIBRARY = "library"

_loaded: dict[str, ModuleType] = {}
# Triton 3.6 asks for a launcher with each kernel, and these two would be most of what that costs.
_real_path = functools.cache(os.path.realpath)
_signature = functools.cache(inspect.signature)


def install() -> None:
    users = [module for name, module in list(sys.modules.items()) if name.startswith("triton.")]
    for name in filter(vars(builder).__contains__, _BUILDERS):
        original = getattr(builder, name)
        hooks.wrap(builder, name, _compile_module)
        for module in users:  # the drivers have imported it by name
            if getattr(module, "__dict__", {}).get(name) is original:
                setattr(module, name, getattr(builder, name))


def _compile_module(original: Any, *args: Any, **kwargs: Any) -> Any:
    key = None
    if hooks.is_on("triton") and open_store(settings()) and not toolchain.why_left_to_triton():
        given = _signature(original).bind(*args, **kwargs).arguments
        key = _key(given)
    if key is None:
        return original(*args, **kwargs)
    if key.address.digest in _loaded:
        return _loaded[key.address.digest]
    name = given["name"]

    def build() -> tuple[ModuleType, _cache.Record | None]:
        library = _built(given)
        try:
            module = _load(name, library)
        except (ImportError, OSError) as error:
            _cache.cannot_store(lookup, f"it does not load from memory ({cause(error)})")
            return original(*args, **kwargs), None
        return module, _cache.Record("triton stub", {_LIBRARY: library}, deflate=[_LIBRARY])

    op = f"triton.{name.removeprefix('__triton_')}"
    with _Apart(op, toolchain.NAME, str) as lookup:
        module = _cache.fetch(
            lookup, key, lambda entry: _load(name, entry.payload(_LIBRARY)), build
        )
    return _loaded.setdefault(key.address.digest, module)


class _Apart(Lookup):
    """Has its own event: a new stub does not mean that the kernel around it was compiled."""

    def __init__(self, op: str, *args: Any) -> None:
        super().__init__(op, *args)
        self.op, self._observer = op, None

    def check_policy(self) -> None:
        """A stub links against the GPU's driver, so no warm-up without a GPU can cover it."""


def _key(given: dict[str, Any]) -> Key | None:
    """None for what is not one of Triton's own stubs, and may have headers of its own."""
    home = _real_path(os.path.dirname(triton.__file__)) + os.sep
    paths = [*(given.get("include_dirs") or ()), *filter(None, [given.get("src_path")])]
    is_tritons = all(_real_path(path).startswith(home) for path in paths)
    is_c = given.get("language", "c") == "c" and given.get("src_path", ".c").endswith(".c")
    if not (paths and is_tritons and is_c) or triton.knobs.build.impl:
        return None
    try:
        source = given.get("src") or _real_path(given["src_path"]).removeprefix(home)
        parts = {
            "argument source": digest(source),
            "compiler triton": toolchain.compiler(),
            "python": sysconfig.get_config_var("EXT_SUFFIX"),
            "libc": os.confstr("CS_GNU_LIBC_VERSION") or "",
            "flags": repr([given.get("libraries") or [], given.get("ccflags") or []]),
        }
    except Exception:  # its kernels have the same trouble, and say so
        return None
    return Key(f"triton stub {given['name']}", parts)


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
    with open(memory_file(), "wb") as file:
        file.write(library)
        file.flush()
        path = path_for_loader(file.fileno())
        loader = importlib.machinery.ExtensionFileLoader(name, path)
        spec = importlib.machinery.ModuleSpec(name, loader, origin=path)
        module = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
    return module
