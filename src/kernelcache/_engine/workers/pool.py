"""The worker pool: compiles side by side, and none of them while a benchmark runs.

Workers are threads, which last as long as one list of tasks. All lists share one limit.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import functools
import os
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from kernelcache._engine import progress, waiting
from kernelcache._host import capacity, environment
from kernelcache._host.settings.config import setting
from kernelcache._model.errors import Busy

if TYPE_CHECKING:
    from kernelcache._engine.workers.forks import Forks

Task = Callable[[], Any]
# Hears a task's index, and its result or its exception. True cancels those that have not begun.
Done = Callable[[int, Any, Exception | None], bool | None]

# Triton 3.6 holds the interpreter lock for a fifth of a compile, in its front end and while it
# links libdevice. So up to this many threads run at full speed, and more gain nothing.
_MAX_USEFUL_THREADS = 4
# A fork copies page tables at about 15 ms for each GiB, five times in a row for 16 workers.
_MAX_FORKED_BYTES = 8 << 30
# Seconds that compiles and benchmarks of different threads give way to each other. It is limited,
# since the one may be waiting for the other.
_GIVE_WAY = 30.0

# In a task or a benchmark, where waiting for the pool would mean waiting for oneself.
_is_inside: contextvars.ContextVar[bool] = contextvars.ContextVar("inside_pool", default=False)
_fork: contextvars.ContextVar[Callable[..., Any] | None] = contextvars.ContextVar(
    "fork", default=None
)


class _Activity:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.compiles = self.benchmarks = 0


_now = _Activity()
os.register_at_fork(after_in_child=lambda: globals().update(_now=_Activity()))


def size() -> int:
    return 1 if _is_inside.get() else capacity.jobs()


def run(tasks: Sequence[Task], done: Done, *, in_forks: Sequence[Callable[..., Any]] = ()) -> None:
    """Runs each task with the caller's settings, and calls `done` in the caller's thread.

    `in_forks` has for each task the part of it that another process can do: see `in_fork`.
    """
    limit, left = size(), collections.deque(range(len(tasks)))
    with progress.shown("compiled", len(tasks)) as step:

        def hear(index: int, result: Any, error: Exception | None) -> None:
            step.done += 1
            if done(index, result, error):
                left.clear()

        if min(limit, len(tasks)) > 1:
            left.extend(_Workers(tasks, left, limit, in_forks).run(hear))
        while left:
            index = left.popleft()
            hear(index, *attempt(tasks[index]))


def in_fork(*args: Any) -> Any:
    """In a task: calls its function of `in_forks`. None means that the task must do the work."""
    call = _fork.get()
    return call(*args) if call else None


def attempt(task: Task) -> tuple[Any, Exception | None]:
    try:
        return task(), None
    except Exception as error:
        return None, error


class _Workers:
    def __init__(
        self,
        tasks: Sequence[Task],
        left: collections.deque[int],
        limit: int,
        in_forks: Sequence[Callable[..., Any]],
    ) -> None:
        self._tasks, self._left, self._limit, self._in_forks = tasks, left, limit, in_forks
        self._context = contextvars.copy_context()
        self._ended: queue.SimpleQueue[tuple[int, Any, Any] | None] = queue.SimpleQueue()
        self._forks: Forks | None = None
        self._threads: list[threading.Thread] = []
        self._in_task: set[int] = set()
        self._guard, self._is_interrupted = threading.Lock(), False

    def run(self, hear: Callable[[int, Any, Exception | None], None]) -> list[int]:
        """Returns the tasks that are left, mostly since someone else is compiling them."""
        busy, ended, since = [], 0, environment.since_boot()
        try:
            self._start(min(self._limit, len(self._tasks)))
            while ended < len(self._threads):
                if (one := self._next()) is None:
                    ended += 1
                elif isinstance(one[2], Busy):
                    busy.append(one[0])
                elif isinstance(one[2], Exception | None):
                    hear(*one)
                else:
                    raise one[2]
        except (KeyboardInterrupt, SystemExit):
            self._interrupt(since)
            raise
        finally:
            rest = list(self._left)  # where no thread could be started
            self._left.clear()
            try:
                for thread in self._threads:
                    thread.join()
            finally:
                if self._forks:
                    self._forks.close()
        return rest + busy

    def _next(self) -> tuple[int, Any, Any] | None:
        """A Ctrl-C that comes just before a wait does not end it, so each wait is short."""
        while True:
            with contextlib.suppress(queue.Empty):
                return self._ended.get(timeout=1)

    def _start(self, count: int) -> None:
        is_worth_forks = self._in_forks and count > _MAX_USEFUL_THREADS
        # Another thread's compile may hold a lock inside the compiler, which a fork would inherit.
        if is_worth_forks and not _now.compiles and capacity.resident_bytes() < _MAX_FORKED_BYTES:
            from kernelcache._engine.workers.forks import Forks

            with contextlib.suppress(OSError):
                self._forks = Forks(count, self._in_forks)
        with contextlib.suppress(RuntimeError):  # no more threads, or the interpreter is ending
            for _ in range(count):
                thread = threading.Thread(target=self._work, name="kernelcache-pool", daemon=True)
                thread.start()
                self._threads.append(thread)

    def _work(self) -> None:
        try:
            while self._left:
                with _compiling(self._limit), contextlib.suppress(IndexError):
                    index = self._left.popleft()
                    self._ended.put((index, *self._context.copy().run(self._one, index)))
        except KeyboardInterrupt:  # it came just as the task ended
            pass
        finally:
            self._ended.put(None)

    def _one(self, index: int) -> tuple[Any, BaseException | None]:
        _is_inside.set(True)
        waiting.passes_over_busy.set(True)
        _fork.set(functools.partial(self._in_fork, index))
        try:
            self._in_task.add(threading.get_ident())
            return self._tasks[index](), None
        except BaseException as error:
            return None, error
        finally:
            with self._guard:
                self._in_task.discard(threading.get_ident())

    def _in_fork(self, index: int, *args: Any) -> Any:
        answer = self._forks.call(index, *args) if self._forks else None
        if self._is_interrupted:
            raise KeyboardInterrupt
        return answer

    def _interrupt(self, since: float) -> None:
        self._is_interrupted = True
        self._left.clear()
        from kernelcache._engine.workers import interrupts

        with self._guard:
            interrupts.raise_in(list(self._in_task))
        if self._forks:
            self._forks.interrupt()
        interrupts.end_compilers(self._threads, since)


@contextlib.contextmanager
def _compiling(limit: int) -> Iterator[None]:
    now = _now
    with now.changed:
        now.changed.wait_for(lambda: now.compiles < limit and not now.benchmarks, _GIVE_WAY)
        now.compiles += 1
    try:
        yield
    finally:
        with now.changed:
            now.compiles -= 1
            now.changed.notify_all()


@contextlib.contextmanager
def beside(task: Task) -> Iterator[None]:
    """Runs `task` on a worker while the block runs, if there are workers. Its errors are lost."""

    def work(limit: int) -> None:
        with _compiling(limit), setting(_is_inside, True):
            attempt(task)

    thread = None
    if (limit := size()) > 1:
        with contextlib.suppress(RuntimeError):
            context = contextvars.copy_context()
            started = threading.Thread(target=context.run, args=(work, limit + 1), daemon=True)
            started.start()
            thread = started
    yield
    if thread:
        thread.join()


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """For a benchmark: a busy CPU delays launches, and so distorts short timings."""
    now, is_inside = _now, _is_inside.get()
    with now.changed:
        now.benchmarks += 1
    try:
        with now.changed:
            now.changed.wait_for(lambda: is_inside or not now.compiles, _GIVE_WAY)
        with waiting.ahead_paused(), setting(_is_inside, True):
            yield
    finally:
        with now.changed:
            now.benchmarks -= 1
            now.changed.notify_all()
