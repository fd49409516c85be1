"""Notices the graphs of a Mega-Cache that the user has loaded, which then lie in torch's folder."""

from __future__ import annotations

import sys
from typing import Any

from kernelcache.adapter import require, wrap

_MODULE = "torch.compiler._cache"
keys: set[str] = set()


def check() -> None:
    require(sys.modules[_MODULE], "CacheArtifactManager.populate_caches", ("artifacts",))


def install() -> None:
    wrap(sys.modules[_MODULE].CacheArtifactManager, "populate_caches", _populate)


def _populate(original: Any, artifacts: Any) -> Any:
    keys.update(one.key for of_a_kind in artifacts.values() for one in of_a_kind)
    return original(artifacts)
