"""A host that lacks the toolchain with which an entry was built, as a runtime image does.

With KERNELCACHE_TRUST_TOOLCHAIN, what is absent counts as it was recorded. What is present must
still match, and so must every file that is not the toolchain's.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from kernelcache._inputs.kinds import EXISTS, PROGRAM, VARIABLE

if TYPE_CHECKING:
    from kernelcache._inputs.manifest import Input

# How the label of a system header or library starts.
TOOLCHAIN_FILE = "toolchain file "
# Images with a compiler set these, and others do not.
_SEARCH_PATHS = ("LIBRARY_PATH", "CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")


def of_toolchain(gone: list[Input]) -> list[Input]:
    """Those of the absent inputs that come with a toolchain, the compilers first."""
    compilers = [one for one in gone if one.kind == PROGRAM]
    names = {os.path.basename(one.subject) for one in compilers}
    return compilers + [
        one
        for one in gone
        if one.kind != PROGRAM
        and (
            one.label.startswith(("compiler ", TOOLCHAIN_FILE))
            or (one.kind == EXISTS and os.path.basename(one.subject) in names)
            or (one.kind == VARIABLE and one.subject in _SEARCH_PATHS and compilers)
        )
    ]
