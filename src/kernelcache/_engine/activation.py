"""Turns the adapters on. It runs at the start of every process of a job, so it imports little."""

from __future__ import annotations

import os
import sys

from kernelcache._host import adapters, imports

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any

# A Python that has this folder on PYTHONPATH starts with the adapters on.
SITE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "_jobs", "site")
ENABLE = "KERNELCACHE_ENABLE"
# Private: files that a process deletes to tell `kernelcache run` that the cache has started.
UNREACHED = "_KERNELCACHE_RUN_UNREACHED"

_has_started = False
_watched: set[str] = set()
# The adapters whose library is imported, but which were off at that time.
_passed_over: list[tuple[adapters.Adapter, ModuleType]] = []


def at_startup() -> None:
    """Called as Python starts, by way of KERNELCACHE_ENABLE or of SITE. It never raises."""
    global _has_started
    if not _has_started:
        _has_started = True
        _or_warn(_start_unless_off)


def _or_warn(step: Callable[[], None]) -> None:
    try:
        step()
    except Exception as error:
        from kernelcache._host.messages import warn_once
        from kernelcache._model.errors import cause

        warn_once(ENABLE, f"the cache cannot start in this process ({cause(error)}).")


def _start_unless_off() -> None:
    if (value := os.environ.get(ENABLE, "").strip()) not in ("", "1"):
        from kernelcache._host.settings import parse_switch

        try:
            if not parse_switch(value):
                return
        except ValueError as error:
            raise ValueError(f"{ENABLE}={value!r}: {error}") from None
    imports.timer.start()
    _watch_imports()
    _tell_run()
    # `site` looks for sitecustomize last. Until then, sys.path lacks what later .pth files add.
    site = getattr(sys.modules.get("site"), "__spec__", None)
    if getattr(site, "_initializing", False) and "sitecustomize" not in sys.modules:
        imports.before_search("sitecustomize", lambda: _or_warn(_add_other_adapters))
    else:
        _add_other_adapters()


def _add_other_adapters() -> None:
    known = len(adapters.table())
    if len(adapters.table(search=True)) > known:
        start()
    _start_downloads()


def _start_downloads() -> None:
    """So that layers that are URLs arrive while the job imports."""
    if "://" in os.environ.get("KERNELCACHE_READ_ONLY", ""):
        __import__("kernelcache._store.urls.copies", fromlist=["begin"]).begin_unless_run_has()


def _tell_run() -> None:
    for path in filter(None, os.environ.get(UNREACHED, "").split(os.pathsep)):
        try:  # noqa: SIM105 (contextlib takes longer to import than all of this)
            os.unlink(path)
        except OSError:  # another process was first
            pass


def enable() -> None:
    """Caches the kernels of every supported library, whether it is imported now or later."""
    adapters.table(search=True)
    start()
    _start_downloads()
    _tell_run()
    _tell_children()


def start() -> None:
    """`enable`, for the adapters that are already known."""
    _watch_imports()
    _changed()


def _watch_imports() -> None:
    adapters.enabled = True
    while_off, _passed_over[:] = list(_passed_over), []
    for adapter, module in while_off:
        _install_now(adapter, module)
    for adapter in [one for one in adapters.table().values() if one.name not in _watched]:
        _watched.add(adapter.name)
        if adapter.programs:
            imports.when_imported("subprocess", lambda m, one=adapter: _watch_starts(one, m.Popen))  # type: ignore[misc]
        if adapter.at_start:
            _or_warn(lambda one=adapter: one.load().install(None))  # type: ignore[misc]
        imports.copy_modules(adapter.patchable)
        for name in adapter.after:
            imports.when_imported(name, lambda module, one=adapter: _install(one, module))  # type: ignore[misc]
        for name in adapter.slow_imports:
            imports.around_import(name, _import_with_few_collections)


def _import_with_few_collections(module: ModuleType, execute: Callable[[], None]) -> None:
    if adapters.enabled:
        from kernelcache._host.collector import making_lasting_objects

        with making_lasting_objects():
            execute()
    else:
        execute()


def disable() -> None:
    """Undoes `enable()`. Loaded kernels keep working, and so does `jit_cache`."""
    adapters.enabled = False
    _changed()
    _tell_children()


def _tell_children() -> None:
    from kernelcache._host import children
    from kernelcache._host.settings import config

    children.pass_on(lambda: adapters.enabled, _follow_parent)
    config.pass_to_children()


def _follow_parent(is_enabled: bool) -> None:
    (enable if is_enabled else disable)()


def _changed() -> None:
    from kernelcache._host.settings import config

    config.configure()  # there may be new adapters
    config.changed()


def _watch_starts(adapter: adapters.Adapter, popen: Any) -> None:
    """Nearly every job imports subprocess, so nothing is loaded until it names such a program."""
    original = popen._execute_child

    def _execute_child(process: object, args: object, *rest: object) -> None:
        if any(program in str(args) for program in adapter.programs):
            from kernelcache._engine import hooks

            if hooks.is_on(adapter.name):
                return adapter.load().start(original, process, args, *rest)  # type: ignore[no-any-return]
        return original(process, args, *rest)  # type: ignore[no-any-return]

    adapters.mark_as_hook(_execute_child, original)
    popen._execute_child = _execute_child


def _install(adapter: adapters.Adapter, module: ModuleType) -> None:
    if adapter.first_use:
        from kernelcache._engine.hooks import FirstUse

        FirstUse(adapter.name, adapter.first_use, lambda: _install_now(adapter, module))
    else:
        _install_now(adapter, module)


def _install_now(adapter: adapters.Adapter, module: ModuleType) -> None:
    from kernelcache._engine import hooks
    from kernelcache._host import releases
    from kernelcache._host.collector import collector_paused

    @collector_paused()
    def install(module: ModuleType) -> None:
        if not releases.may_run(adapter.name, module.__name__):
            _passed_over.append((adapter, module))
            return
        getattr(adapter.load(), "check", id)(module)
        adapter.load().install(module)

    if hooks.is_on(adapter.name):
        hooks.guarded(adapter.name, install, module)
    else:
        _passed_over.append((adapter, module))
