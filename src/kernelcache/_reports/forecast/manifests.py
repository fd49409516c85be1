"""Checks what a compile read, as far as that belongs to the host and not to the job."""

from __future__ import annotations

import json
import re

from kernelcache._inputs.files import roots
from kernelcache._inputs.kinds import HOST, KINDS, LIBRARY, PACKAGE, Origin
from kernelcache._inputs.manifest import Manifest
from kernelcache._model.errors import BadEntry
from kernelcache._reports.forecast.host import Doubt, Host, of_cpu, unchecked


def doubts(data: bytes, host: Host) -> list[Doubt]:
    """`data` is a stored manifest. Raises BadEntry."""
    try:
        places = list(map(_where_now, json.loads(data).get("places", ())))
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise BadEntry("its manifest does not parse") from None
    found, installed = [], []
    for one in Manifest.decode(data, places).inputs.values():
        if one.kind == HOST:
            found += of_cpu(one.state) if one.subject == "CPU" else host.of_model(one.state)
        elif one.origin != Origin.PROJECT or one.kind in (PACKAGE, LIBRARY):
            installed.append(one)
        elif one.kind not in KINDS:
            found.append(unchecked("the settings that a library reports once it is imported"))
    if reason := Manifest(installed).changes():
        found.append(Doubt(str(reason)))
    return found


def _where_now(place: str) -> str:
    """A job names its folders anew. Of those, we can find only the ones in installed packages."""
    inside = re.fullmatch(r".*-packages/(\w+)(/.*)", place)
    folder = roots.locate(f"package {inside[1]}") if inside else ""
    return folder + inside[2] if inside and folder else place
