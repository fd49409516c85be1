"""Wrapping a DSL's private names, or stepping aside if they are not there."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from kernelcache._host import adapters, imports
from kernelcache._host.messages import warn_once
from kernelcache._host.settings.config import settings
from kernelcache._model.errors import Unsupported, cause

installed: list[Callable[..., Any]] = []


def require(owner: Any, path: str, parameters: Iterable[str] = ()) -> Any:
    """The attribute at a dotted path, which must take the named parameters."""
    found = owner
    for name in path.split("."):
        found = getattr(found, name, None)
        if found is None:
            raise Unsupported(
                f"it has no {getattr(owner, '__name__', type(owner).__name__)}.{path}"
            )
    if parameters:
        taken = inspect.signature(found).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in taken.values())
        for name in parameters:
            if name not in taken and not takes_any:
                raise Unsupported(f"its {path} takes no {name}")
    return found


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replaces a function by `wrapper(original, *args, **kwargs)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    vars(hooked)["_kernelcache_hook"] = original
    is_static = isinstance(inspect.getattr_static(owner, name, None), staticmethod)
    setattr(owner, name, staticmethod(hooked) if is_static and isinstance(owner, type) else hooked)
    installed.append(hooked)


def is_on(adapter: str) -> bool:
    """Whether `kernelcache run` or `enable()` wants this adapter now."""
    is_wanted = adapters.enabled and adapter in (now := settings()).adapters
    return is_wanted and (adapter not in adapters.stepped_aside or now.untested)


def step_aside(adapter: str, why: object) -> None:
    warn_once(
        ("unsupported", adapter),
        f"the {adapter} adapter does not fit the installed version ({why}), so those kernels "
        "are not cached. Try a newer kernelcache.",
    )


def guarded(adapter: str, hook: Callable[[Any], None], module: Any) -> None:
    """Calls `hook(module)`. The library's import must succeed whatever we do."""
    try:
        if adapter not in adapters.stepped_aside or settings().untested:
            hook(module)
    except Exception as error:
        step_aside(adapter, error if isinstance(error, Unsupported) else cause(error))


def when_imported(adapter: str, module: str, hook: Callable[[Any], None]) -> None:
    """Calls `hook(module)` now, or right after its import. An error costs one warning."""
    imports.when_imported(module, functools.partial(guarded, adapter, hook))


def rebind(replaced: Mapping[Any, object], package: str = "") -> None:
    """Replaces functions in the modules of `package`, or all, that have imported them by name."""
    by_name = {getattr(original, "__name__", ""): original for original in replaced}
    for name, module in list(sys.modules.items()):
        names = getattr(module, "__dict__", {}) if name.startswith(package) else {}
        for attribute in by_name.keys() & names.keys():
            if names[attribute] is by_name[attribute]:
                names[attribute] = replaced[by_name[attribute]]
