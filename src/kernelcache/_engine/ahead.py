"""Looking at compiles before they are needed."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from kernelcache._engine import finding
from kernelcache._engine.attempt import Attempt, cached
from kernelcache._engine.compile import USUAL, Compile, Policy
from kernelcache._engine.workers import pool
from kernelcache._host.settings.config import settings
from kernelcache._model.errors import Miss
from kernelcache._store.opening import open_store


def prefetch(compiles: Iterable[Compile[Any]]) -> None:
    """Builds those that are missing, on the worker pool, so that `cached` then finds each.

    A compile that fails is passed over. Its error comes when `cached` asks for it.
    """
    now = settings()
    is_stored = open_store(now) is not None and not now.recompile
    kept = [one for one in compiles if is_stored or one.memory is not None]
    pool.run([functools.partial(cached, one) for one in kept], lambda *_: None)


def missing(compile: Compile[Any], policy: Policy = USUAL) -> str | None:
    """The name of the entry that this compile would add. None if it would add none.

    It loads nothing, waits for nobody and has no event.
    """
    with Attempt(compile, policy._replace(report=False)) as attempt:
        if attempt.frame.store is None or (key := attempt.key()) is None:
            return None
        try:
            return finding.find(attempt.frame, key, lambda artifact: None)
        except Miss:
            return key.address.name
