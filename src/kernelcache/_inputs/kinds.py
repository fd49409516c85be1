"""An input, and the kinds of input. A kind knows how to find the state that a subject has now."""

from __future__ import annotations

import enum
import functools
import itertools
import os
import posix
import sys
from collections.abc import Callable
from typing import NamedTuple

from kernelcache._host import environment, imports, target
from kernelcache._inputs import files
from kernelcache._inputs.files import digests, roots
from kernelcache._model.errors import cause
from kernelcache._model.key import digest, to_json
from kernelcache._model.redact import shown_variable

# Looking at more would cost as much as compiling.
_MAX_FILES = 20_000
HEADER_SUFFIXES = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inc", ".inl", ".def", ".cu")
_OURS = os.path.dirname(os.path.dirname(__file__))

KINDS: dict[str, Kind] = {}
# The kinds whose subject is a path, which moves with its project or package.
PATHS: set[str] = set()
# What compiles have put into `lru_cache` memos: digests of the arguments' values and their types.
memoised: dict[str, set[str]] = {}


class Origin(str, enum.Enum):
    """Whose an input is. Packages rarely change, and a runtime image lacks the toolchain."""

    PROJECT, PACKAGE, TOOLCHAIN = "project", "package", "toolchain"


class Input(NamedTuple):
    kind: str
    subject: str
    state: str  # empty if the subject is absent
    label: str  # its name in a reason
    origin: str


class Kind(str):
    """A kind of input, equal to its name. Making one registers it for this process.

    `read(subject)` returns the subject's present state as short text, or "" if it is absent.
    Reasons show that text, so it should be a digest of anything secret.
    """

    read: Callable[[str], str]

    def __new__(cls, name: str, read: Callable[[str], str], *, is_path: bool = False) -> Kind:
        if name in KINDS and KINDS[name].read.__module__ != read.__module__:
            raise ValueError(f"there is a kind of input called {name!r} already")
        kind = KINDS[name] = super().__new__(cls, name)
        kind.read = read
        if is_path:
            PATHS.add(name)
        return kind


def state_now(one: Input) -> str:
    """Never raises. What cannot be read gets a state that no stored input has."""
    if one.kind not in KINDS:
        return "unknown to the adapters of this process"
    try:
        return KINDS[one.kind].read(one.subject)
    except Exception as error:
        return f"unreadable ({cause(error)})"


def _file(path: str) -> str:
    return digests.of_file(path)[:32].replace("missing", "")


def _linked(path: str) -> str:
    from kernelcache._inputs.files import linked

    return linked.content(path)


def _program(name: str) -> str:
    from kernelcache._inputs.files import executables

    return executables.identify(name).digest


def _folder(path: str) -> str:
    """A listing also tells its caller which of the names are folders and links."""
    try:
        with os.scandir(path or ".") as items:
            names = [i.name + "/" * i.is_dir() + "@" * i.is_symlink() for i in items]
    except (OSError, ValueError):
        return ""
    return digest("\0".join(sorted({*names} - {"__pycache__/"})))[:32]


def _order(path: str) -> str:
    try:
        return digest("\0".join(n for n in os.listdir(path or ".") if n != "__pycache__"))[:32]
    except (OSError, ValueError):
        return ""


def headers_below(path: str) -> list[str] | None:
    """None if the folder has too many files for a project's headers."""
    below = files.below(path or ".") if os.path.isdir(path or ".") else ()
    names = [name for name, _ in itertools.islice(below, _MAX_FILES)]
    return [n for n in names if n.endswith(HEADER_SUFFIXES)] if len(names) < _MAX_FILES else None


def _headers(path: str) -> str:
    try:
        return digest(repr(headers_below(path)))[:32]
    except OSError:
        return ""


def _exists(path: str) -> str:
    if "\0" in path or not posix.access(path, os.F_OK, effective_ids=True):  # quick if absent
        return ""
    return "a folder" if os.path.isdir(path) else "a file"


def _link(path: str) -> str:
    try:
        return digest(posix.readlink(path))[:32]
    except (OSError, ValueError):
        return ""


def _allows(mode: int, word: str, path: str) -> str:
    return word if posix.access(path, mode) else ""


def _status(field: str, path: str) -> str:
    try:
        return digest(str(getattr(posix.stat(path), field)))[:32]
    except (OSError, ValueError):
        return ""


def _variable(name: str) -> str:
    value = environment.snapshot().get(name)
    if name in target.VARIABLES:
        return target.resolved(name)
    if name != "PYTHONPATH" and (other := environment.only_in_c(name)) is not None:
        return f"{shown_variable(name, value or '')}, but {shown_variable(name, other)} in C"
    if name == "PYTHONPATH":  # `kernelcache run` adds to it
        project, items = roots.of_project(()), (value or "").split(os.pathsep)
        value = ":".join(roots.portable(i, project) for i in items if not i.startswith(_OURS))
    return "" if value is None else shown_variable(name, value)


def _variables(words: str) -> str:
    """A word with a dash in front names a variable that does not count. No words mean all."""
    parts = tuple(words.split()) or ("",)
    found = [(n, v) for n, v in environment.snapshot().items() if f"-{n}" not in parts]
    return digest(to_json({n: v for n, v in found if n.startswith(parts) or n.endswith(parts)}))


def search_path(value: str | None) -> list[str]:
    """The folders that a variable such as CPATH lists. An empty item is the working folder."""
    return [item or "." for item in value.split(os.pathsep)] if value else []


def _search_path(name: str) -> str:
    """A folder that does not exist adds nothing, unless it is relative to a compiler's own."""
    if environment.only_in_c(name) is not None:
        return _variable(name)
    listed = search_path(environment.snapshot().get(name))
    there = [item for item in listed if not os.path.isabs(item) or os.path.isdir(item)]
    return shown_variable(name, os.pathsep.join(there)) if there else ""


def _library(name: str) -> str:
    """The file that the loader finds by its bare name, as far as that can be told."""
    folders = environment.snapshot().get("LD_LIBRARY_PATH", "").split(os.pathsep)
    folders += [f"{sys.base_prefix}/lib", "/usr/local/lib"]
    folders += [f"/usr/lib/{n}" for n in files.names_in("/usr/lib") if n.endswith("-linux-gnu")]
    paths = (f"{folder}/{name}" for folder in (*folders, "/usr/lib64", "/usr/lib") if folder)
    return _file(next(filter(os.path.isfile, paths), ""))


def _module(name: str) -> str:
    try:
        return "installed" if sys.modules.get(name) or imports.find_dotted(name) else ""
    except Exception:  # a finder of the program's, which would raise for the program too
        return "broken"


def _package(name: str) -> str:
    from importlib import metadata

    if not name:
        return digest(to_json(sorted(f"{d.name} {d.version}" for d in metadata.distributions())))
    return next((found.version for found in metadata.distributions(name=name)), "")


def _answer(question: str) -> str:
    from kernelcache._inputs import questions

    return questions.answer(question)


def _memoised(arguments: str) -> str:
    pairs = (each.split(":") for each in arguments.split())
    return "of another type" * any(memoised.get(value, set()) - {types} for value, types in pairs)


def _host(part: str) -> str:
    """`part` is "CPU", "GPU", or the query by which Python code has asked about the GPU."""
    if part == "CPU":
        from kernelcache._inputs import process

        return process.cpu_features()
    return target.gpu_model(None if part == "GPU" else {part})


FILE = Kind("file", _file, is_path=True)
# A file that the compile writes if it is absent.
DEFAULT = Kind("default", _file, is_path=True)
# A library, as a linker reads it.
LINKED = Kind("linked", _linked, is_path=True)
PROGRAM = Kind("program", _program, is_path=True)
# The names in a folder; their order; the names of all headers below it; and all the files below it.
FOLDER = Kind("folder", _folder, is_path=True)
ORDER = Kind("order", _order, is_path=True)
HEADERS = Kind("headers", _headers, is_path=True)
TREE = Kind("tree", lambda path: digests.of_tree(path)[:32], is_path=True)
# Whether a path is a file or a folder, where a link leads, and what this user may do with it.
EXISTS = Kind("exists", _exists, is_path=True)
LINK = Kind("link", _link, is_path=True)
ACCESS = {
    mode: Kind(word, functools.partial(_allows, mode, word), is_path=True)
    for mode, word in ((os.R_OK, "readable"), (os.W_OK, "writable"), (os.X_OK, "executable"))
}
# One field of a file's status, for code that names it.
STATUS = {
    field: Kind(field, functools.partial(_status, field), is_path=True)
    for field in (
        *("st_mtime", "st_ctime", "st_atime", "st_mode", "st_ino", "st_dev", "st_uid", "st_gid"),
        *("st_nlink", "st_blocks"),
    )
}
# A path as text, for a result that holds it. It changes when the file moves.
SPELLING = Kind("spelling", lambda path: digest(os.path.abspath(path))[:32], is_path=True)
LIBRARY = Kind("library", _library)
# One variable, all whose names start or end with one of some words, and a list of folders.
VARIABLE = Kind("variable", _variable)
VARIABLES = Kind("variables", _variables)
SEARCH_PATH = Kind("search_path", _search_path)
# Whether a module can be imported, and the version of an installed project.
MODULE = Kind("module", _module)
PACKAGE = Kind("package", _package)
# What a function such as `os.cpu_count` returns.
ANSWER = Kind("answer", _answer)
# Whether a memo holds arguments that equal these, as `1.0` equals `1`.
MEMOISED = Kind("memoised", _memoised)
# The CPU or the GPU, where a root lies, and a value that only tells variants apart.
HOST = Kind("host", _host)
PLACE = Kind("place", lambda root: digest(roots.locate(root)))
VALUE = Kind("value", lambda text: text)
