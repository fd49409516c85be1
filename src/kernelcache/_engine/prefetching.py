"""`prefetch`: many compiles at once."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from kernelcache._engine.compiles import Compile, cached
from kernelcache._host.settings.config import settings
from kernelcache._store.opening import open_store


def prefetch(compiles: Iterable[Compile[Any]]) -> None:
    """Builds those that are missing, on the worker pool, so that `cached` then finds each.

    A compile that fails is passed over. Its error comes when `cached` asks for it.
    """
    from kernelcache._engine.workers import pool

    now = settings()
    is_stored = open_store(now) is not None and not now.recompile
    kept = [one for one in compiles if is_stored or one.memory is not None]
    pool.run([functools.partial(cached, one) for one in kept], lambda *_: None)
