"""What object files and libraries have from the host that built them."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from kernelcache.adapter import Inputs


def add_host(inputs: Inputs) -> None:
    """Host code needs this CPU architecture, and the symbols of this C library."""
    inputs.values({"host": os.uname().machine, "libc": os.confstr("CS_GNU_LIBC_VERSION") or ""})


def folders_of(key: Inputs) -> list[str]:
    """The folders that may have moved since a compile, each with a slash at its end."""
    return [place[:-1] for place in key.places if place.endswith("/.")]


def with_paths(text: bytes, moved: Mapping[str, str], space: str = " ") -> bytes:
    """A compiler's messages or depfile, with each path as it is on this host.

    That is under the innermost folder that has moved and that has the file. `space` is how the
    text spells a space in a path.
    """

    def changed(match: re.Match[str]) -> str:
        path = match[0].replace(space, " ")
        for old in sorted(filter(path.startswith, moved), key=len, reverse=True):
            new = moved[old] + path[len(old) :]
            if (old.endswith("/") or old == path) and os.path.exists(new):
                return new.replace(" ", space)
        return match[0]

    starts = "|".join(re.escape(old.replace(" ", space)) for old in sorted(moved, reverse=True))
    pattern = rf"""(?<![\w./-])(?:{starts})(?:\\ |[^\s:()"'])*"""
    return os.fsencode(re.sub(pattern, changed, os.fsdecode(text)))
