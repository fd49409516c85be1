"""Reports when chosen lines run.

From Python 3.12 on, `sys.monitoring` does that for every thread, and other lines keep their speed.
Before, a trace function does it for this thread alone, and Python code takes about twice as long.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from types import CodeType, FrameType
from typing import Any

from kernelcache._host.messages import tolerated

_monitoring: Any = getattr(sys, "monitoring", None)
SEES_ALL_THREADS = _monitoring is not None
# The others are reserved for debuggers, coverage, profilers and optimizers.
_FREE_TOOLS = (3, 4)


class LineListener:
    """`choose` gets the first frame of each code object, and returns the lines to `report`.

    `report` returns whether it has heard enough.
    """

    def __init__(
        self, choose: Callable[[FrameType], Collection[int]], report: Callable[[FrameType], bool]
    ) -> None:
        self._choose, self._report = choose, report
        self._lines: dict[int, tuple[Collection[int], CodeType]] = {}
        # Whether every chosen line that ran was reported.
        self.is_complete = True
        self.is_done = False

    def wants(self, frame: FrameType) -> bool:
        code = frame.f_code
        if id(code) not in self._lines:
            self._lines[id(code)] = (), code
            with self._guarded():
                self._lines[id(code)] = self._choose(frame), code
        return bool(self._lines[id(code)][0])

    def hears(self, frame: FrameType) -> bool:
        if frame.f_lineno not in self._lines.get(id(frame.f_code), ((),))[0]:
            return False
        with self._guarded():
            self.is_done = self._report(frame)
        return True

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """An error of ours would otherwise be raised in the user's code."""
        has_ended = False
        with tolerated("follow the calls of a cached function"):
            yield
            has_ended = True
        self.is_complete &= has_ended


# Replaced and never changed, since other threads go through it.
_listeners: tuple[LineListener, ...] = ()
_lock = threading.RLock()
_tool: int | None = None
_instrumented: list[CodeType] = []
# The code that no listener wants, by id. It spares the trace function most of its work.
_unwanted: dict[int, CodeType] = {}
os.register_at_fork(after_in_child=lambda: globals().update(_lock=threading.RLock()))


@contextlib.contextmanager
def listening(listener: LineListener) -> Iterator[None]:
    global _listeners
    with _lock:
        _listeners = (*_listeners, listener)
    try:
        with (_monitored if _monitoring else _traced)(listener):
            yield
    finally:
        with _lock:
            _listeners = tuple(other for other in _listeners if other is not listener)
            if not _listeners:
                _stop()


def _stop() -> None:
    global _tool
    _unwanted.clear()
    if _tool is not None:
        _monitoring.set_events(_tool, 0)
        while _instrumented:
            _monitoring.set_local_events(_tool, _instrumented.pop(), 0)
        _monitoring.free_tool_id(_tool)
        _tool = None


@contextlib.contextmanager
def _monitored(listener: LineListener) -> Iterator[None]:
    global _tool
    with _lock:
        free = [tool for tool in _FREE_TOOLS if _monitoring.get_tool(tool) is None]
        if _tool is None and free:
            _monitoring.use_tool_id(_tool := free[0], "kernelcache")
            _monitoring.register_callback(_tool, _monitoring.events.PY_START, _on_start)
            _monitoring.register_callback(_tool, _monitoring.events.LINE, _on_line)
            _monitoring.set_events(_tool, _monitoring.events.PY_START)
        if _tool is None:
            listener.is_complete = False
        else:
            _monitoring.restart_events()  # earlier listeners have turned off what they did not want
    yield


def _on_start(code: CodeType, _offset: int) -> object:
    frame, listeners = sys._getframe(1), _listeners
    if [listener for listener in listeners if listener.wants(frame)]:
        with _lock:
            if _tool is not None:
                _instrumented.append(code)
                _monitoring.set_local_events(_tool, code, _monitoring.events.LINE)
    return _monitoring.DISABLE if listeners is _listeners else None


def _on_line(_code: CodeType, _line: int) -> object:
    frame, listeners = sys._getframe(1), _listeners
    is_wanted = [each for each in listeners if each.wants(frame) and each.hears(frame)]
    return None if is_wanted or listeners is not _listeners else _monitoring.DISABLE


@contextlib.contextmanager
def _traced(listener: LineListener) -> Iterator[None]:
    earlier = sys.gettrace()
    _unwanted.clear()
    if earlier is None:
        sys.settrace(_trace_call)
    try:
        yield
    finally:
        if sys.gettrace() is not _trace_call:  # it has ended early, or is now a debugger's
            listener.is_complete = False
        elif earlier is None:
            sys.settrace(None)


def _trace_call(frame: FrameType, _event: str, _argument: object) -> Any:
    if id(frame.f_code) in _unwanted:
        return None
    listeners = _listeners
    if [listener for listener in listeners if listener.wants(frame)]:
        return _trace_line
    if listeners is _listeners:
        _unwanted[id(frame.f_code)] = frame.f_code
    return None


def _trace_line(frame: FrameType, event: str, _argument: object) -> Any:
    for listener in _listeners if event == "line" else ():
        listener.hears(frame)
    if all(listener.is_done for listener in _listeners):
        sys.settrace(None)
    return _trace_line
