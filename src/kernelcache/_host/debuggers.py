"""Whether a debugger or a coverage tool is following this thread's Python code."""

from __future__ import annotations

import sys
from typing import Any

_monitoring: Any = getattr(sys, "monitoring", None)
# How often one was attached in the middle of a compile. It may be gone again by the end.
interruptions = 0


def attached(_: object = None) -> bool:
    """A memory hit asks this among its checks, each of which takes an argument."""
    tracer = sys.gettrace()
    if tracer is not None and not str(getattr(tracer, "__module__", "")).startswith("kernelcache."):
        return True
    if _monitoring is None:
        return False
    tool = _monitoring.get_tool
    return bool(tool(_monitoring.DEBUGGER_ID) or tool(_monitoring.COVERAGE_ID))
