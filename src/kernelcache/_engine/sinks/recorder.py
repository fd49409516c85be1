"""Appends each distinct request to the file of `kernelcache run --record`."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
from collections.abc import Callable
from typing import Any

from kernelcache._host import device, environment, recording, target
from kernelcache._host.messages import warn_once
from kernelcache._host.profiles import Profile
from kernelcache._model.errors import Uncacheable, cause

# A kind of request, and a function that describes it or raises Uncacheable.
Request = tuple[str, Callable[[], dict[str, Any]]]

_NO_REQUEST = "only its own program can ask for it: use `kernelcache run --compile-only`"

# For each file: how far it has been read, and the requests in it.
_known: dict[tuple[str, int], tuple[int, set[str]]] = {}


def record(path: str, op: str, request: Request | None, cost_ms: float, fails: bool) -> None:
    kind, described, problem = "other", {}, _NO_REQUEST
    if request is not None:
        try:
            kind, described, problem = request[0], request[1](), ""
            described |= {recording.FAILS: True} if fails else {}
        except Uncacheable as error:
            kind, problem = request[0], environment.redactor().text(str(error))
    variables = environment.snapshot()
    arch = target.chosen or variables.get("CUTE_DSL_ARCH") or target.present_arch()
    # Rough, so that a recording changes little when it is made again.
    recorded = recording.Recorded(kind, op, arch, int(float(f"{cost_ms:.1g}")), described, problem)
    recorded = recorded._replace(device=None if problem else device_for(arch))
    text = recorded.line().decode()
    if environment.redactor().text(text) != text:
        recorded = recorded._replace(request={}, problem="an argument holds a secret")
    try:
        _append(path, recorded)
    except OSError as error:
        warn_once(("record", path), f"cannot record to {path} ({cause(error)}).")


def device_for(arch: str | None) -> Profile | None:
    """The GPU that the job's questions were answered from, if the kernel is for that GPU."""
    variables = environment.snapshot()
    if environment.DEVICE in variables:
        fields = json.loads(variables[environment.DEVICE])
    else:
        try:
            fields = device.properties(variables.get("CUDA_VISIBLE_DEVICES"))
        except RuntimeError:
            return None
    found = Profile.from_dict(fields | device.clusters) if fields else None
    return found if found and found.name and found.fits(arch) else None


def _append(path: str, recorded: recording.Recorded) -> None:
    with open(path, "a+b") as file:
        with contextlib.suppress(OSError):  # without locks a request may stand twice
            fcntl.flock(file, fcntl.LOCK_EX)
        try:
            name = (path, os.fstat(file.fileno()).st_ino)
            offset, identities = _known.get(name, (0, set()))
            if offset > file.seek(0, os.SEEK_END):
                offset, identities = 0, set()
            file.seek(offset)
            new = file.read()
            identities |= {other.identity() for other in recording.parse(new)[0]}
            if recorded.identity() not in identities:
                file.write((b"\n" if new[-1:] not in (b"", b"\n") else b"") + recorded.line())
                file.flush()
            _known[name] = (offset + len(new), identities)
        finally:
            with contextlib.suppress(OSError):  # a child forked meanwhile shares the lock
                fcntl.flock(file, fcntl.LOCK_UN)
