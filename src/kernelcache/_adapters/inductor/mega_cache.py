"""Notices that the user has loaded a Mega-Cache, whose graphs then lie in torch's folder."""

from __future__ import annotations

import sys
from typing import Any

from kernelcache._engine import hooks

is_loaded = False


def check() -> None:
    hooks.require(sys.modules["torch.compiler._cache"], "CacheArtifactManager.populate_caches")


def install() -> None:
    manager = sys.modules["torch.compiler._cache"].CacheArtifactManager
    hooks.wrap(manager, "populate_caches", _populate)
    manager.populate_caches = staticmethod(manager.populate_caches)


def _populate(original: Any, *args: Any, **kwargs: Any) -> Any:
    global is_loaded
    is_loaded = True
    return original(*args, **kwargs)
