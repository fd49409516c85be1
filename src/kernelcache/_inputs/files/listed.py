"""The files, folders and patterns that a user lists in `sources=`."""

from __future__ import annotations

import glob
import os

from kernelcache._host.messages import warn_once
from kernelcache._inputs import files


def contents(path: str) -> dict[str, str]:
    """The digest of each file, by what its name adds to `path`."""
    if not os.path.exists(path):
        matches = sorted(glob.glob(path, recursive=True))
        if not matches:
            warn_once(("sources", path), f"sources= names {path}, which does not exist.")
        start = os.path.commonpath([path, *matches])
        return {
            f" {os.path.relpath(match, start)}{below}": content
            for match in matches
            if os.path.exists(match)
            for below, content in contents(match).items()
        }
    if not os.path.isdir(path):
        return {"": files.content_digest(path) or "missing"}
    return {
        f"/{name}": files.content_digest(f"{path}/{name}") or "missing"
        for name, _ in files.below(path)
    }
