"""What a published bundle says of itself: its targets, and the versions that built it."""

from __future__ import annotations

import collections
import os
from collections.abc import Iterable

from kernelcache._model.entry import Header
from kernelcache._reports.forecast.host import ARCHITECTURE, COMPILER, VERSION, parts_of
from kernelcache._store.urls.source import Label


def label_of(headers: Iterable[Header]) -> Label:
    named: dict[str, set[str]] = collections.defaultdict(set)
    machines = set()
    for header in headers:
        parts = parts_of(header)
        named["target"].update(ARCHITECTURE.findall(parts.get("target", "")))
        machines.add(parts.get("host", ""))
        for name, value in parts.items():
            if (name == "python" or name.startswith(COMPILER)) and (found := VERSION.match(value)):
                named[name.replace(" ", ".")].add(found[0])
    annotations = {f"kernelcache.{n}": ",".join(sorted(named[n])) for n in named if named[n]}
    machines.discard("")
    # An image must name one processor. GPU code alone does not say which.
    return Label(machines.pop() if len(machines) == 1 else os.uname().machine, annotations)
