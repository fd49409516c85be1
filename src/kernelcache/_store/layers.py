"""The folders, bundles and URLs of KERNELCACHE_READ_ONLY. No path among them is ever written."""

from __future__ import annotations

import functools
import os
import stat
from collections.abc import Callable, Iterator

from kernelcache._host.messages import warn_once
from kernelcache._host.settings import Settings
from kernelcache._model.blob import Data
from kernelcache._model.key import Address
from kernelcache._store.bundle import MAGIC, BadBundle, Bundle, why_not
from kernelcache._store.local.directory import ENTRIES, Directory

# Each costs the job a descriptor, and a lookup one `stat`.
MAX_IN_FOLDER = 200
# In a folder, a file with such a name is meant as a bundle, and any other only if it is one.
SUFFIXES = (".bundle", ".kcb")

# By path: the state of the file, and the bundle or what is wrong with it.
_bundles: dict[str, tuple[tuple[int, ...], Bundle | str]] = {}


class _Folder(Directory):
    @property
    def name(self) -> str:
        return self.path

    def get(self, address: Address, *, touch: bool = False) -> Data | None:
        return super().get(address, touch=False)


Layer = _Folder | Bundle
# Told of what cannot be used, and why.
Complain = Callable[[str, str], None]
CopyOf = Callable[[str, Settings], Bundle]


def _for_job(url: str, now: Settings) -> Bundle:
    from kernelcache._store.urls import copies

    return copies.for_job(url, now)


def warn_unusable(name: str, why: str) -> None:
    warn(name, f"not using {name}: {why}. Replace it, or drop it from KERNELCACHE_READ_ONLY.")


def usable(
    now: Settings, complain: Complain = warn_unusable, copy_of: CopyOf = _for_job
) -> Iterator[Layer]:
    """Looks each time, since a volume may be mounted or a bundle replaced while a job runs."""
    for source in now.read_only:
        if "://" not in source:
            yield from _at(source, now, complain)
            continue
        try:
            yield copy_of(source, now)
        except (BadBundle, OSError) as error:
            from kernelcache._host.settings import urls

            complain(urls.shown(source), why_not(error))


def _at(path: str, now: Settings, complain: Complain) -> Iterator[Layer]:
    try:
        status = os.stat(path)
        is_anyones = status.st_uid != os.geteuid() and status.st_mode & stat.S_IWOTH
        if is_anyones and not now.trusted_keys:
            raise BadBundle(
                f"it belongs to another user (uid {status.st_uid}) and is world-writable, so its "
                "code could be anyone's"
            )
        if not stat.S_ISDIR(status.st_mode):
            yield _bundle(path, status)
            return
        is_cache = os.path.isdir(f"{path}/{ENTRIES}")
        inner = (
            _bundles_in(path, status.st_ino, status.st_mtime_ns) if os.access(path, os.R_OK) else []
        )
        if not (is_cache or inner):
            raise BadBundle("it holds no bundle and no cache entries that can be read")
    except (BadBundle, OSError) as error:
        complain(path, why_not(error))
        return
    if is_cache:
        yield _Folder(path)
    if len(inner) > MAX_IN_FOLDER:
        complain(f"all of {path}", f"only {MAX_IN_FOLDER} of a folder's bundles are read")
    for bundle in inner[:MAX_IN_FOLDER]:
        yield from _at(bundle, now, complain)


@functools.lru_cache(maxsize=64)
def _bundles_in(folder: str, *_state: int) -> list[str]:
    """Hidden files are left out: writers, and Kubernetes' volumes, keep their own there."""
    paths = (f"{folder}/{name}" for name in sorted(os.listdir(folder)) if name[0] != ".")
    return [p for p in paths if os.path.isfile(p) and (p.endswith(SUFFIXES) or _is_bundle(p))]


def _is_bundle(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def _bundle(path: str, status: os.stat_result) -> Bundle:
    state = (status.st_ino, status.st_size, status.st_mtime_ns)
    known, bundle = _bundles.get(path, ((), ""))
    if known != state:
        try:
            bundle = Bundle(path)
        except BadBundle as error:
            bundle = str(error)
        if len(_bundles) > 2 * MAX_IN_FOLDER:  # or those that have left a folder would stay open
            _bundles.clear()
        _bundles[path] = (state, bundle)
    if isinstance(bundle, str):
        raise BadBundle(bundle)
    return bundle


def note_damage(layer: Layer) -> None:
    if isinstance(layer, Bundle) and layer.name != layer.path:
        from kernelcache._store.urls import copies

        copies.forget(layer)


def warn(name: str, message: str) -> None:
    warn_once(("layer", name), message)
