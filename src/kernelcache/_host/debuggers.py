"""Whether a debugger or a coverage tool is following this thread's Python code."""

from __future__ import annotations

import sys
from typing import Any


def attached() -> bool:
    tracer = sys.gettrace()
    if tracer is not None and not str(getattr(tracer, "__module__", "")).startswith("kernelcache."):
        return True
    monitoring: Any = getattr(sys, "monitoring", None)
    tools = (monitoring.DEBUGGER_ID, monitoring.COVERAGE_ID) if monitoring else ()
    return any(monitoring.get_tool(tool) for tool in tools)
