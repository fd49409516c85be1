"""The kinds of input that a manifest can list, and how to find the present state of each."""

from __future__ import annotations

import glob
import os
import sys
from collections.abc import Callable

from kernelcache._host import environment, imports, target
from kernelcache._inputs import files, process
from kernelcache._inputs.files import digests, executables, linked, roots
from kernelcache._model.key import digest, to_json
from kernelcache._model.redact import shown_variable

FILE, FOLDER, PROGRAM, LIBRARY = "file", "folder", "program", "library"
# The headers and folders in a folder.
HEADERS = "headers"
# A library, as a linker reads it.
LINKED = "linked"
# Whether a path is a file or a folder, and a file that the compile writes if it is absent.
EXISTS, DEFAULT = "exists", "default"
# One variable, and all whose names start or end with one of some words.
VARIABLE, VARIABLES = "variable", "variables"
# Whether a module can be imported, and the version of an installed project.
MODULE, PACKAGE = "module", "package"
# The CPU or the GPU, where a root lies, and a value that only tells variants apart.
HOST, PLACE, VALUE = "host", "place", "value"
PATHS = (FILE, FOLDER, HEADERS, PROGRAM, EXISTS, DEFAULT, LINKED)
HEADER_SUFFIXES = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inc", ".inl", ".def", ".cu")

_OURS = os.path.dirname(os.path.dirname(__file__))


def _file(path: str) -> str:
    return digests.of_file(path)[:32].replace("missing", "")


def _folder(path: str) -> str:
    names = [name for name in files.names_in(path) if name != "__pycache__"]
    return digest("/".join(names))[:32] if os.path.isdir(path or ".") else ""


def _headers(path: str) -> str:
    names = [name for name in files.names_in(path) if name not in ("__pycache__", ".git")]
    named = [
        n for n in names if n.endswith(HEADER_SUFFIXES) or os.path.isdir(os.path.join(path, n))
    ]
    return digest("/".join(named))[:32] if os.path.isdir(path or ".") else ""


def _exists(path: str) -> str:
    return "a folder" if os.path.isdir(path) else "a file" if os.path.exists(path) else ""


def _variable(name: str) -> str:
    value = environment.snapshot().get(name)
    if name in target.VARIABLES:
        return target.resolved(name)
    if name == "PYTHONPATH":  # `kernelcache run` adds to it
        project, items = roots.of_project(()), (value or "").split(os.pathsep)
        value = ":".join(roots.portable(i, project) for i in items if not i.startswith(_OURS))
    return "" if value is None else shown_variable(name, value)


def _variables(words: str) -> str:
    parts = tuple(words.split())
    found = environment.snapshot().items()
    return digest(to_json({n: v for n, v in found if n.startswith(parts) or n.endswith(parts)}))


def library_path(name: str) -> str:
    """Where the loader finds a library by its bare name, as far as that can be told."""
    folders = environment.snapshot().get("LD_LIBRARY_PATH", "").split(os.pathsep)
    folders += [f"{sys.base_prefix}/lib", "/usr/local/lib", *glob.glob("/usr/lib/*-linux-gnu")]
    paths = (f"{folder}/{name}" for folder in (*folders, "/usr/lib64", "/usr/lib") if folder)
    return next(filter(os.path.isfile, paths), "")


def _module(name: str) -> str:
    try:
        return "installed" if sys.modules.get(name) or imports.find_dotted(name) else ""
    except Exception:
        return "broken"


def _package(name: str) -> str:
    from importlib import metadata

    if not name:
        return digest(to_json(sorted(f"{d.name} {d.version}" for d in metadata.distributions())))
    return next((found.version for found in metadata.distributions(name=name)), "")


def _host(part: str) -> str:
    """`part` is "CPU", "GPU", or the query by which Python code has asked about the GPU."""
    if part == "CPU":
        return process.cpu_features()
    return target.gpu_model(None if part == "GPU" else {part})


# The empty state means that the subject is absent.
OF: dict[str, Callable[[str], str]] = {
    FILE: _file,
    DEFAULT: _file,
    LINKED: linked.content,
    FOLDER: _folder,
    HEADERS: _headers,
    EXISTS: _exists,
    PROGRAM: lambda name: executables.identify(name).digest,
    LIBRARY: lambda name: _file(library_path(name)),
    VARIABLE: _variable,
    VARIABLES: _variables,
    MODULE: _module,
    PACKAGE: _package,
    HOST: _host,
    PLACE: lambda root: digest(roots.locate(root)),
    VALUE: str,
}
