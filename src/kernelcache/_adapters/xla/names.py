"""The names of a program's operations, as `jax.named_scope` sets them.

They end up in the executable, where profilers show them, but JAX's key leaves them out with the
file names and lines. We leave out only the latter, since those differ between hosts.
"""

from __future__ import annotations

import re
from typing import Any

_QUOTED = r'"((?:[^"\\]|\\.)*)"'
# As in: #loc3 = loc("jit(f)/scope/mul"(#loc2)), and #loc2 = loc("job.py":6:14)
_DEFINITION = re.compile(rf"^(#loc\d*) = loc\((?:{_QUOTED}(?:\((#loc\d*)\)|(:))?)?.*\n?", re.M)
_USE = re.compile(r"loc\((#loc\d*)\)")


def with_names(module: Any) -> str:
    """The module's text without large constants, with a name in place of each location."""
    text = module.operation.get_asm(enable_debug_info=True, large_elements_limit=8)
    found = {one[1]: one for one in _DEFINITION.finditer(text)}
    files = {alias for alias, one in found.items() if one[4]}

    def name(use: re.Match[str]) -> str:
        one = found[use[1]]
        if (one[2] or "").endswith(":") and one[3]:  # the kind of operation, around its name
            return f"{one[2]}{found[one[3]][2]}" if one[3] not in files else one[2]
        is_python_frame = use[1] in files or one[3] in files
        return "" if is_python_frame else one[2] or ""

    return _USE.sub(name, _DEFINITION.sub("", text))
