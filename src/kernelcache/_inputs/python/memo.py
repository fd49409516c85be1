"""What a scan found, and its memo, with which a new process on this host skips that scan.

The memo holds the scan's result and a plan: all the reads that the scan made, in rounds. A round
reads from the objects that the round before it found, with its loops in C. The memo serves if each
round gives the same values, code and types as it did, and the same objects are one object.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import hashlib
import importlib
import marshal
import operator
import os
import sys
import zlib
from collections.abc import Callable, Collection, Sequence
from itertools import compress
from types import CellType, CodeType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, Protocol

from kernelcache._host import imports, releases, target
from kernelcache._host.collector import collector_paused
from kernelcache._inputs import files
from kernelcache._inputs.files import digests, packages
from kernelcache._inputs.process import ProcessInputs
from kernelcache._inputs.python import WRAPPERS, in_effect
from kernelcache._inputs.python.guards import EQUAL, ONCE, SAME, Guards
from kernelcache._model import MISSING
from kernelcache._model.errors import Uncacheable, cause
from kernelcache._model.key import RULES, digest

if TYPE_CHECKING:
    from kernelcache._inputs.python.edits import Checks

PYTHON = "{}.{}.{}".format(*sys.version_info) + " -O" * sys.flags.optimize
_MACHINE = os.uname().machine
# These count by value. A tuple does too, if it holds nothing else.
PLAIN = {type(None), bool, int, float, complex, str, bytes, type(Ellipsis), CodeType}
_PLAIN_OR_TUPLE = {*PLAIN, tuple}
# The objects that every plan starts with, before its roots.
KNOWN = (MISSING, NotImplemented, sys.modules)
TYPE = "type"
# The ids of the types that most objects have, each with a number.
USUAL = {
    id(kind): number
    for number, kind in enumerate((dict, list, tuple, type, CellType, CodeType, FunctionType), 1)
}
# Ranks or runs may differ in a constant, so a memo holds its last few scans.
_MAX_SCANS = 3


class Dsl(Protocol):
    """What a scan needs from the adapter of a DSL that traces. It must not import the DSL."""

    # The opaque packages that `key_parts` accounts for.
    PACKAGES: frozenset[str]

    def patches(self) -> tuple[tuple[str, object], ...]:
        """The monkeypatches in the DSL, each after its name. They are scanned too."""

    def obstacle(self) -> str:
        """Why no trace may be skipped just now, if there is a reason."""

    def key_parts(self) -> dict[str, str]:
        """The target, the toolchain and the settings, as a shortcut's key needs them."""


class Findings:
    """What a scan found. It may come from the memo of an earlier process's scan."""

    is_recalled = False
    # Whether it reached a weak reference, whose object it keeps alive.
    is_weak = False
    digest: str
    # Scanned arguments are parts of the key, and not of the list behind its "sources".
    arguments: dict[str, str]
    packages: set[str]
    process: ProcessInputs
    guards: Sequence[Guards]

    def __init__(self) -> None:
        self.dsls: Sequence[Any] = ()
        # Whether the call may only trace, so that its DSL's back end is a second place to hit.
        self.traces = False
        self.uncacheable: str | None = None
        # Whether it reaches any code that is not installed.
        self.has_project_code = False
        self._checks: dict[str, Checks] = {}

    def reads_settings(self) -> bool:
        return any(guards.has_asked(in_effect.SETTINGS) for guards in self.guards)

    def check_for_edits(self, floats: str, *, did_run: bool, of_sources: bool) -> Checks:
        """Whether the project's bindings are still as found here, in far less time than `hold`."""
        if floats not in self._checks or did_run:
            from kernelcache._inputs.python import edits

            again = self._guards_after_call if did_run else None
            self._checks[floats] = edits.check_for(
                self._guards_for_edits(), floats, again=again, of_sources=of_sources
            )
        return self._checks[floats]

    def _guards_for_edits(self) -> Sequence[Guards]:
        return self.guards

    def _guards_after_call(self, has_made_objects: bool) -> Sequence[Guards]:
        return ()

    def hold(self) -> bool:
        return all(map(Guards.hold, self.guards))

    def parts(self, *, of_host: bool = True) -> dict[str, str]:
        """Raises Uncacheable. Variables come with their raw values.

        Without `of_host`, the caller's key has the target and the compiler, and uses `inputs`.
        """
        if why := self.uncacheable:
            raise Uncacheable(why, quiet=not releases.may_run("scan"))  # which has warned
        try:
            parts: dict[str, str] = {}
            owned = {packages.STANDARD}
            for dsl in self.dsls:
                parts |= dsl.key_parts()
                owned |= dsl.PACKAGES
            if of_host:
                parts |= {"sources": self.digest, "python": PYTHON, "host": _MACHINE}
                parts["target"] = parts.get("target") or target.current() or "no GPU"
            for package in self.packages - owned:
                if package not in packages.COMPILERS:
                    parts[f"package {package}"] = packages.identity(package)
                elif of_host:
                    parts[f"compiler {package}"] = packages.identity(package)
            return self.process.inputs() | parts
        except Uncacheable:
            raise
        except Exception as error:
            raise Uncacheable(f"its toolchain is unknown ({cause(error)})") from None


def name_for(subject: str) -> str:
    """The name of the memo for scans of this kind. Other code of ours may scan otherwise."""
    if not _ours:
        _ours.append(repr(list(files.below(os.path.dirname(__file__)))))
    around = (RULES, PYTHON, sys.prefix, sorted(packages.COMPILERS), sorted(WRAPPERS.items()))
    return digest(f"scan {subject} {around} {_ours}")


_ours: list[str] = []


def fingerprint(values: list[Any], new: list[Any]) -> bytes:
    """Of a round's plain values, and of the types of the objects that it found.

    An unusual type counts by its name here, and by a read of its own in the next round.
    """
    kinds = list(map(type, new))
    ids = list(map(id, kinds))
    labels = {
        key: USUAL.get(key) or kind.__name__
        for key, kind in dict(zip(ids, kinds, strict=True)).items()
    }
    # Version 2 does not record which objects are shared or interned.
    return hashlib.sha256(marshal.dumps((values, [*map(labels.get, ids)]), 2)).digest()


def _read(name: str) -> list[bytes]:
    memos = digests.open_memos()
    data = memos.read_memo(name) if memos else b""
    is_whole = data[:4] == zlib.crc32(data[4:], int(name[:8], 16)).to_bytes(4, "big")
    return marshal.loads(data[4:]) if data[4:] and is_whole else []


def write(name: str, memo: dict[str, Any]) -> None:
    if memos := digests.open_memos():
        data = marshal.dumps([marshal.dumps(memo), *_read(name)][:_MAX_SCANS])
        memos.write_memo(name, zlib.crc32(data, int(name[:8], 16)).to_bytes(4, "big") + data)


def recall(
    name: str, roots: Sequence[object], find_dsls: Callable[[Collection[str]], Sequence[Any]]
) -> Findings | None:
    """What a scan from these roots would find, if the memo can tell."""
    with collector_paused():
        for data in _read(name):
            with contextlib.suppress(Exception):  # another object may be in any place
                return _Recalled(marshal.loads(data), roots, find_dsls)
    return None


class Strings:
    """Those that a scan came upon, by their digests, since one may be a secret."""

    def __init__(self, tokens: str) -> None:
        self._tokens = tokens

    @staticmethod
    def token(text: str) -> str:
        return digest(text)[:12]

    def __contains__(self, text: object) -> bool:
        return self.token(str(text)) in self._tokens


class _Differs(Exception):
    pass


class _Recalled(Findings):
    is_recalled = True

    def __init__(
        self, memo: dict[str, Any], roots: Sequence[object], find_dsls: Callable[..., Any]
    ) -> None:
        super().__init__()
        self.digest, self.traces = memo["digest"], memo["traces"]
        self.has_project_code = memo["has_project_code"]
        self.packages, self.guards = memo["packages"], (guards := Guards(),)
        self.dsls = find_dsls(self.packages)
        if [dsl.__name__ for dsl in self.dsls] != memo["dsls"]:
            raise _Differs
        for row in memo["files"]:
            _check_file(guards, *row)
        # Kept alive, since guards and the memory tier go by their ids.
        self._things, plain = _follow(memo["plan"], roots, guards)
        self.arguments = {name: _text(parts, plain) for name, parts in memo["arguments"].items()}
        self.process = ProcessInputs(memo["names"], Strings(memo["strings"]))
        for module in memo["unimported"]:
            imports.around_import(module, _record_import)


def _text(pieces: list[Any], plain: list[Any]) -> str:
    """A memo holds no secret, only the place among the plain values where the string is."""
    return "".join(
        piece if type(piece) is str else repr(functools.reduce(operator.getitem, piece, plain))
        for piece in pieces
    )


def _record_import(module: ModuleType, execute: Callable[[], None]) -> None:
    """Around the import of a module that a scan counted by its file."""
    from kernelcache._inputs.python import local_imports

    local_imports.record(module, execute)


def _check_file(
    guards: Guards, path: str, state: tuple[int, ...] | None, content: str, is_loaded: bool
) -> None:
    """`state` is None where it could not vouch for the content."""
    now = files.signature(path) if is_loaded else guards.ask(files.signature, path)
    if now is not None and is_loaded and now.ctime >= files.STARTED:
        raise _Differs  # it may have changed since it was imported
    if (state is None or now != state) and (digests.of_module(path) if now else "") != content:
        raise _Differs


def _follow(
    plan: list[Any], roots: Sequence[object], guards: Guards
) -> tuple[list[Any], list[Any]]:
    """The objects and the plain values that it found."""
    things: list[Any] = list(KNOWN)
    plain: list[Any] = []
    pick, found = things.__getitem__, list(roots)
    for steps, is_plain, is_new, is_old, places, expected in plan:
        for how, owners, names in steps:
            if how in (ONCE, EQUAL, SAME):
                for owner, (module, function, args) in zip(owners, names, strict=True):
                    first = () if owner is None else (pick(owner),)
                    found.append(guards.ask(_function(module, function), *first, *args, how=how))
            elif how == TYPE:
                found += map(type, map(pick, owners))
            else:
                found += guards.read_all(how, [*map(pick, owners)], names)
        values, new = list(compress(found, is_plain)), list(compress(found, is_new))
        things += new
        plain += values
        if not (
            len(found) == len(is_plain)
            and _PLAIN_OR_TUPLE.issuperset(map(type, values))
            and all(map(operator.is_, compress(found, is_old), map(pick, places)))
            and fingerprint(values, new) == expected
        ):
            raise _Differs
        found = []
    if len(set(map(id, things))) != len(things):
        raise _Differs
    return things, plain


@functools.cache
def _function(module: str, name: str) -> Any:
    if module.startswith("kernelcache."):
        return getattr(sys.modules.get(module) or importlib.import_module(module), name)
    return {"repr": builtins.repr, "str": str}[name]
