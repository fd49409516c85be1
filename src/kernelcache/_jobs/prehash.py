"""On a new host, hashes the compilers and headers that a bundle names, while the job imports.

It leaves only the memos that the job's first lookups would write, so nothing depends on it.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

from kernelcache._host import imports
from kernelcache._host.settings.config import settings
from kernelcache._jobs import detached
from kernelcache._model import entry as entries
from kernelcache._model.key import Key
from kernelcache._store.local.directory import HASHES
from kernelcache._store.tiers import directory_of

# Reading this many takes about as long as importing torch.
_MAX_ENTRIES, _MAX_MANIFESTS = 5000, 20
# Seconds. The download that `run` has begun is to get the lock, since ours has no progress bar.
_HEAD_START = 1


def start(environment: Mapping[str, str]) -> None:
    if not os.path.exists(f"{directory_of(settings()).path}/{HASHES}"):
        with contextlib.suppress(OSError):
            detached.start(_work, environment)


def _work() -> None:
    from kernelcache._engine import finding  # noqa: F401 (it connects digests to the folder)
    from kernelcache._engine.compile import MANIFEST
    from kernelcache._inputs import kinds
    from kernelcache._inputs.files import executables
    from kernelcache._inputs.manifest import Manifest, inputs_in
    from kernelcache._store.local.lock import Got
    from kernelcache._store.opening import open_store

    os.nice(10)
    if any("://" in layer for layer in settings().read_only):
        time.sleep(_HEAD_START)
    if (store := open_store(settings())) is None:
        return
    with store.lock(Key("prehash", {}).address, 0) as got:  # each rank may have its own `run`
        manifests: set[bytes] = set()
        selections: list[object] = []
        for entry in _bundled() if got is Got.AT_ONCE else ():
            if "compiler nvrtc" in entry.header.parts:
                executables.nvrtc()
            for selection in entry.header.packages.items():
                if selection not in selections:
                    selections.append(selection)
                    _hash_package(*selection)
            if entry.header.kind != entries.MANIFEST or len(manifests) == _MAX_MANIFESTS:
                continue
            if (data := entry.payload(MANIFEST)) not in manifests:
                manifests.add(data)
                listed = inputs_in(json.loads(data))
                Manifest(one for one in listed if one.kind in (kinds.FILE, kinds.PROGRAM)).changes()


def _hash_package(part: str, selection: Any) -> None:
    from kernelcache._inputs.files import packages

    # `run` has put the job's PYTHONPATH last. In the job, it comes first.
    ours = list(sys.path)
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    try:
        name = part.removeprefix("compiler ")
        spec = imports.find_spec(name)
    finally:
        sys.path[:] = ours
    for folder in (spec and spec.submodule_search_locations) or ():
        extra = [os.path.join(os.path.dirname(folder), path) for path in selection["extra"]]
        with contextlib.suppress(OSError):
            packages.installed_digest(name, folder, selection["skip"].__contains__, extra)


def _bundled() -> Iterator[entries.Entry]:
    from kernelcache._store import layers
    from kernelcache._store.bundle import Bundle

    for layer in layers.usable(settings()):
        for address in itertools.islice(layer, _MAX_ENTRIES) if isinstance(layer, Bundle) else ():
            if isinstance(data := layer.get(address), bytes):  # a large one is no manifest
                yield entries.Entry(data, address)
