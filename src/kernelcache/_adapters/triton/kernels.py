"""The hook around `triton.compile`.

Triton's own function runs on a hit as on a miss. We replace only the key that it computes
and the cache manager that it asks for.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.compiler import compiler

from kernelcache import _cache
from kernelcache._adapters import callers, hooks
from kernelcache._adapters.triton import key, toolchain
from kernelcache._adapters.triton.files import LAUNCHED, Files, Group, HeldPath
from kernelcache._adapters.triton.reach import Reach, name_of
from kernelcache._adapters.triton.specialisation import Specialisation
from kernelcache._config import setting
from kernelcache._core.errors import Unencodable
from kernelcache._core.event import Outcome
from kernelcache._core.key import Key
from kernelcache._lookup import Lookup
from kernelcache._runtime.messages import cause

# Helion tunes in a folder with this prefix, and deletes it afterwards.
_THROW_AWAY = "helion_autotune_"


class _Job(NamedTuple):
    """From the outer hook to the inner ones. Without a key, Triton's own is used."""

    src: Any
    key: str | None
    manager: Callable[[Callable[[str], Any], str], Any]


_job: ContextVar[_Job | None] = ContextVar("triton_job", default=None)


@functools.cache
def install() -> None:
    """Instrumented kernels need these hooks too, to tell a compile from a hit."""
    original = compiler.compile
    hooks.wrap(compiler, "compile", functools.partial(_compile, False))
    if triton.compiler.compile is original:
        triton.compiler.compile = compiler.compile  # one object, or it could not be pickled
    else:
        hooks.wrap(triton.compiler, "compile", functools.partial(_compile, False))
    # Inductor comes through this name, and then opens the binary by its path.
    hooks.wrap(triton, "compile", functools.partial(_compile, True))
    hooks.wrap(compiler, "get_cache_key", _get_cache_key)
    hooks.wrap(compiler, "get_cache_manager", _get_cache_manager)
    compiler.Path = lambda path, *more: path if type(path) is HeldPath else Path(path, *more)

    def do_compile(inner: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        if vars(function).get("compile") is original:  # it was first launched before we came
            function.compile = triton.compiler.compile
        return inner(function, *args, **kwargs)

    hooks.wrap(triton.JITFunction, "_do_compile", do_compile)


def _get_cache_key(original: Any, *args: Any, **kwargs: Any) -> Any:
    job = _job.get()
    return job.key if job and job.key else original(*args, **kwargs)


def _get_cache_manager(original: Any, kernel_hash: str) -> Any:
    job = _job.get()
    return job.manager(original, kernel_hash) if job else original(kernel_hash)


def _compile(
    wants_files: bool, original: Any, src: Any, target: Any = None, options: Any = None, **more: Any
) -> Any:
    job = _job.get()
    if job and job.src is src:  # someone's wrapper leads from one of our hooks to another
        return original(src, target, options, **more)
    is_on = hooks.is_on("triton")
    function = getattr(src, "fn", None)
    is_known = function is not None or isinstance(src, str)
    if not is_known or not (is_on or callers.current_call()) or _is_throw_away(function):
        with setting(_job, None):
            return original(src, target, options, **more)
    name = os.path.basename(src) if function is None else name_of(function)
    one = _Compile(src, lambda: original(src, target, options, **more))
    with callers.lookup_for(function, name, toolchain.NAME, one.readable_key) as lookup:
        target = target or triton.runtime.driver.active.get_current_target()
        if function is not None:
            one.given = Specialisation.of(src, target, options)
            lookup.request = ("triton", functools.partial(_described, one.given))
        why = _why_left_to_triton(lookup, src, target) if is_on else "kernelcache is not enabled"
        if why:
            return one.by_triton(lookup, why, may_hit=True)
        return one.by_us(lookup, target, options, more.get("_env_vars"), wants_files)


def _described(given: Specialisation) -> dict[str, Any]:
    from kernelcache._adapters.triton import recording

    return recording.describe(given)


def _is_throw_away(function: Any) -> bool:
    """The folder tells, since it reaches the processes that Helion starts."""
    is_helions = getattr(function, "__name__", "").startswith("_helion_")
    return is_helions and os.path.basename(triton.knobs.cache.dir).startswith(_THROW_AWAY)


def _why_left_to_triton(lookup: Lookup, src: Any, target: Any) -> str:
    if lookup.store is None:
        return _cache.DISABLED if lookup.settings.disable else "the cache folder is not trusted"
    if getattr(target, "backend", None) not in toolchain.BACKENDS:
        return "its back end is not supported"
    if not isinstance(src, str) and not type(src).__module__.startswith("triton."):
        return f"its source is a {type(src).__name__}"
    if getattr(compiler.make_backend(target), "instrumentation", None):
        return "a profiler changes Triton's pipeline"
    return toolchain.why_left_to_triton()


def _names_values(function: Any, reach: Reach) -> bool:
    try:
        reach.describe("the kernel", function)
        reach.settle()
    except Exception:
        return True
    return reach.names_values


class _Compile:
    def __init__(self, src: Any, run: Callable[[], Any]) -> None:
        self._src, self._run = src, run
        self.given: Specialisation | None = None
        self._key: Key | None = None

    def readable_key(self) -> str:
        parts = self._key.readable() if self._key else {}
        if not parts and self.given:
            with contextlib.suppress(Exception):
                exact, shown = key.describe_arguments(self.given, Reach())
                parts = exact | shown
        return key.in_brief(parts)

    def by_triton(self, lookup: Lookup, why: str, *, may_hit: bool) -> Any:
        """With Triton's own key and cache manager, while we look on."""
        with contextlib.ExitStack() as stack:

            def missed() -> None:
                lookup.uncacheable = why
                stack.enter_context(lookup.compiling())

            job = _Job(self._src, None, lambda real, name: _Watched(real(name), may_hit, missed))
            with setting(_job, job):
                kernel = self._run()
        lookup.reached(Outcome.DISK_HIT)
        if not lookup.compiled:
            lookup.reason = "from Triton's own cache"
        return kernel

    def by_us(
        self,
        lookup: Lookup,
        target: Any,
        options: Any,
        variables: Mapping[str, str] | None,
        wants_files: bool,
    ) -> Any:
        backend = compiler.make_backend(target)
        parsed = backend.parse_options(dict(options or {}))
        settings = toolchain.variables(target, variables)
        why = toolchain.why_real_compile(settings)
        if why or getattr(parsed, "ir_override", None):
            return self.by_triton(lookup, why or "it has an ir_override", may_hit=False)
        reach = Reach()
        # Triton's own key is half of a hit, which needs it only for its check of changed globals.
        if self.given and _names_values(self.given.function, reach):
            self._let_triton_look()
        try:
            self._key = (
                key.kernel_key(self.given, backend, parsed, settings, reach)
                if self.given
                else key.file_key(self._src, target, backend, parsed, settings)
            )
        except Unencodable as error:
            why = str(error)
        except Exception as error:
            why = f"it has no key ({cause(error)})"
        kernel, files = (
            self._fetched(lookup, self._key, reach) if self._key else self._unkeyed(lookup, why)
        )
        kernel.metadata_group = Group(files)
        if wants_files:
            files.unpack(name for name in files.held if name.endswith(LAUNCHED))
        return kernel

    def _through(self, files: Files, name: str) -> Any:
        """Triton compiles if `files` is empty. The kernel's hash follows from `name`."""
        with setting(_job, _Job(self._src, name, lambda _, kernel_hash: files.opened(kernel_hash))):
            return self._run()

    def _fetched(self, lookup: Lookup, known: Key, reach: Reach) -> tuple[Any, Files]:
        def build() -> tuple[tuple[Any, Files], _cache.Record | None]:
            files = Files()
            self._let_triton_look()
            with reach.watching() as doubts:
                kernel = self._through(files, known.address.name)
            if doubts or self._changed_since(reach):
                _cache.cannot_store(lookup, (*doubts, "a constant changed during the compile")[0])
                return (kernel, files), None
            return (kernel, files), files.record()

        kernel, files = _cache.fetch(lookup, known, lambda entry: (None, Files.of(entry)), build)
        # Not in `fetch`, where an error in the user's listener would pass for a damaged entry.
        with lookup.timing("load"):
            return kernel or self._through(files, known.address.name), files

    def _unkeyed(self, lookup: Lookup, why: str) -> tuple[Any, Files]:
        files, lookup.uncacheable = Files(), f"not stored: {why}"
        self._let_triton_look()
        with lookup.compiling():
            kernel = self._through(files, os.urandom(16).hex())
        _cache.cannot_store(lookup, why)
        return kernel, files

    def _let_triton_look(self) -> None:
        """It refuses some source here, and notes the globals that each launch is to check."""
        if self.given:
            self.given.function.cache_key  # noqa: B018

    def _changed_since(self, before: Reach) -> bool:
        if self.given is None:
            return False
        now = Reach()
        key.describe_arguments(self.given, now)
        return not now.settle().items() <= before.facts.items()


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
