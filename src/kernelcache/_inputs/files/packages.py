"""The packages that the scan does not enter, and what identifies each instead."""

from __future__ import annotations

import functools
import os
import sys
import time
from collections.abc import Callable, Sequence

from kernelcache._host import imports
from kernelcache._host.adapters import table
from kernelcache._host.collector import collector_paused
from kernelcache._inputs import files
from kernelcache._inputs.files import digests
from kernelcache._model.errors import Uncacheable

STANDARD = "python"
# By content, since a compiler can be rebuilt or patched under the same version number.
COMPILERS = {top: name for one in table().values() for top, name in one.compilers.items()}
BY_VERSION = {
    "torch": "torch",
    "numpy": "numpy",
    "jax": "jax",
    "jaxlib": "jaxlib",
    "cuda": "cuda_bindings",
    "jinja2": "jinja2",
    "markupsafe": "markupsafe",
}
# Kernels that live inside an opaque package, and are scanned like a user's.
_KERNELS_INSIDE = ("torch._vendor.quack", "torch._native")
_STANDARD_FOLDER = os.path.dirname(os.__file__) + os.sep
_OURS = __file__.rsplit(os.sep, 3)[0] + os.sep
# A look at every counted package takes milliseconds, so compiles in quick succession share one.
_LOOK_EVERY = 1.0
# For each package that a key has counted: how its digest was found, and that digest.
_counted: dict[str, tuple[Callable[[], str], str]] = {}
_looked = 0.0
# For each answer of `part_of`, which files it stands for. Entries keep that, so that
# `kernelcache check` can ask again without importing the package.
selections: dict[str, dict[str, list[str]]] = {}
# The names of opaque packages that have come up, and whether each is a file of the user's instead.
asked: dict[str, bool] = {}


@functools.cache
def is_library(module: str) -> bool:
    """Whether that module counts with its whole package, so that no scan enters it."""
    return opaque(module) is not None


def opaque(module: str) -> str | None:
    """The opaque package that `module` belongs to, or None if it is to be scanned."""
    top = module.partition(".")[0]
    if top in ("kernelcache", "pytest", "_pytest", "pluggy"):
        return STANDARD
    if top == "cuda" and module.partition(".")[2].partition(".")[0] not in ("", "bindings"):
        return ".".join(module.split(".")[:2])  # several projects share this namespace
    if top in COMPILERS or top in BY_VERSION:
        return None if _is_users(top) or module.startswith(_KERNELS_INSIDE) else top
    if top in sys.stdlib_module_names and top != "__main__":
        return None if _is_users(top) else STANDARD
    return None


def _is_users(top: str) -> bool:
    """A user's own file may be called like a package or a standard module."""
    if top not in asked:
        origin = _origin(top) or ""
        if top in sys.stdlib_module_names:
            asked[top] = origin.endswith(".py") and not origin.startswith(_STANDARD_FOLDER)
        else:
            asked[top] = origin.endswith(f"{os.sep}{top}.py")
    return asked[top]


def users_among(tops: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(filter(_is_users, tops))


def is_standard(path: str) -> bool:
    """Whether a file is the standard library's, or ours."""
    is_library = f"{path}/".startswith(_STANDARD_FOLDER) and "-packages" not in path
    return is_library or path.startswith(_OURS)


def _origin(top: str) -> str | None:
    if top in sys.modules:
        return getattr(sys.modules[top], "__dict__", {}).get("__file__")
    spec = imports.find_spec(top)
    return spec.origin if spec else None


def location(package: str) -> str | None:
    """The folder of a top-level package, found without importing it."""
    spec = getattr(sys.modules.get(package), "__spec__", None) or imports.find_dotted(package)
    return next(iter(spec.submodule_search_locations or ()), None) if spec else None


def version(package: str, folder: str) -> str:
    site, wanted = (
        digests.site_of(folder),
        (COMPILERS | BY_VERSION).get(package, package.replace(".", "_")),
    )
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
    _check_unchanged(package, folder, digests.listing_of([f"{folder}/__init__.py"]))
    # A build from source keeps its number, and names its commit in this file.
    build = files.content_digest(os.path.join(folder, "version.py"))
    return version(package, folder) + (f" #{build[:12]}" if build else "")


def part_of(package: str, skip: Callable[[str], bool] | None, extra: Sequence[str]) -> str:
    """Like `identity`, with some files left out and others added. Each call looks at them all."""
    if (folder := location(package)) is None:
        return ""
    skipped: set[str] = set()

    def is_skipped(name: str) -> bool:
        skipped.update([name] if skip and skip(name) else [])
        return name in skipped

    content = installed_digest(package, folder, is_skipped, extra)
    state = f"{version(package, folder)} #{content[:16]}"
    site = os.path.dirname(folder) + "/"
    selections[state] = {"skip": sorted(skipped), "extra": [p.removeprefix(site) for p in extra]}
    return state


def installed_digest(
    package: str, folder: str, skip: Callable[[str], bool], extra: Sequence[str] = ()
) -> str:
    """Of the content of a package's folder, and of `extra` files elsewhere."""

    @collector_paused()
    def look() -> tuple[str, list[str]]:
        folders: list[str] = []
        listing = [(n, f"{folder}/{n}", state) for n, state in files.below(folder, skip, folders)]
        paths = [*folders, *(path for _, path, _ in listing), *extra]
        listing += [(os.path.basename(path), path, at) for _, path, at in digests.listing_of(extra)]
        _check_unchanged(package, folder, listing)
        return digests.of_listing(listing), paths

    found = look()[0]
    _counted.setdefault(package, (lambda: files.while_unchanged(look, look), found))
    return found


@collector_paused()
def check_counted() -> None:
    """Before storing: a package may have been replaced between its digest and its import."""
    global _looked
    if abs(time.monotonic() - _looked) > _LOOK_EVERY:
        for package, (look, found) in list(_counted.items()):
            if look() != found:
                raise _changed(package)
        _looked = time.monotonic()


def _changed(package: str) -> Uncacheable:
    return Uncacheable(f"{package} was changed on disk after this process started")


def _check_unchanged(package: str, folder: str, listing: digests.Listing) -> None:
    """Raises Uncacheable unless these files are the ones that this process has loaded.

    Installers keep or fake a file's mtime, so this goes by its ctime, which nobody can set.
    """
    if package not in sys.modules or not files.STARTED:
        return
    now = time.time_ns()
    for _, path, state in listing:
        if files.STARTED < state.mtime <= now:
            raise _changed(package)
        if files.STARTED < state.ctime <= now:
            # A new hard link in another environment changes it too, but leaves its folder alone.
            beside = os.stat(os.path.dirname(path)).st_ctime_ns
            if os.stat(path).st_nlink == 1 or beside > files.STARTED:
                raise _changed(package)
    # Where a whole folder or a link to it was swapped, its files are old.
    above = (folder.rsplit("/", count)[0] for count in range(min(folder.count("/"), 6)))
    if any(os.lstat(path).st_ctime_ns > files.STARTED for path in above):
        libraries = {os.path.basename(path): path for _, path, _ in listing if ".so" in path}
        for loaded in files.mapped():
            listed = libraries.get(os.path.basename(loaded).removesuffix(" (deleted)"))
            # By its path in the package too, since numba_cuda has files that are named as numba's.
            inner = listed[len(folder) :] if listed and listed.startswith(folder) else ""
            if listed and os.path.realpath(listed) != loaded and f"/{package}{inner}" in loaded:
                raise _changed(package)
