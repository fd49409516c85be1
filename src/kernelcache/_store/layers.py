"""The folders and bundles of KERNELCACHE_READ_ONLY. Nothing here writes, locks or touches."""

from __future__ import annotations

import functools
import os
import stat
from collections.abc import Iterator

from kernelcache._host.messages import warn_once
from kernelcache._model.blob import Data
from kernelcache._model.key import Address
from kernelcache._store.bundle import BadBundle, Bundle, why_not
from kernelcache._store.local.directory import Directory


class _Folder(Directory):
    def get(self, address: Address, *, touch: bool = False) -> Data | None:
        return super().get(address, touch=False)


Layer = _Folder | Bundle


def opened(path: str, *, checks_signatures: bool) -> Layer:
    """Raises BadBundle or OSError."""
    status = os.stat(path)
    if not checks_signatures and status.st_uid != os.geteuid() and status.st_mode & stat.S_IWOTH:
        raise BadBundle(
            f"it belongs to another user (uid {status.st_uid}) and is world-writable, so its "
            "code could be anyone's"
        )
    if stat.S_ISDIR(status.st_mode):
        return _Folder(path)
    bundle = _bundle(path, (status.st_ino, status.st_size, status.st_mtime_ns))
    if isinstance(bundle, str):
        raise BadBundle(bundle)
    return bundle


@functools.lru_cache(maxsize=64)
def _bundle(path: str, _state: tuple[int, ...]) -> Bundle | str:
    try:
        return Bundle(path)
    except BadBundle as error:
        return str(error)


def usable(paths: tuple[str, ...], *, checks_signatures: bool) -> Iterator[Layer]:
    """Looks each time, since a volume may be mounted or a bundle replaced while a job runs."""
    for path in paths:
        try:
            layer = opened(path, checks_signatures=checks_signatures)
        except (BadBundle, OSError) as error:
            why = why_not(error)
            warn(
                path, f"not using {path}: {why}. Replace it, or drop it from KERNELCACHE_READ_ONLY."
            )
        else:
            yield layer


def warn(path: str, message: str) -> None:
    warn_once(("layer", path), message)
