"""The packages that the scan does not enter, and what identifies each instead."""

from __future__ import annotations

import functools
import os
import sys
import time
from collections.abc import Callable, Iterable

from kernelcache._base import imports
from kernelcache._base.adapters import table
from kernelcache._base.errors import Uncacheable
from kernelcache._inputs import digests, files

STANDARD = "python"
# By content, since a compiler can be rebuilt or patched under the same version number.
COMPILERS = {top: name for one in table().values() for top, name in one.compilers.items()}
BY_VERSION = {
    "torch": "torch",
    "numpy": "numpy",
    "jax": "jax",
    "jaxlib": "jaxlib",
    "cuda": "cuda_bindings",
}
# Kernels that live inside an opaque package, and are scanned like a user's.
_KERNELS_INSIDE = ("torch._vendor.quack", "torch._native")
_STANDARD_FOLDER = os.path.dirname(os.__file__) + os.sep


@functools.cache
def opaque(module: str) -> str | None:
    """The opaque package that `module` belongs to, or None if it is to be scanned."""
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


def version(package: str, folder: str) -> str:
    site, wanted = digests.site_of(folder), (COMPILERS | BY_VERSION).get(package, package)
    for name in digests.dist_infos(site) if site else ():
        project, _, number = name.removesuffix(".dist-info").partition("-")
        if project.lower() == wanted:
            return number
    return "unknown"


@functools.cache
def identity(package: str) -> str:
    """A readable version, and a digest of the content unless the version is known to tell."""
    folder = location(package)
    if folder is None:
        return digests.of_file(_origin(package) or "")[:16]
    if package not in BY_VERSION:
        # tvm-ffi ships its C++ sources, which nothing here compiles.
        unused = {"3rdparty", "include", "src", "share"} if package == "tvm_ffi" else ()
        content = installed_digest(package, folder, unused.__contains__)
        return f"{version(package, folder)} #{content[:16]}"
    # A build from source keeps its number, and names its commit in this file.
    build = files.content_digest(os.path.join(folder, "version.py"))
    return version(package, folder) + (f" #{build[:12]}" if build else "")


def installed_digest(
    package: str, folder: str, skip: Callable[[str], bool], extra: Iterable[str] = ()
) -> str:
    """Of the content of a package's folder, and of `extra` files elsewhere."""
    listing = [(name, f"{folder}/{name}", state) for name, state in files.below(folder, skip)]
    listing += [(os.path.basename(path), path, at) for _, path, at in digests.listing_of(extra)]
    if package in sys.modules and files.STARTED:
        now = time.time_ns()
        if any(files.STARTED < state.mtime <= now for _, _, state in listing):
            raise Uncacheable(f"{package} was changed on disk after this process started")
    return digests.of_listing(listing)
