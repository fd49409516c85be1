"""Runs tasks, the longest first: on local workers, or on an executor's."""

from __future__ import annotations

import contextlib
import os
import queue
from collections.abc import Generator, Sequence
from concurrent import futures
from typing import Any

from kernelcache._host import capacity
from kernelcache._host.settings.config import PREFIX, as_variables, settings
from kernelcache._jobs import farm
from kernelcache._jobs import task as tasks
from kernelcache._jobs.process import WorkerProcess
from kernelcache._jobs.task import Precompiled, Task
from kernelcache._model.entry import Entry
from kernelcache._model.errors import BadEntry, cause
from kernelcache._store.local.directory import LOCK
from kernelcache._store.opening import open_store
from kernelcache._store.tiers import Store

TIMEOUT = 600.0


class NoCache(RuntimeError):
    pass


def store_to_fill() -> Store:
    store = open_store(settings())
    if store is None:
        remedy = "unset KERNELCACHE_DISABLE" if settings().disable else "set KERNELCACHE_DIR"
        raise NoCache(f"there is no cache folder to fill: {remedy}")
    try:
        os.close(store.directory.open(LOCK, os.O_RDWR))
    except OSError as error:
        raise NoCache(
            f"cannot write to {store.directory.path} ({cause(error)}). "
            "Set KERNELCACHE_DIR to a writable folder"
        ) from None
    return store


class _Local:
    """Up to `jobs` processes, each started when it is first needed."""

    def __init__(self, jobs: int, store: Store, timeout: float, path: Sequence[str]) -> None:
        variables = as_variables(leave_out=["target"]) | {f"{PREFIX}DIR": store.directory.path}
        self._all = [WorkerProcess(variables, path) for _ in range(jobs)]
        # Last in, first out: a process that has paid for its imports is used again first.
        self._idle: queue.LifoQueue[WorkerProcess] = queue.LifoQueue()
        for process in self._all:
            self._idle.put(process)
        self._threads = futures.ThreadPoolExecutor(jobs)
        self._timeout = timeout

    def submit(self, task: Task, allowed: str) -> futures.Future[Precompiled]:
        return self._threads.submit(self._perform, task, allowed)

    def _perform(self, task: Task, allowed: str) -> Precompiled:
        process = self._idle.get()
        try:
            return process.perform(task, allowed, self._timeout)
        finally:
            self._idle.put(process)

    def close(self, *, at_once: bool) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in self._all if at_once else ():
            process.kill()
        self._threads.shutdown()
        with futures.ThreadPoolExecutor(len(self._all)) as closing:
            list(closing.map(WorkerProcess.close, self._all))


def run(
    given: Sequence[Task],
    *,
    jobs: int | None = None,
    timeout: float = TIMEOUT,
    executor: futures.Executor | None = None,
    path: Sequence[str] = (),
) -> Generator[tuple[int, Precompiled], None, None]:
    """Yields each task's index and result as it ends. `path` is searched first for modules."""
    store = store_to_fill()
    order = sorted(
        range(len(given)), key=lambda i: (given[i].target or "", given[i].device, -given[i].cost_ms)
    )
    jobs = min(jobs or capacity.jobs(capacity.PROCESS_BYTES), len(given))
    local = _Local(max(jobs, 1), store, timeout, path)
    # With an executor, a task is looked up here, compiled there, and looked up here again.
    first = tasks.LOOK if executor else tasks.COMPILE
    pending: dict[futures.Future[Any], tuple[int, str, Precompiled | None]] = {}
    ended: queue.SimpleQueue[futures.Future[Any]] = queue.SimpleQueue()

    def watch(
        future: futures.Future[Any], index: int, step: str, theirs: Precompiled | None = None
    ) -> None:
        pending[future] = (index, step, theirs)
        future.add_done_callback(ended.put)

    try:
        for index in order:
            watch(local.submit(given[index], first), index, first)
        while pending:
            future = ended.get()
            index, step, theirs = pending.pop(future)
            task = given[index]
            if executor and step == tasks.COMPILE:
                result = _received(future, task, store)
                if result.status in (tasks.COMPILED, tasks.CACHED):
                    watch(local.submit(task, tasks.TRACE), index, tasks.TRACE, result)
                    continue
            else:
                result = future.result()
            if executor and step == tasks.LOOK and result.status == tasks.MISSING:
                watch(executor.submit(farm.compile_here, task, timeout, path), index, tasks.COMPILE)
                continue
            yield index, _confirmed(theirs, result) if theirs else result
    finally:
        for future in pending:
            future.cancel()
        local.close(at_once=bool(pending))


def _received(future: futures.Future[Any], task: Task, store: Store) -> Precompiled:
    """Each entry is filed under the key in its own header, whatever we asked for."""
    try:
        result, entries = future.result()
    except (Exception, futures.CancelledError) as error:
        return Precompiled(
            task.op, "", task.target, tasks.FAILED, f"the executor raised {cause(error)}"
        )
    for data in entries:
        with contextlib.suppress(BadEntry):
            store.put(Entry(data).header.address, data)
    return result  # type: ignore[no-any-return]


def _confirmed(theirs: Precompiled, ours: Precompiled) -> Precompiled:
    if ours.status == tasks.CACHED:
        return theirs._replace(status=tasks.COMPILED)
    if ours.status == tasks.MISSING:
        reason = (
            f"its worker has other source or another compiler (there, then here: {ours.reason})"
        )
        return theirs._replace(status=tasks.FAILED, reason=reason, entries=())
    return ours
