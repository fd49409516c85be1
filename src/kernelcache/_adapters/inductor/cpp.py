"""The C++ kernels of CPU graphs, and the test programs by which Inductor picks its instructions.

torch builds a kernel even after a hit in its graph cache, unless the library lies in its folder.
"""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import functools
import os
import shlex
import shutil
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._inductor import async_compile, codecache, config, cpp_builder, cpu_vec_isa

from kernelcache._host.settings.config import settings
from kernelcache._inputs.files.executables import identify
from kernelcache._inputs.process import cpu_features
from kernelcache._model.key import digest
from kernelcache._store.local import extract
from kernelcache.adapter import (
    Artifact,
    Compile,
    Inputs,
    Miss,
    Output,
    SplitLookup,
    is_on,
    require,
    wrap,
)

_TORCH = os.path.dirname(torch.__file__)
_LIBRARY = "library"
# torch asks for each library twice: in a pool's thread, and before it loads it.
_done: set[str] = set()
# How many libraries this process has needed that torch had not built by itself.
not_torchs = 0
_header_lock = threading.Lock()
_probe_errors: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar(
    "probe_errors", default=None
)


def check() -> None:
    require(codecache, "_worker_compile_cpp", ("lock_path", "cpp_builders"))
    require(codecache, "_precompile_header", ("header",))
    require(cpu_vec_isa, "VecISA.check_build", ("code",))
    require(async_compile, "AsyncCompile.submit", ("task",))
    for name in ("build", "get_command_line", "get_target_file_path"):
        require(cpp_builder.CppBuilder, name)


def install() -> None:
    wrap(codecache, "_worker_compile_cpp", _library)
    wrap(codecache, "_precompile_header", _header)
    wrap(cpp_builder.CppBuilder, "build", _build)
    wrap(cpu_vec_isa.VecISA, "check_build", _probe)
    wrap(async_compile.AsyncCompile, "submit", _submit)
    async_compile.AsyncCompile.submit = staticmethod(async_compile.AsyncCompile.submit)


def _is_wanted() -> bool:
    return is_on("inductor") and not config.force_disable_caches


def _submit(original: Any, task: Callable[[], Any]) -> Any:
    """So that `no_compile` and `override` hold in the pool's threads."""
    is_wanted = is_on("inductor")
    return original(functools.partial(contextvars.copy_context().run, task) if is_wanted else task)


class _Header(str):
    """A header by its plain name, precompiled only if a kernel is built. That takes seconds."""

    precompile: Callable[[], str]


def _header(original: Any, header: str, *args: Any, **kwargs: Any) -> Any:
    if not _is_wanted() or kwargs.get("aot_mode"):
        return original(header, *args, **kwargs)
    later = _Header(header)
    later.precompile = functools.partial(original, header, *args, **kwargs)
    return later


def _precompile(builder: Any) -> str:
    """Makes the builder use its precompiled header, and returns the path if it has one."""
    header = builder._build_option.precompiled_header
    if not isinstance(header, _Header):
        return ""
    with _header_lock:
        path = header.precompile()
    flags = builder._include_dirs_args
    builder._include_dirs_args = flags.replace(f"-include {header} ", f"-include {path} ")
    return path


def _build(original: Any, builder: Any) -> Any:
    _precompile(builder)
    try:
        return original(builder)
    except Exception as error:
        if (errors := _probe_errors.get()) is not None:
            errors.append(str(getattr(error, "output", "")))
        raise


def _add_toolchain(inputs: Inputs, compiler: str) -> None:
    inputs.program(*shlex.split(compiler)[:1], name="C++")
    inputs.package("torch")
    inputs.value("CPU features", cpu_features())  # torch passes -march=native


def _library(original: Any, lock_path: str, builders: Sequence[Any]) -> None:
    global not_torchs
    target = builders[-1].get_target_file_path()
    if (
        not _is_wanted()
        or builders[-1]._precompiling
        or (target in _done and os.path.exists(target))
    ):
        original(lock_path, builders)
        return
    library = _Library(builders, lambda: original(lock_path, builders))
    not_torchs += not library.is_torchs()
    with SplitLookup(library.op, library.dsl) as lookup:
        try:
            lookup.get(library, lock=True)
        except Miss as miss:
            # If an input of our entry has changed, torch's file is as stale as that entry.
            is_stale = bool(miss.reason and miss.reason.changes)
            if not is_stale and library.is_in_torchs_folder():
                lookup.found_elsewhere("from torch's own cache")
            else:
                lookup.compiling()
            lookup.put(library)
    _done.add(target)


class _Library(Compile[None]):
    """A file beside torch's library says for which compiler and CPU we put it there."""

    op, dsl = "C++ kernel", "inductor"

    def __init__(self, builders: Sequence[Any], run: Callable[[], None]) -> None:
        self._builders, self._run = builders, run
        self._made = [builder.get_target_file_path() for builder in builders]
        self._target, self._mark = Path(self._made[-1]), Path(f"{self._made[-1]}.kernelcache")
        self._sources: dict[str, str] = {}
        self._identity = ""
        self._is_there = False

    def key(self, inputs: Inputs) -> None:
        given = (path for one in self._builders for path in one._sources_args.split())
        self._sources = {path: Path(path).read_text() for path in given if path not in self._made}
        self.family = f"C++ kernel {digest(''.join(self._sources.values()))}"
        places = {path: f"<file {n}>" for n, path in enumerate([*self._sources, *self._made])}
        places |= {_TORCH: "<torch>", sys.prefix: "<prefix>", sys.base_prefix: "<python>"}
        commands = "\n".join(builder.get_command_line() for builder in self._builders)
        for path, name in places.items():
            commands = commands.replace(path, name)
        inputs.value("compiler flags", commands.encode())
        _add_toolchain(inputs, self._builders[0]._compiler)
        compiler = identify(shlex.split(self._builders[0]._compiler)[0]).digest
        self._identity = f"{inputs.as_key(self.family).address.digest} {compiler}"

    def load(self, artifact: Artifact) -> None:
        extract.write(str(self._target.parent), self._target.name, artifact[_LIBRARY], 0o777)
        self._mark.write_text(self._identity)

    def is_torchs(self) -> bool:
        return self._target.exists() and not self._mark.exists()

    def is_in_torchs_folder(self) -> bool:
        """torch's name for it misses the compiler and the headers, so it must be newer."""
        with contextlib.suppress(OSError, IndexError):
            compiler = shutil.which(shlex.split(self._builders[0]._compiler)[0]) or ""
            changed = max(os.stat(path).st_ctime for path in (compiler, f"{_TORCH}/version.py"))
            if self._mark.exists():
                self._is_there = self._mark.read_text() == self._identity and self._target.exists()
            else:
                self._is_there = self._target.stat().st_mtime > changed
            self._is_there &= not settings().recompile and not self._has_own_headers()
        return self._is_there

    def _has_own_headers(self) -> bool:
        return any(os.environ.get(name) for name in ("CPATH", "CPLUS_INCLUDE_PATH"))

    def build(self, out: Output, inputs: Inputs) -> None:
        # Their content is in the key, and their folder is another on the next host.
        inputs.made(*(os.path.dirname(path) for path in [*self._sources, *self._made]))
        if self._is_there:
            self._run()  # which waits for a process that is still writing it
            ctypes.CDLL(str(self._target))  # a file that does not load must not be stored
            flags = shlex.split(self._builders[0].get_command_line())[1:]
            inputs.source("\n".join(self._sources.values()), flags)
        else:
            self._mark.write_text("")
            for path in self._made:
                Path(path).unlink(missing_ok=True)
            inputs.made(*map(os.path.dirname, filter(None, map(_precompile, self._builders))))
            with inputs.observe(only_programs=True):
                self._run()
        self._mark.write_text(self._identity)
        out.add(_LIBRARY, self._target.read_bytes())


def _probe(original: Any, isa: Any, code: str) -> Any:
    if not _is_wanted():
        return original(isa, code)
    probe = _Probe(isa, code, lambda: bool(original(isa, code)))
    with SplitLookup(probe.op, probe.dsl) as lookup:
        try:
            return lookup.get(probe, lock=True)
        except Miss:
            # torch takes an error for a CPU without these instructions, so none may be raised.
            lookup.tuning()
            return lookup.put(probe)


class _Probe(Compile[bool]):
    """Whether the compiler can build for some vector instructions, and this CPU load that."""

    op, dsl = "tuning of the vector instructions", "inductor"

    def __init__(self, isa: Any, code: str, run: Callable[[], bool]) -> None:
        self._run = run
        self.family = f"C++ probe {isa.build_arch_flags()} {isa.build_macro()} {code}"

    def key(self, inputs: Inputs) -> None:
        _add_toolchain(inputs, cpp_builder.get_cpp_compiler())

    def load(self, artifact: Artifact) -> bool:
        return artifact["works"] == b"1"

    def build(self, out: Output, inputs: Inputs) -> bool:
        errors: list[str] = []
        token = _probe_errors.set(errors)
        try:
            works = self._run()
        finally:
            _probe_errors.reset(token)
        # A refusal lasts. A full disk or a killed compiler is a "fatal error", and may not.
        if works or any(": error: " in text and "fatal" not in text for text in errors):
            out.add("works", b"%d" % works)
        return works
