"""Turns the adapters on. It runs in every process below `kernelcache run`, so it imports little."""

from __future__ import annotations

import sys

from kernelcache._runtime import imports, libraries

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType

_is_watching = False
# The adapters whose library is imported, but which were not wanted then.
_passed_over: list[tuple[str, ModuleType]] = []


def enable() -> None:
    """Caches the kernels of every supported library, whether it is imported now or later."""
    global _is_watching
    libraries.enabled = True
    while_off, _passed_over[:] = list(_passed_over), []
    for name, module in while_off:
        _install(name, module)
    if not _is_watching:
        _is_watching = True
        for name, modules in libraries.HOOKED_AFTER.items():
            for hooked in modules:
                imports.when_imported(hooked, lambda module, name=name: _install(name, module))  # type: ignore[misc]
    _changed()


def disable() -> None:
    """Undoes `enable()`. Loaded kernels keep working, and so does `jit_cache`."""
    libraries.enabled = False
    _changed()


def _changed() -> None:
    if "kernelcache._config" in sys.modules:
        sys.modules["kernelcache._config"].changed()


def _install(name: str, module: ModuleType) -> None:
    import importlib

    from kernelcache._adapters import hooks

    if not hooks.is_on(name):
        _passed_over.append((name, module))
        return

    def start(module: ModuleType) -> None:
        adapter = importlib.import_module(f"kernelcache._adapters.{name}")
        adapter.check(module)
        adapter.install(module)

    hooks.guarded(name, start, module)
