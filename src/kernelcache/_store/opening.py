"""The store that the settings ask for."""

from __future__ import annotations

import functools

from kernelcache._host.settings.config import Settings
from kernelcache._store.local.directory import Directory, default_path
from kernelcache._store.tiers import Store


def open_store(settings: Settings) -> Store | None:
    """None when only memory may be used."""
    if settings.disable:
        return None
    store = _store(settings.dir or default_path(), settings)
    # Asked each time: the folder may have been deleted and made again by someone else.
    distrust = store.directory.distrust()
    if distrust:
        store.warn(
            f"not using {store.directory.path}: {distrust}, so its code could be anyone's. "
            "Set KERNELCACHE_DIR to a folder of your own or of your group."
        )
        return None
    return store


@functools.lru_cache(maxsize=8)
def _store(path: str, settings: Settings) -> Store:
    if settings.read_only or settings.remote or settings.signing_key or settings.trusted_keys:
        from kernelcache._store.shared import SharedStore

        return SharedStore(Directory(path), settings)
    return Store(Directory(path), settings)
