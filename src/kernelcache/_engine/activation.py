"""Turns the adapters on. It runs in every process below `kernelcache run`, so it imports little."""

from __future__ import annotations

import os
import sys

from kernelcache._host import adapters, imports

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType

# A Python that has this folder on PYTHONPATH starts with the adapters on.
SITE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "_jobs", "site")

_watched: set[str] = set()
# The adapters whose library is imported, but which were off at that time.
_passed_over: list[tuple[adapters.Adapter, ModuleType]] = []


def enable() -> None:
    """Caches the kernels of every supported library, whether it is imported now or later."""
    adapters.table(search=not adapters.enabled)
    start()
    _tell_children()


def start() -> None:
    """`enable`, for the adapters that are already known."""
    adapters.enabled = True
    if "_KERNELCACHE_DEVICE" in os.environ or "_KERNELCACHE_RECORD" in os.environ:
        __import__("kernelcache._adapters.stand_in", fromlist=["install"]).install()
    while_off, _passed_over[:] = list(_passed_over), []
    for adapter, module in while_off:
        _install_now(adapter, module)
    for adapter in [one for one in adapters.table().values() if one.name not in _watched]:
        _watched.add(adapter.name)
        for name in adapter.after:
            imports.when_imported(name, lambda module, one=adapter: _install(one, module))  # type: ignore[misc]
    _changed()


def disable() -> None:
    """Undoes `enable()`. Loaded kernels keep working, and so does `jit_cache`."""
    adapters.enabled = False
    _changed()
    _tell_children()


def _tell_children() -> None:
    from kernelcache._host import children

    children.arrange()


def _changed() -> None:
    if "kernelcache._host.settings.config" in sys.modules:
        sys.modules["kernelcache._host.settings.config"].configure()  # there may be new adapters
        sys.modules["kernelcache._host.settings.config"].changed()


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
