"""The packages that the walk does not enter, and what identifies each instead."""

from __future__ import annotations

import base64
import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable, Iterable

from kernelcache._config import settings
from kernelcache._core.errors import BadEntry
from kernelcache._core.key import digest
from kernelcache._runtime import imports
from kernelcache._sources import files
from kernelcache._store.directory import HASHES
from kernelcache._store.tiers import open_store

STANDARD = "python"
# By content, since a compiler can be rebuilt or patched under the same version number.
COMPILERS = {
    "cutlass": "nvidia_cutlass_dsl",
    "tvm_ffi": "apache_tvm_ffi",
    "triton": "triton",
    "tilelang": "tilelang",
    "helion": "helion",
}
BY_VERSION = {
    "torch": "torch",
    "numpy": "numpy",
    "jax": "jax",
    "jaxlib": "jaxlib",
    "cuda": "cuda_bindings",
}
# Kernels that live inside an opaque package, and are walked like a user's.
_KERNELS_INSIDE = ("torch._vendor.quack", "torch._native")
_STANDARD_FOLDER = os.path.dirname(os.__file__) + os.sep
# Smaller files are cheaper to hash than to trust.
_LARGE = 1 << 20


@functools.cache
def opaque(module: str) -> str | None:
    """The opaque package that `module` belongs to, or None if it is to be walked."""
    top = module.partition(".")[0]
    if top in ("kernelcache", "pytest", "_pytest", "pluggy"):
        return STANDARD
    if top in COMPILERS or top in BY_VERSION:
        is_package = not (_origin(top) or "").endswith(f"{os.sep}{top}.py")
        return top if is_package and not module.startswith(_KERNELS_INSIDE) else None
    if top in sys.stdlib_module_names and top != "__main__":
        origin = _origin(top) or ""
        # A user's own file may be called like a standard module.
        is_own = origin.endswith(".py") and not origin.startswith(_STANDARD_FOLDER)
        return None if is_own else STANDARD
    return None


def _origin(top: str) -> str | None:
    if top in sys.modules:
        return getattr(sys.modules[top], "__dict__", {}).get("__file__")
    spec = imports.find_spec(top)
    return spec.origin if spec else None


def location(package: str) -> str | None:
    """The folder of a top-level package, found without importing it."""
    spec = getattr(sys.modules.get(package), "__spec__", None) or imports.find_spec(package)
    return next(iter(spec.submodule_search_locations or ()), None) if spec else None


@functools.cache
def _dist_infos(site: str) -> list[str]:
    try:
        return sorted(name for name in os.listdir(site) if name.endswith(".dist-info"))
    except OSError:
        return []


def _site(folder: str) -> str | None:
    for _ in range(7):
        folder = os.path.dirname(folder)
        if _dist_infos(folder):
            return folder
    return None


def version(package: str, folder: str) -> str:
    site, wanted = _site(folder), (COMPILERS | BY_VERSION).get(package, package)
    for name in _dist_infos(site) if site else ():
        project, _, number = name.removesuffix(".dist-info").partition("-")
        if project.lower() == wanted:
            return number
    return "unknown"


@functools.cache
def identity(package: str) -> str:
    """A readable version, and for a compiler a digest of its content."""
    folder = location(package)
    if folder is None:
        return "missing"
    if package in COMPILERS:
        # tvm-ffi ships its C++ sources, which nothing here compiles.
        unused = {"3rdparty", "include", "src", "share"} if package == "tvm_ffi" else ()
        content = installed_digest(package, folder, unused.__contains__)
        return f"{version(package, folder)} #{content[:16]}"
    # A build from source keeps its number, and names its commit in this file.
    build = files.content_digest(os.path.join(folder, "version.py"))
    return version(package, folder) + (f" #{build[:12]}" if build else "")


class ChangedWhileLoaded(Exception):
    """A compiler's files are not known to be those that this process loaded."""


def installed_digest(
    package: str, folder: str, skip: Callable[[str], bool], extra: Iterable[str] = ()
) -> str:
    """Of the content of a package's folder, and of `extra` files elsewhere."""
    listing = [(name, f"{folder}/{name}", state) for name, state in files.below(folder, skip)]
    for path in extra:
        state = files.signature(path)
        if state is not None:
            listing.append((os.path.basename(path), path, state))
    if package in sys.modules and files.STARTED:
        now = time.time_ns()
        if any(files.STARTED < state.mtime <= now for _, _, state in listing):
            raise ChangedWhileLoaded(f"{package} was changed on disk after this process started")
    return listing_digest(listing)


def file_digest(path: str) -> str:
    """Of a file that may be large, such as a compiler's binary."""
    state = files.signature(path)
    if state is None:
        return "missing"
    return listing_digest([("", path, state)])


_listings: dict[str, str] = {}


def listing_digest(listing: list[tuple[str, str, files.Signature]]) -> str:
    """Of (name, path, signature) rows. The folder keeps the answer for the next process."""
    memo = digest(
        "\n".join(f"{path} {a} {b} {c} {d} {name}" for name, path, (a, b, c, d) in listing)
    )
    if memo in _listings:
        return _listings[memo]
    is_large = sum(state.size for _, _, state in listing) > _LARGE
    store = open_store(settings()) if is_large else None
    with contextlib.suppress(OSError, BadEntry):
        kept = ((store and store.directory.read(f"{HASHES}/{memo}")) or b"").decode("latin-1")
        if kept[64:] == digest(memo + kept[:64]):
            return _listings.setdefault(memo, kept[:64])
    is_racy = any(state.is_racy for _, _, state in listing)
    found = digest("\n".join(f"{name} {_content(path, state)}" for name, path, state in listing))
    if not is_racy:
        _listings[memo] = found
        if store:
            store.write(f"{HASHES}/{memo}", (found + digest(memo + found)).encode())
    return found


def _content(path: str, state: files.Signature) -> str:
    """A wheel's RECORD vouches for a large file of the right size that is no newer than it."""
    site = _site(path) if state.size > _LARGE else None
    if site:
        relative = os.path.relpath(path, site)
        hint = relative.partition("/")[0][:3]
        for info in sorted(_dist_infos(site), key=lambda name: hint not in name.lower()):
            with contextlib.suppress(OSError, ValueError):
                record = f"{site}/{info}/RECORD"
                with open(record, encoding="utf-8") as file:
                    _, found, rest = f"\n{file.read()}".partition(f"\n{relative},sha256=")
                if found:
                    hashed, size = rest.partition("\n")[0].split(",")
                    if int(size) == state.size and state.mtime <= os.stat(record).st_mtime_ns:
                        return base64.urlsafe_b64decode(hashed + "=").hex()
                    break
    return files.hash_file(path)
