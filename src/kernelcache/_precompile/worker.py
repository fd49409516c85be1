"""The worker process: reads a task on each line, and answers with how it ended."""

from __future__ import annotations

import contextlib
import gc
import importlib
import itertools
import json
import logging
import os
import resource
import sys
import time
from collections.abc import Mapping
from typing import Any

from kernelcache import _boot, _places, _shortcut
from kernelcache._config import override, setting
from kernelcache._core.decoding import decode
from kernelcache._core.errors import CompileForbidden, Unencodable
from kernelcache._modes import compile_only_mode
from kernelcache._precompile import task as tasks
from kernelcache._precompile.task import Precompiled, Task
from kernelcache._runtime.messages import cause
from kernelcache._sinks.subscribers import capture

# New objects between collections. Python's default makes importing a DSL a fifth slower.
_COLLECT_AFTER = 100_000

_is_blinded = False


def _call_cached(request: Mapping[str, Any], _is_retargeted: bool) -> None:
    cached, wrapper = getattr(_places.find(request), "_kernelcache_cached", (None, None))
    if cached is None or wrapper is None:
        raise Unencodable(f"{request['function']} is not a cached function")
    args, kwargs = decode(request["args"]), decode(request["kwargs"])
    _stand_in_for_the_gpu()
    cached.memory.clear()  # or a worker would hold every kernel that it has made
    wrapper(*args, **kwargs)


def _stand_in_for_the_gpu() -> None:
    """quack knows how to answer the one question that its traces put to the driver."""
    global _is_blinded
    pool = sys.modules.get("quack.cache.async_compile")
    if not _is_blinded and hasattr(pool, "_install_gpu_blind_device_attrs"):
        _is_blinded = True
        with contextlib.suppress(Exception):
            pool._install_gpu_blind_device_attrs()  # type: ignore[union-attr]


def _call_triton(request: Mapping[str, Any], is_retargeted: bool) -> None:
    importlib.import_module("triton")  # which installs its adapter
    importlib.import_module("kernelcache._adapters.triton.recording").replay(request, is_retargeted)


def _call_tilelang(request: Mapping[str, Any], is_retargeted: bool) -> None:
    importlib.import_module("tilelang")
    if is_retargeted and "arch" in request["target"]:
        request = {
            **request,
            "target": {**request["target"], "arch": os.environ["KERNELCACHE_TARGET"]},
        }
    importlib.import_module("kernelcache._adapters.tilelang").replay(request)


def _call_probe(_request: Mapping[str, Any], _is_retargeted: bool) -> None:
    importlib.import_module("kernelcache._adapters.cute.hardware").replay()


_KINDS = {
    "cute_hardware_probe": _call_probe,
    "jit_cache": _call_cached,
    "triton": _call_triton,
    "tilelang": _call_tilelang,
}


def perform(task: Task, allowed: str) -> Precompiled:
    started, status, reason = time.perf_counter(), tasks.CACHED, ""
    with (
        capture() as events,
        compile_only_mode(),
        override(on_compile="allow" if allowed == tasks.COMPILE else "error"),
        setting(_shortcut.may_trace, allowed != tasks.LOOK),
    ):
        try:
            if task.kind not in _KINDS:
                raise Unencodable(f"this release cannot replay a request of the kind {task.kind!r}")
            _KINDS[task.kind](task.request, task.is_retargeted)
        except CompileForbidden as forbidden:
            status, reason = tasks.MISSING, forbidden.reason
        except Unencodable as error:
            status, reason = tasks.SKIPPED, str(error)
        except (Exception, SystemExit) as error:
            status, reason = tasks.FAILED, cause(error)
    compiled = [event for event in events if event.compiled]
    if status == tasks.CACHED and compiled:
        is_lost = compiled[-1].outcome == "uncacheable" or not compiled[-1].entry
        status, reason = tasks.FAILED if is_lost else tasks.COMPILED, compiled[-1].reason
    return Precompiled(
        task.op,
        events[-1].key if events else "",
        task.target,
        status,
        reason,
        time.perf_counter() - started,
        sorted({event.entry for event in events if event.entry}),
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    )


def main() -> None:
    gc.set_threshold(_COLLECT_AFTER)
    # The streams that we were given carry the tasks, so the code that we run gets others.
    with open(os.dup(0)) as asked, open(os.dup(1), "w") as answers, open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        handler = logging.StreamHandler()
        handler.setLevel(logging.WARNING)
        handler.setFormatter(logging.Formatter(f"{tasks.WARNING}%(message)s"))
        logging.getLogger("kernelcache").addHandler(handler)
        sys.path[:0] = json.loads(asked.readline())
        _boot.enable()
        for task, allowed in itertools.takewhile(bool, map(json.loads, asked)):
            print(json.dumps(perform(Task(*task), allowed)), file=answers, flush=True)
    gc.freeze()  # or the exit would search all of torch for garbage


if __name__ == "__main__":
    main()
