"""How much the cache folder and the remote hold."""

from __future__ import annotations

import collections
from typing import Any

from kernelcache._host.settings.config import settings
from kernelcache._host.settings.quantities import as_typed
from kernelcache._model.entry import RESULT
from kernelcache._reports.entries import folder
from kernelcache._reports.entries.tiers import Described
from kernelcache._store.local import listing
from kernelcache._store.local.directory import ENTRIES, Directory


def of_folder(directory: Directory) -> dict[str, Any]:
    files = list(folder.files(directory))
    return {
        "dir": directory.path,
        "entries": folder.count_results(directory, [f for f in files if f.kind == ENTRIES]),
        **listing.usage(files)._asdict(),
        "max_size": as_typed(settings().max_size),
        "max_files": as_typed(settings().max_files),
    }


def of_remote(found: list[Described]) -> dict[str, Any]:
    """With its functions, the largest first."""
    by_name: dict[tuple[str, str], collections.Counter[str]] = {}
    for stored, header in found:
        if header and header.dsl:
            sums = by_name.setdefault((header.op, header.dsl), collections.Counter())
            sums.update(entries=int(header.kind == RESULT), bytes=stored.size)
    largest = sorted(by_name.items(), key=lambda item: -item[1]["bytes"])
    times = [stored.used for stored, _ in found if stored.used]
    return {
        "entries": sum(bool(header and header.kind == RESULT) for _, header in found),
        "bytes": sum(stored.size for stored, _ in found),
        "files": len(found),
        "oldest": min(times, default=None),
        "newest": max(times, default=None),
        "functions": [{"op": op, "dsl": dsl, **sums} for (op, dsl), sums in largest],
    }
