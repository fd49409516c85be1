"""Notices outside code that really runs during a trace.

Dynamo mostly interprets the user's code, and tells us what that reads. Where it calls such code
instead, as for a metaclass's `__instancecheck__`, nobody knows what the result depends on.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from kernelcache._adapters.dynamo.describer import is_module_scope
from kernelcache._adapters.inductor.beyond_key.owners import is_outside

# What these call on their own account, such as an import hook or a log handler, shapes no trace.
_BYSTANDERS = ("importlib", "_frozen_importlib", "logging", "warnings", "linecache", "traceback")
_ACCESSORS = ("__getattribute__", "__getattr__")
# sys.monitoring leaves these numbers to tools that are no debugger, coverage or profiler.
_TOOLS = (4, 3)
_monitoring: Any = getattr(sys, "monitoring", None)


def is_watched_by_others() -> bool:
    """A debugger or coverage wants to see what would run without us."""
    has_tool = _monitoring and any(map(_monitoring.get_tool, (0, 1)))
    return bool(has_tool) or sys.gettrace() is not None


class Attribute(NamedTuple):
    """Outside code that ran to give an attribute. A fact can ask for that again."""

    owner: Any
    name: str
    function: str


class Running:
    """`found` names the first such function, other than those behind `attributes`."""

    def __init__(self) -> None:
        self.found = ""
        self.attributes: dict[tuple[int, str], Attribute] = {}
        self._is_paused = False
        self._thread = threading.get_ident()
        # The globals of modules that are not outside code, by id.
        self._trusted: dict[int, Any] = {}
        self._top: FrameType | None = None

    @contextlib.contextmanager
    def watched(self, top: FrameType) -> Iterator[None]:
        """`top` is the frame that calls Dynamo."""
        self._top = top
        try:
            with self._monitored() if _monitoring else self._traced():
                yield
        finally:
            self._top = None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        earlier, self._is_paused = self._is_paused, True
        if is_tracing := sys.gettrace() == self._on_call:
            sys.settrace(None)
        try:
            yield
        finally:
            self._is_paused = earlier
            if is_tracing:
                sys.settrace(self._on_call)

    @contextlib.contextmanager
    def _traced(self) -> Iterator[None]:
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            if sys.gettrace() == self._on_call:
                sys.settrace(None)
            else:  # as `breakpoint()` does
                self.found = "another trace function"

    @contextlib.contextmanager
    def _monitored(self) -> Iterator[None]:
        tool = next((one for one in _TOOLS if _monitoring.get_tool(one) is None), None)
        if tool is None:
            self.found = "while other tools used all of sys.monitoring"
            yield
            return
        event = _monitoring.events.PY_START
        _monitoring.use_tool_id(tool, "kernelcache")
        _monitoring.register_callback(tool, event, self._on_start)
        _monitoring.set_events(tool, event)
        try:
            yield
        finally:
            _monitoring.set_events(tool, 0)
            _monitoring.register_callback(tool, event, None)
            _monitoring.free_tool_id(tool)

    def _on_call(self, frame: FrameType, event: str, argument: object) -> None:
        if id(frame.f_globals) not in self._trusted and self._is_outside(frame):
            self._note(frame)

    def _on_start(self, code: CodeType, offset: int) -> Any:
        if not self._is_outside(frame := sys._getframe(1)):
            return _monitoring.DISABLE
        if not self._is_paused and threading.get_ident() == self._thread:
            self._note(frame)
        return None

    def _is_outside(self, frame: FrameType) -> bool:
        scope = frame.f_globals
        if id(scope) in self._trusted:
            return False
        if "__name__" not in scope:  # Dynamo evaluates sources and guards so
            return frame.f_code.co_name not in ("<module>", "<lambda>", "<listcomp>", "guard")
        if is_outside(str(scope["__name__"])):
            return True
        self._trusted[id(scope)] = scope
        return False

    def _note(self, frame: FrameType) -> None:
        """Only the outermost outside function counts, since it covers what it calls."""
        caller = frame.f_back
        while caller is not None and caller is not self._top:
            if self._is_outside(caller) or str(caller.f_globals.get("__name__")).startswith(
                _BYSTANDERS
            ):
                return
            caller = caller.f_back
        code = frame.f_code
        name = getattr(code, "co_qualname", code.co_name)
        if (asked := _attribute_asked(frame)) is not None:
            if not asked[1].startswith("__"):
                self.attributes[id(asked[0]), asked[1]] = Attribute(*asked, name)
        elif code.co_name != "__del__":
            self.found = self.found or name


def _attribute_asked(frame: FrameType) -> tuple[Any, str] | None:
    """The object and the name, if this is a property, `__getattr__` or `__getattribute__`."""
    code = frame.f_code
    given = [frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount]]
    if len(given) == 1 and frame.f_globals.get("__getattr__") is not None:
        is_of_module = getattr(frame.f_globals["__getattr__"], "__code__", None) is code
        if is_of_module and is_module_scope(frame.f_globals) and type(given[0]) is str:
            return sys.modules[frame.f_globals["__name__"]], given[0]
    for base in type(given[0]).__mro__ if given else ():
        member = vars(base).get(code.co_name)
        if len(given) == 1 and type(member) is property:
            return (given[0], code.co_name) if getattr(member.fget, "__code__", 0) is code else None
        if len(given) == 2 and code.co_name in _ACCESSORS and member and type(given[1]) is str:
            return given[0], given[1]
    return None
