"""Named folders from which paths count, so that a checkout or an installation may move."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping

from kernelcache._host import environment, imports
from kernelcache._model import pattern

# An absolute path, alone or after an option.
PATH_IN_ARGUMENT = pattern(r"(-[IL]|-isystem|--?[a-z-]+=|@|)(/[^\n]*)")
# How the roots start that are named after a module of the project.
OF_MODULES = ("beside ", "project ")
_PROJECT_MARKS = (".git", "pyproject.toml", "setup.py")


def locate(root: str) -> str:
    """The folder that a root stands for in this process, or "" if there is none."""
    kind, _, name = root.partition(" ")
    if kind == "project":
        folder = locate(f"beside {name}")
        while folder[1:] and not any(os.path.exists(f"{folder}/{m}") for m in _PROJECT_MARKS):
            folder = os.path.dirname(folder)
    elif kind in ("beside", "package"):
        path = _place_of(name)
        folder = os.path.dirname(path) if kind == "beside" else path
    elif kind == "toolkit":
        import shutil  # slow to import, and few manifests name the toolkit

        nvcc = shutil.which("nvcc")
        folder = environment.snapshot().get("CUDA_HOME") or (f"{nvcc}/../.." if nvcc else "")
    else:
        folder = {
            "cwd": environment.working_folder(),
            "home": os.path.expanduser("~"),
            "prefix": sys.prefix,
        }.get(kind, "")
    return os.path.abspath(folder).rstrip("/") if folder else ""


def _place_of(name: str) -> str:
    """A top-level package's folder, or a module's file."""
    if name in sys.modules:
        known = getattr(sys.modules[name], "__dict__", {})
        folders, path = known.get("__path__"), known.get("__file__")
    else:
        spec = imports.find_spec(name)
        folders, path = (spec.submodule_search_locations, spec.origin) if spec else (None, None)
    return str(next(iter(folders or ()), path) or "")


def of_project(modules: Iterable[str]) -> dict[str, str]:
    """Root -> folder, for the code in these modules and the main program."""
    tops = [*sorted({name.partition(".")[0] for name in modules} - {"__main__"}), "__main__"]
    tops = [top for top in tops if "-packages/" not in _place_of(top)]
    names = [f"{kind} {top}" for kind in ("beside", "project") for top in tops]
    return {name: folder for name in (*names, "cwd") if (folder := locate(name))}


def of_paths(paths: Iterable[str], modules: Iterable[str]) -> dict[str, str]:
    """The roots that hold any of these paths."""
    paths = set(paths)
    sites = [f"{site}/" for site in sys.path if isinstance(site, str) and "-packages" in site]
    tops = {p[len(s) :].partition("/")[0] for p in paths for s in sites if p.startswith(s)}
    names = [f"package {top}" for top in sorted(tops) if top.isidentifier()]
    found = of_project(modules) | {n: locate(n) for n in (*names, "toolkit", "prefix", "home")}
    return {
        name: folder
        for name, folder in found.items()
        if folder and any(holds(folder, path) for path in paths)
    }


def holds(folder: str, path: str) -> bool:
    return path.startswith(folder) and path[len(folder) : len(folder) + 1] in ("", "/")


def holding(path: str, roots: Mapping[str, str]) -> list[str]:
    """The roots that hold a path, the innermost first."""
    return sorted(
        (name for name in roots if holds(roots[name], path)), key=lambda n: -len(roots[n])
    )


def portable(path: str, roots: Mapping[str, str]) -> str:
    """The path as a key may hold it."""
    name = next(iter(holding(path, roots)), None)
    return path if name is None else f"<{name}>{path[len(roots[name]) :]}"
