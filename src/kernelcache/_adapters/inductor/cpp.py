"""The C++ kernels of CPU graphs, and the test programs by which Inductor picks its instructions.

torch builds a kernel even after a hit in its graph cache, unless the library lies in its folder.
"""

from __future__ import annotations

import contextlib
import contextvars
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

from kernelcache._adapters.below import PatchesBelow
from kernelcache.adapter import (
    Artifact,
    Compile,
    Inputs,
    Miss,
    Output,
    SplitLookup,
    digest,
    is_bundling,
    is_on,
    require,
    settings,
    wrap,
    write_file,
)

_TORCH = os.path.dirname(torch.__file__)
_LIBRARY = "library"
_HEADER_PATHS = ("CPATH", "CPLUS_INCLUDE_PATH")
# torch asks for each library twice: in a pool's thread, and before it loads it.
_done: set[str] = set()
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


def _add_toolchain(inputs: Inputs, compiler: str) -> list[str]:
    """Returns their states. The CPU counts because torch passes -march=native."""
    program = inputs.program(*shlex.split(compiler)[:1], name="C++")
    return [program, inputs.package("torch"), inputs.cpu()]


def _patches(caller: Any) -> PatchesBelow:
    return PatchesBelow("torch", caller, cpp_builder.CppBuilder.build)


def _library(original: Any, lock_path: str, builders: Sequence[Any]) -> None:
    target = builders[-1].get_target_file_path()
    if (
        not _is_wanted()
        or builders[-1]._precompiling
        or (target in _done and os.path.exists(target))
    ):
        original(lock_path, builders)
        return
    library = _Library(builders, lambda: original(lock_path, builders), _patches(original))
    with SplitLookup(library.op, library.dsl) as lookup:
        try:
            lookup.get(library, lock=True)
        except Miss as miss:
            # If an input of our entry has changed, torch's file is as stale as that entry.
            if not (miss.reason and miss.reason.changes) and library.is_in_torchs_folder():
                # We did not see which headers it has read, so it is used and not stored.
                lookup.found_elsewhere("from torch's own cache")
                original(lock_path, builders)  # which waits for a process that is still writing it
            else:
                lookup.compiling()
                lookup.put(library)
    _done.add(target)


class _Library(Compile[None]):
    """A file beside torch's library says for which compiler and CPU we put it there."""

    op, dsl = "C++ kernel", "inductor"

    def __init__(
        self, builders: Sequence[Any], run: Callable[[], None], patches: PatchesBelow
    ) -> None:
        self._builders, self._run, self._patches = builders, run, patches
        self._made = [builder.get_target_file_path() for builder in builders]
        self._target, self._mark = Path(self._made[-1]), Path(f"{self._made[-1]}.kernelcache")
        self._sources: dict[str, str] = {}
        self._identity = ""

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
        toolchain = _add_toolchain(inputs, self._builders[0]._compiler)
        is_patched = self._patches.add(inputs)
        self._identity = "" if is_patched else digest([self.family, commands, *toolchain])

    def load(self, artifact: Artifact) -> None:
        write_file(self._target, artifact[_LIBRARY], 0o777)
        self._mark.write_text(self._mark_now())

    def _mark_now(self) -> str:
        """One that a patch or the user's own headers may have shaped only comes from our entry."""
        return "" if any(map(os.environ.get, _HEADER_PATHS)) else self._identity

    def is_in_torchs_folder(self) -> bool:
        """torch's name for it misses the compiler and the headers, so it must be newer."""
        if settings().recompile or is_bundling() or not self._mark_now():
            return False
        with contextlib.suppress(OSError, IndexError):
            if self._mark.exists():
                return self._mark.read_text() == self._identity and self._target.exists()
            compiler = shutil.which(shlex.split(self._builders[0]._compiler)[0]) or ""
            changed = max(os.stat(path).st_ctime for path in (compiler, f"{_TORCH}/version.py"))
            return self._target.stat().st_mtime > changed
        return False

    def build(self, out: Output, inputs: Inputs) -> None:
        # Their content is in the key, and their folder is another on the next host.
        inputs.made(*(os.path.dirname(path) for path in [*self._sources, *self._made]))
        self._mark.write_text("")
        for path in self._made:
            Path(path).unlink(missing_ok=True)
        inputs.made(*map(os.path.dirname, filter(None, map(_precompile, self._builders))))
        with inputs.observe(only_programs=True), self._patches.running(inputs):
            self._run()
        self._mark.write_text(self._mark_now())
        out.add(_LIBRARY, self._target.read_bytes())


def _probe(original: Any, isa: Any, code: str) -> Any:
    if not _is_wanted():
        return original(isa, code)
    probe = _Probe(isa, code, lambda: bool(original(isa, code)), _patches(original))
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

    def __init__(self, isa: Any, code: str, run: Callable[[], bool], patches: PatchesBelow) -> None:
        self._run, self._patches = run, patches
        self.family = f"C++ probe {isa.build_arch_flags()} {isa.build_macro()} {code}"

    def key(self, inputs: Inputs) -> None:
        _add_toolchain(inputs, cpp_builder.get_cpp_compiler())
        self._patches.add(inputs)

    def load(self, artifact: Artifact) -> bool:
        return artifact["works"] == b"1"

    def build(self, out: Output, inputs: Inputs) -> bool:
        errors: list[str] = []
        token = _probe_errors.set(errors)
        try:
            with self._patches.running(inputs):
                works = self._run()
        finally:
            _probe_errors.reset(token)
        # A refusal lasts. A full disk or a killed compiler is a "fatal error", and may not.
        if works or any(": error: " in text and "fatal" not in text for text in errors):
            out.add("works", b"%d" % works)
        return works
