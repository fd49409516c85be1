"""Finds the Python function behind one that was registered with TVM before `enable()`.

TVM has no way to ask. So it is called in a thread of its own, and stopped before it starts.
"""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import threading
from types import FrameType, FunctionType
from typing import Any


def function_behind(handle: Any, arity: int, own: Any) -> object:
    """None if it is not Python code. `own` is the default, which TileLang has registered."""
    mark, found = os.urandom(8).hex(), []

    def stop(frame: FrameType, event: str, _: object) -> None:
        given = dict(frame.f_locals) if event == "call" else {}
        # The code that converts the arguments sees one at a time.
        if sum(_strings(value).count(mark) for value in given.values()) > 1:
            found.append((frame.f_code, given))
            raise InterruptedError

    def call() -> None:
        sys.setprofile(stop)
        with contextlib.suppress(Exception):
            handle(*[mark] * arity)

    thread = threading.Thread(target=call)
    thread.start()
    thread.join()
    if not found:
        return None
    code, given = found[0]
    if getattr(own, "__code__", None) is code:
        return own
    held = [id(given.pop(variable, None)) for variable in code.co_freevars]
    # `self`, and what a partial or the defaults supply.
    bound = {name: value for name, value in given.items() if mark not in _strings(value)}
    for function in gc.get_referrers(code):
        with contextlib.suppress(ValueError):
            if type(function) is FunctionType and held == [
                id(cell.cell_contents) for cell in function.__closure__ or ()
            ]:
                return (function, bound) if bound else function
    return None


def _strings(value: object) -> list[str]:
    items = value if type(value) is tuple else (value,)
    return [item for item in items if isinstance(item, str)]
