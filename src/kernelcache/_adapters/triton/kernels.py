"""The hook around `triton.compile`.

Triton's own function runs on a hit as on a miss. We replace only the key that it computes
and the cache manager that it asks for.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Mapping
from contextvars import ContextVar, copy_context
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.compiler import compiler

from kernelcache._adapters.patches import UsersCode
from kernelcache._adapters.triton import errors, key, launchers, toolchain
from kernelcache._adapters.triton.files import LAUNCHED, Files, Group, HeldPath
from kernelcache._adapters.triton.scan import KERNEL, KernelScan, is_generated, name_of
from kernelcache._adapters.triton.specialisation import Specialisation
from kernelcache.adapter import (
    Artifact,
    Compile,
    Frame,
    Inputs,
    Output,
    Policy,
    cached,
    is_instrumented,
    is_on,
    require,
    setting,
    tolerated,
    wrap,
)

# Helion tunes in a folder with this prefix, and deletes it afterwards.
_THROW_AWAY = "helion_autotune_"


class _Hooked(NamedTuple):
    """From the outer hook to the inner ones. Without a key, Triton's own is used."""

    src: Any
    key: str | None
    manager: Callable[[Callable[[str], Any], str], Any]


_hooked: ContextVar[_Hooked | None] = ContextVar("triton_compile", default=None)
_will_launch: ContextVar[bool] = ContextVar("will_launch", default=False)


@functools.cache
def install() -> None:
    """Instrumented kernels need these hooks too, to tell a compile from a hit."""
    original = require(compiler, "compile")
    wrap(compiler, "compile", functools.partial(_compile, False))
    if require(triton.compiler, "compile") is original:
        triton.compiler.compile = compiler.compile  # one object, or it could not be pickled
    else:
        wrap(triton.compiler, "compile", functools.partial(_compile, False))
    # Inductor comes through this name, and then opens the binary by its path.
    wrap(triton, "compile", functools.partial(_compile, True))
    wrap(compiler, "get_cache_key", _get_cache_key)
    wrap(compiler, "get_cache_manager", _get_cache_manager)
    compiler.Path = lambda path, *more: path if type(path) is HeldPath else Path(path, *more)

    def do_compile(inner: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        if vars(function).get("compile") is original:  # it was first launched before we came
            function.compile = triton.compiler.compile
        is_warmup = kwargs["warmup"] if "warmup" in kwargs else args[-1]
        with setting(_will_launch, not is_warmup):
            return inner(function, *args, **kwargs)

    wrap(triton.JITFunction, "_do_compile", do_compile)
    wrap(triton.AsyncCompileMode, "submit", _submit)


def _submit(original: Any, mode: Any, key: Any, compile_fn: Any, *args: Any, **kwargs: Any) -> Any:
    """The caller's `override` and `no_compile` hold in the thread that compiles."""
    return original(mode, key, functools.partial(copy_context().run, compile_fn), *args, **kwargs)


def _get_cache_key(original: Any, *args: Any, **kwargs: Any) -> Any:
    job = _hooked.get()
    return job.key if job and job.key else original(*args, **kwargs)


def _get_cache_manager(original: Any, kernel_hash: str) -> Any:
    job = _hooked.get()
    return job.manager(original, kernel_hash) if job else original(kernel_hash)


def _compile(
    wants_files: bool, original: Any, src: Any, target: Any = None, options: Any = None, **more: Any
) -> Any:
    job = _hooked.get()
    if job and job.src is src:  # someone's wrapper leads from one of our hooks to another
        return original(src, target, options, **more)
    is_ours = is_on("triton")
    function = getattr(src, "fn", None)
    is_known = function is not None or isinstance(src, str)
    if not is_known or not (is_ours or is_instrumented()) or _is_throw_away(function):
        with setting(_hooked, None):
            return original(src, target, options, **more)
    target = target or triton.runtime.driver.active.get_current_target()
    one = _Kernel(src, target, options, lambda: original(src, target, options, **more))
    one.wrappers = _wrapper_below(original)
    request = one.given and ("triton", functools.partial(_described, one.given))
    with Frame(
        one.op, one.dsl, text=lambda: one.text(frame), request=request, function=function
    ) as frame:
        # Inductor compiles each kernel for all the configurations that it may time.
        frame.is_candidate |= wants_files and is_generated(function)
        why = _why_left_to_triton(frame, src, target) if is_ours else "kernelcache is not enabled"
        if why:
            return one.by_triton(frame, why, may_hit=True)
        return one.by_us(frame, more.get("_env_vars"), wants_files)


def is_only_ours(compile: Any) -> bool:
    """Whether it is our hook with Triton's own function right below it."""
    below = vars(compile).get("_kernelcache_hook")
    return below is vars(compile).get("__wrapped__") and _is_tritons(below)


def _is_tritons(compile: Any) -> bool:
    return getattr(compile, "__globals__", None) is vars(compiler)


@functools.cache
def _wrapper_below(original: Any) -> list[UsersCode]:
    """A wrapper that is older than our hook may change what it passes on, after we made the key."""
    is_plain = _is_tritons(original) or is_only_ours(original)
    return [] if is_plain else [UsersCode("monkeypatch of triton.compile", original)]


def _described(given: Specialisation) -> dict[str, Any]:
    from kernelcache._adapters.triton import recording

    return recording.describe(given)


def _is_throw_away(function: Any) -> bool:
    """The folder tells, since it reaches the processes that Helion starts."""
    is_helions = getattr(function, "__name__", "").startswith("_helion_")
    return is_helions and os.path.basename(triton.knobs.cache.dir).startswith(_THROW_AWAY)


def _why_left_to_triton(frame: Frame, src: Any, target: Any) -> str:
    if frame.store is None:
        return str(frame.why_no_store)
    if getattr(target, "backend", None) not in toolchain.BACKENDS:
        return "its back end is not supported"
    if not isinstance(src, str) and not type(src).__module__.startswith("triton."):
        return f"its source is a {type(src).__name__}"
    if getattr(compiler.make_backend(target), "instrumentation", None):
        return "a profiler changes Triton's pipeline"
    return toolchain.why_left_to_triton()


def _names_values(function: Any, scan: KernelScan) -> bool:
    try:
        scan.describe(KERNEL, function)
        scan.settle()
    except Exception:  # `key` will meet the same error, and warn
        return True
    return scan.names_values


class _Kernel(Compile[tuple[Any, Files]]):
    """Its result is Triton's kernel, or None on a hit, and the kernel's files."""

    dsl = toolchain.NAME
    wrappers: list[UsersCode]

    def __init__(self, src: Any, target: Any, options: Any, run: Callable[[], Any]) -> None:
        self._src, self._target, self._options, self._run = src, target, options, run
        self.given = None if isinstance(src, str) else Specialisation.of(src, target, options)
        self.op = name_of(src.fn) if self.given else os.path.basename(src)
        self._scan = KernelScan()

    def text(self, frame: Frame) -> str:
        parts = frame.key.readable() if frame.key else {}
        if not parts and self.given:
            with tolerated("describe a Triton kernel for its event"):
                exact, shown = key.describe_arguments(self.given, KernelScan())
                parts = exact | shown
        return key.in_brief(parts)

    def by_triton(self, frame: Frame, why: str, *, may_hit: bool) -> Any:
        """With Triton's own key and cache manager, while we look on."""
        with contextlib.ExitStack() as stack:

            def missed() -> None:
                frame.refuse(why, quiet=True)
                stack.enter_context(frame.compiling())

            job = _Hooked(self._src, None, lambda real, name: _Watched(real(name), may_hit, missed))
            with setting(_hooked, job):
                kernel = self._run()
        if not frame.account.compiled:
            frame.found_elsewhere("from Triton's own cache")
        return kernel

    def by_us(self, frame: Frame, variables: Mapping[str, str] | None, wants_files: bool) -> Any:
        self._frame, self._backend = frame, compiler.make_backend(self._target)
        self._parsed = self._backend.parse_options(dict(self._options or {}))
        self._settings = toolchain.variables(self._target, variables)
        why = toolchain.why_real_compile(self._settings)
        if why or getattr(self._parsed, "ir_override", None):
            return self.by_triton(frame, why or "it has an ir_override", may_hit=False)
        # Triton's own key is half of a hit, which needs it only for its check of changed globals.
        if self.given and _names_values(self.given.function, self._scan):
            self._let_triton_look()
        # Generated source names nothing that could change.
        verify = frame.settings.verify and bool(self.given) and not is_generated(self._src.fn)
        kernel, files = cached(self, Policy(remember_failure=True, verify=verify), frame)
        # Not in `load`, where an error in the user's listener would pass for a damaged entry.
        with frame.timing("load"):
            kernel = kernel or self._through(files, Inputs())
        kernel.metadata_group = Group(files, frame.account.entry)
        if wants_files:
            files.unpack(name for name in files.held if name.endswith(LAUNCHED))
        return kernel

    def key(self, inputs: Inputs) -> None:
        if self.given:
            key.add_kernel(inputs, self.given, self._scan, self._parsed)
        else:
            inputs.file(self._src)
        key.add_options(inputs, self._backend, self._parsed)
        toolchain.add(inputs, self._target, self._settings)
        for wrapper in self.wrappers:
            wrapper.add(inputs)

    def load(self, artifact: Artifact) -> tuple[Any, Files]:
        return None, Files.of(artifact)

    def build(self, out: Output, inputs: Inputs) -> tuple[Any, Files]:
        self._let_triton_look()
        kernel, files = None, self._from_fork()
        if not files.held:
            is_launch = _will_launch.get()
            meanwhile = launchers.built_meanwhile(self._src) if is_launch else None
            with meanwhile or contextlib.nullcontext(), toolchain.patches.running(inputs):
                kernel = self._scan.run(lambda: self._through(files, inputs), inputs)
        if out.is_wanted:
            files.store_in(out)
            if self._has_changed():
                out.discard("a constant changed during the compile")
        self._built = files
        return kernel, files

    def agrees(self, out: Output, stored: Artifact) -> bool:
        return self._built.traced() == Files.of(stored).traced()

    def is_own_fault(self, error: Exception) -> bool:
        return errors.is_own_fault(error)

    def error_like(self, classes: list[str], text: str) -> Exception:
        return errors.like(classes, text)

    def _from_fork(self) -> Files:
        """Empty if this process must compile, as where Python code of the user's runs."""
        from kernelcache.adapter import pool

        key = self._frame.key
        answer = pool.in_fork(key.address.name) if key and not self._scan.runs_python else None
        # A constant may have changed since the fork was made.
        if answer is None or not answer[1].items() <= self._scan.inputs.items():
            return Files()
        if isinstance(answer[0], Exception):
            raise answer[0]
        return Files(answer[0])

    def _through(self, files: Files, inputs: Inputs) -> Any:
        name = self._frame.key.address.name if self._frame.key else os.urandom(16).hex()
        with self.wrappers[0].running(inputs) if self.wrappers else contextlib.nullcontext():
            return _through(files, self._run, self._src, name)

    def _let_triton_look(self) -> None:
        """It refuses some source here, and notes the globals that each launch is to check."""
        if self.given:
            self.given.function.cache_key  # noqa: B018

    def _has_changed(self) -> bool:
        return bool(self.given and not _present(self.given).items() <= self._scan.inputs.items())


def _present(given: Specialisation) -> dict[str, str]:
    """The source and constants that the kernel reaches now."""
    key.describe_arguments(given, scan := KernelScan())
    return scan.settle()


def _through(files: Files, run: Callable[[], Any], src: Any, name: str) -> Any:
    """Triton compiles if `files` is empty. The kernel's hash follows from `name`, our key."""
    with setting(_hooked, _Hooked(src, name, lambda _, hashed: files.opened(hashed))):
        return run()


def compile_in_fork(
    run: Callable[[], Any], src: Any, given: Specialisation, name: str
) -> tuple[dict[str, bytes] | Exception, dict[str, str]]:
    """The kernel's files or its error, and what it was compiled from."""
    try:
        _through(files := Files(), run, src, name)
    except errors.PASSED_OVER as error:
        return error, _present(given)
    return files.held, _present(given)


class _Watched:
    """Triton's own cache manager, which tells us when it has nothing."""

    def __init__(self, manager: Any, may_hit: bool, missed: Callable[[], None]) -> None:
        self._manager, self._may_hit, self._missed = manager, may_hit, missed

    def get_group(self, name: str) -> Any:
        group = self._manager.get_group(name) if self._may_hit else None
        if name not in (group or ()) or triton.knobs.compilation.always_compile:
            self._missed()
        return group

    def __getattr__(self, name: str) -> Any:
        return getattr(self._manager, name)
