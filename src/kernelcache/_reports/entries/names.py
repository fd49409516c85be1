"""Which functions a NAME on the command line means."""

from __future__ import annotations

import fnmatch
import functools
import re
from collections.abc import Callable


def matcher(name: str | None, *, strict: bool = False) -> Callable[[str], bool]:
    """Whether NAME means an op: it is a pattern, or a part of the op's name.

    With `strict`, the part must be whole words, so that `gemm` does not delete `gemm_sm90`.
    It then also means "tuning of gemm", and the kernel that Helion generates from `gemm`.
    """

    @functools.cache
    def matches(op: str) -> bool:
        if name is None or op == name or fnmatch.fnmatchcase(op, name):
            return True
        if strict:
            return bool(
                name and re.search(rf"(^|[.:]|^tuning of |_helion_){re.escape(name)}($|[.:])", op)
            )
        return name.lower() in op.lower()

    return matches
