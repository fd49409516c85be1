"""Helpers for tests of code that compiles kernels. The pytest plugin has both as fixtures."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from kernelcache._engine.sinks import capture
from kernelcache._functions import memory_table
from kernelcache._host.environment import NOT_FROM_FILE
from kernelcache._host.settings import config
from kernelcache._model.event import CompileEvent

__all__ = ["assert_compiles", "isolated_cache"]

_OTHER_TIERS = ("remote", "read_only")


@contextlib.contextmanager
def isolated_cache() -> Iterator[Path]:
    """An empty cache for all threads and child processes: no memory, layer or remote.

    Yields its folder, which is deleted afterwards.
    """
    names = {config.PREFIX + name.upper(): name for name in ("dir", *_OTHER_TIERS)}
    changed = dict.fromkeys(names, "") | {NOT_FROM_FILE: " ".join(_OTHER_TIERS)}
    variables = {name: os.environ[name] for name in changed.keys() & os.environ.keys()}
    with (
        tempfile.TemporaryDirectory(prefix="kernelcache-test-") as folder,
        config.unconfigured(names.values()),
    ):
        try:
            os.environ.update(changed | {f"{config.PREFIX}DIR": folder})
            memory_table.clear_all()
            yield Path(folder)
        finally:
            for name in changed:
                os.environ.pop(name, None)
            os.environ.update(variables)
            memory_table.clear_all()


@contextlib.contextmanager
def assert_compiles(count: int) -> Iterator[list[CompileEvent]]:
    """Fails unless this process compiles exactly `count` times in the block. Yields its events."""
    __tracebackhide__ = True
    with capture() as events:
        yield events
    compiled = [event for event in events if event.compiled]
    if len(compiled) != count:
        lines = [f"expected {count} compiles, and there were {len(compiled)}", *map(str, compiled)]
        raise AssertionError("\n  ".join(lines))
