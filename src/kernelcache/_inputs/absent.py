"""A host that lacks the toolchain with which an entry was built, as a runtime image does.

With KERNELCACHE_TRUST_TOOLCHAIN, what is absent counts as it was recorded. What is present must
still match, and so must every file that is not the toolchain's.
"""

from __future__ import annotations

import os

from kernelcache._inputs.kinds import EXISTS, PROGRAM, SEARCH_PATH, Input, Origin


def of_toolchain(gone: list[Input]) -> list[Input]:
    """Those of the absent inputs that come with a toolchain, the compilers first."""
    compilers = [one for one in gone if one.kind == PROGRAM]
    names = {os.path.basename(one.subject) for one in compilers}
    return compilers + [
        one
        for one in gone
        if one.kind != PROGRAM
        and (
            one.origin == Origin.TOOLCHAIN
            or (one.kind == EXISTS and os.path.basename(one.subject) in names)
            or (one.kind == SEARCH_PATH and compilers)  # images with a compiler set LIBRARY_PATH
        )
    ]
