"""A manifest: the inputs that one compile was seen to read, each with the state that it had.

    manifest = JSON {"roots": {name: folder}, "places": [...], "inputs": [...]}
    input    = [kind, subject, state, label, origin]

`roots` says where each named folder was, so that a path can be found again after a move.
`places` are the key's. A path with `/./` in it counts from the one that ends there, and no root.
An empty state means absent. `origin` is "project", "package" or "toolchain", and rows of release
0.1.0 have none.

It is the payload ".manifest" of a result, which then lies in the family sha256(address of its key).
The key's own address has an entry of the kind "manifest", with a copy of the latest.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import operator
import os
import posix
import stat
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

from kernelcache._host.collector import collector_paused
from kernelcache._host.settings.config import setting, settings
from kernelcache._inputs import files
from kernelcache._inputs.files import digests, roots
from kernelcache._inputs.kinds import (
    ACCESS,
    DEFAULT,
    EXISTS,
    FILE,
    KINDS,
    LINK,
    PATHS,
    PROGRAM,
    STATUS,
    Input,
    Origin,
    state_now,
)
from kernelcache._model.errors import BadEntry
from kernelcache._model.key import to_json
from kernelcache._model.reason import Cause, Reason

_WORDS: dict[str, str] = {PROGRAM: "compiler", EXISTS: "file"}
_name_of = operator.itemgetter(0, 1)


class Manifest:
    """`untracked` says why the compile may have read more than is listed."""

    def __init__(self, inputs: Iterable[Input] = ()) -> None:
        listed = list(inputs)
        self.inputs: dict[tuple[str, str], Input] = dict(
            zip(map(_name_of, listed), listed, strict=True)
        )
        self.untracked: list[str] = []
        self.outputs = Outputs()
        # The modules whose code ran. Their folders are roots.
        self.modules: set[str] = set()
        # Programs and libraries whose own reads cannot be seen, and whether those are declared.
        self.unknown_programs: list[str] = []
        self.is_declared = False
        # Of a decoded manifest: its roots here, and its inputs as they are checked.
        self._roots: dict[str, str] = {}
        self._groups: list[_Group] | None = None
        self._earlier_places: list[Input] = []
        # Where two places have become one, a subject can have a second state.
        self._seconds: list[Input] = []

    def add(self, kind: str, subject: str, label: str = "", origin: str = "") -> str:
        """Notes the state that the subject has now, unless it was read before. Returns it."""
        if kind in PATHS and self.outputs.before:
            if kind != LINK and "/" in subject and self.outputs.holds(os.path.dirname(subject)):
                subject = os.path.realpath(subject)  # a link in its own folder may lead out of it
            if (kind, subject) not in self.inputs:
                if self.outputs.holds(subject, follow=kind != LINK):
                    self.outputs.asked.add(kind)
                    return ""
                if self.outputs.is_expected(subject):
                    self.outputs.noted_early.add((kind, subject))
        if (kind, subject) not in self.inputs:
            self._note(kind, subject, label, origin)
        return self.inputs[kind, subject].state

    def _note(self, kind: str, subject: str, label: str, origin: str = "") -> None:
        name = (os.path.basename(subject.rstrip("/")) or ".") if kind in PATHS else subject
        label = label or f"{_WORDS.get(kind, kind)} {name}"
        state, origin = KINDS[kind].read(subject), origin or _origin_of(kind, subject)
        self.inputs[kind, subject] = Input(str(kind), subject, state, label, origin)

    def add_left_behind(self, path: str) -> None:
        """For a path in a result. If the compile made it, a hit needs it to be as it is now."""
        if not (path and os.path.exists(path) and self.outputs.holds(path)):
            return
        inner = [f"{path}/{name}" for name, _ in files.below(path)] if os.path.isdir(path) else []
        for kind, subject in [(EXISTS, path), *((FILE, one) for one in inner or [path])]:
            self.inputs.pop((DEFAULT, subject), None)
            self._note(kind, subject, f"its output {os.path.basename(subject)}")

    def include(self, other: Manifest) -> None:
        new = other.inputs.copy()  # a hit may bring thousands, so they are not taken one by one
        with in_one_look():
            for name, found in list(new.items()) if self.outputs.before else ():
                # A default was made by the compile and still counts: see `settle`.
                may_be_output = found.kind in PATHS and found.kind != DEFAULT
                if may_be_output and self.outputs.holds(found.subject, follow=found.kind != LINK):
                    self.outputs.asked.add(found.kind)
                    del new[name]
        new.update(self.inputs)  # what was read first counts
        self.inputs.update(new)
        self.outputs.update(other.outputs.before, other.outputs.copied, other.outputs.extended)
        self.modules |= other.modules
        self.untracked += [why for why in other.untracked if why not in self.untracked]

    def settle(self) -> None:
        """After the compile. What it looked for in vain and then made is not an input.

        If it left such a file behind, the next compile would find it, so an edit to it counts.
        """
        for name, one in list(self.inputs.items()):
            if name in self.outputs.noted_early and self.outputs.holds(one.subject):
                del self.inputs[name]
            elif one.kind in (FILE, EXISTS) and not one.state and self.outputs.holds(one.subject):
                del self.inputs[name]
                if state := FILE.read(one.subject):
                    self.inputs[DEFAULT, one.subject] = one._replace(kind=str(DEFAULT), state=state)
        self._add_status_of_originals()
        if self.unknown_programs and not self.is_declared:
            self.untracked.append(
                f"it runs {self.unknown_programs[0]}, whose own reads cannot be seen "
                "(name them with kernelcache.depends_on)"
            )
        self.unknown_programs = []

    def _add_status_of_originals(self) -> None:
        """A copy takes its mode and times along. Which output is whose copy is not known."""
        asked = {ACCESS[os.X_OK] if kind == PROGRAM else kind for kind in self.outputs.asked}
        wanted = asked & {*STATUS.values(), *ACCESS.values()}
        for top in sorted(self.outputs.copied) if wanted else ():
            inner = [f"{top}/{name}" for name, _ in files.below(top)] if os.path.isdir(top) else []
            for kind, path in itertools.product(wanted, [top, *inner]):
                self.add(kind, path, f"the mode or time of {os.path.basename(path)}")

    def changes(self) -> Reason | None:
        """Which inputs are no longer as they were, if any."""
        groups = self._groups or _grouped(list(self.inputs.values()))
        listed = [one for group in groups for one in group.doubtful()]
        # Code may name a path outright, and then reads the same place after a move.
        earlier = [one for one in self._earlier_places if os.access(one.subject, os.R_OK)]
        changed = {
            one: now
            for one in (*listed, *earlier, *self._seconds)
            if (now := state_now(one)) != one.state and (now or one.kind != DEFAULT)
        }
        return _reason(changed) if changed else None

    def encode(self, places: Sequence[str] = ()) -> bytes:
        listed = sorted(self.inputs.values())
        placed = tuple({f"{place}/" for place in places if place.endswith("/.")})
        paths = (o.subject for o in listed if o.kind in PATHS and not o.subject.startswith(placed))
        named = roots.of_paths(paths, self.modules)
        return to_json({"roots": named, "places": places, "inputs": listed}).encode()

    @classmethod
    def decode(cls, data: bytes, places: Sequence[str] = ()) -> Manifest:
        """With each path where it would be in this process. Do not change it. Raises BadEntry."""
        manifest = _decoded(data, tuple(places))
        if any(roots.locate(name) != folder for name, folder in manifest._roots.items()):
            _decoded.cache_clear()
            return _decoded(data, tuple(places))
        return manifest

    @classmethod
    def _of(cls, fields: dict[str, Any], places: tuple[str, ...]) -> Manifest:
        then, earlier, listed = fields["roots"], fields.get("places", ()), inputs_in(fields)
        found = {name: roots.locate(name) for name in then}
        now = {name: found[name] or folder for name, folder in then.items()}
        if now == then and tuple(earlier) == places:
            manifest = cls(listed)
        else:
            (manifest := cls())._move(listed, zip(earlier, places, strict=True), then, now)
        manifest._roots, manifest._groups = found, _grouped(manifest.inputs.values())
        # So that a compile around this one, which includes these paths, finds their roots.
        manifest.modules = {n.partition(" ")[2] for n in then if n.startswith(roots.OF_MODULES)}
        return manifest

    def _move(
        self,
        listed: list[Input],
        places: Iterable[tuple[str, str]],
        then: dict[str, str],
        now: dict[str, str],
    ) -> None:
        moved: dict[str, dict[str, None]] = {}
        for earlier, place in places:
            moved.setdefault(earlier, {})[place] = None
        still = tuple(f"{a}/" for a, to in moved.items() if [*to] == [a] and a[-2:] == "/.")
        for one in listed:
            if one.subject.startswith(still):
                self._put(one)
                continue
            if moved and one.kind in PATHS and self._add_moved(one, moved):
                continue
            if now != then and one.kind in PATHS and (names := roots.holding(one.subject, then)):
                first, *others = (now[n] + one.subject[len(then[n]) :] for n in names)
                others = [*{*others, one.subject} - {first}]
                self._earlier_places += [one._replace(subject=path) for path in others]
                one = one._replace(subject=first)
            self._put(one)

    def _add_moved(self, one: Input, moved: dict[str, dict[str, None]]) -> bool:
        """False if it lies in none of the key's places."""
        folder, mark, _ = one.subject.partition("/./")
        earlier = f"{folder}/." if mark and one.subject not in moved else one.subject
        for place in moved.get(earlier, ()):
            subject = place + one.subject[len(earlier) :]
            origin = _origin_of(one.kind, subject) if one.origin == Origin.PACKAGE else one.origin
            self._put(Input(one.kind, subject, one.state, one.label, origin))
        return earlier in moved

    def _put(self, one: Input) -> None:
        if self.inputs.setdefault(one[:2], one).state != one.state:
            self._seconds.append(one)


# The observer adds itself when it is imported. Before that, no compile is being observed.
on_report: list[Callable[[Manifest], None]] = []


def report(manifest: Manifest) -> None:
    """Makes these inputs count for any compile around this one."""
    for tell in on_report:
        tell(manifest)


def inputs_in(fields: dict[str, Any]) -> list[Input]:
    """Those of a stored manifest, with their paths as they were."""
    rows = fields["inputs"]
    if rows and len(rows[0]) == 4:  # before release 0.2.0, only the label told the origin
        words = ("toolchain file ", "compiler ")
        rows = [
            [*row, Origin.TOOLCHAIN if row[3].startswith(words) else _origin_of(*row[:2])]
            for row in rows
        ]
    return list(map(Input._make, rows))


@functools.lru_cache(maxsize=8)  # a library's kernels mostly read the same headers
def _decoded(data: bytes, places: tuple[str, ...]) -> Manifest:
    try:
        with collector_paused():
            return Manifest._of(json.loads(data), places)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise BadEntry("its manifest does not parse") from None


def _origin_of(kind: str, subject: str) -> str:
    if kind == PROGRAM:
        return Origin.TOOLCHAIN
    return Origin.PACKAGE if kind in PATHS and "-packages/" in subject else Origin.PROJECT


def _reason(changed: dict[Input, str]) -> Reason | None:
    from kernelcache._inputs import absent

    toolchain = absent.of_toolchain([one for one, now in changed.items() if not now])
    for one in toolchain:
        del changed[one]
    old: dict[str, str] = {}
    new: dict[str, str] = {}
    for one, now in changed.items():
        if one.label not in old:
            old[one.label], new[one.label] = one.state, now
    rest = Reason.between(*({n: s for n, s in side.items() if s} for side in (old, new)))
    if toolchain and not settings().trust_toolchain:
        return Reason(Cause.NO_TOOLCHAIN, toolchain[0].label, rest.changes if rest else ())
    return rest


class _Group:
    """Inputs that are checked together. A manifest may list thousands of files."""

    def __init__(self, inputs: list[Input]) -> None:
        self._inputs = inputs
        self._are_files = inputs[0].kind == FILE
        present = sorted(one for one in inputs if one.state)
        self._paths = tuple(one.subject for one in present)
        self._digests = tuple(one.state for one in present)
        self._absent = [one.subject for one in inputs if not one.state]

    @collector_paused()
    def doubtful(self) -> list[Input]:
        """Those that must be looked at one by one."""
        could_match = self._are_files and not files.has_any(self._absent)
        return [] if could_match and digests.all_match(self._paths, self._digests) else self._inputs


def _grouped(inputs: Iterable[Input]) -> list[_Group]:
    """Files go by origin, so that an edit or an absent toolchain leaves the other groups whole."""
    lists: dict[str, list[Input]] = {"": []}
    for one in inputs:
        lists.setdefault(one.origin if one.kind == FILE else "", []).append(one)
    return [_Group(group) for group in lists.values() if group]


class Outputs:
    """The files and folders that a compile makes itself. What it reads back from them is no input.

    We hear of a write before it happens, and it may fail or be skipped. So what lay at the path
    before stays an input until it has been replaced.
    """

    def __init__(self) -> None:
        # Real path -> the state of what lay there, or "" if nothing that counts did.
        self.before: dict[str, str] = {}
        # The kind and the subject of each input that was noted while its write was still to come.
        self.noted_early: set[tuple[str, str]] = set()
        # The paths whose status an output may have taken, and the kinds of input asked of outputs.
        self.copied: set[str] = set()
        self.asked: set[str] = set()
        # The real paths that it may have written to without replacing them.
        self.extended: set[str] = set()

    def expect(self, path: str) -> None:
        """A folder that is there already keeps its files, so it never becomes an output."""
        path = os.path.realpath(path)
        if not self.holds(path) and not posix.access(f"{path}/", os.F_OK):
            self.before[path] = _written(path)

    def add(self, path: str) -> None:
        """For what has been made already."""
        self.before[os.path.realpath(path)] = ""

    def update(
        self, before: dict[str, str], copied: Iterable[str], extended: Iterable[str]
    ) -> None:
        self.before |= before | self.before
        self.copied.update(copied)
        self.extended.update(extended)

    def remaining(self) -> dict[str, int]:
        """What it has written to that is still there, each with its type, such as `S_IFREG`."""
        found = {}
        for path in (*self.before, *self.extended):
            with contextlib.suppress(OSError):
                found[path] = stat.S_IFMT(posix.stat(path).st_mode)
        return {path: kind for path, kind in found.items() if kind != stat.S_IFCHR}

    def is_expected(self, path: str) -> bool:
        return bool(self.before) and _real(path) in self.before

    def holds(self, path: str, *, follow: bool = True) -> bool:
        """Without `follow`, a link is judged by where it lies, and not by where it leads."""
        if not self.before:
            return False
        folder, name = (path, "") if follow else os.path.split(path)
        path = f"{_real(folder)}/{name}".rstrip("/")
        while path:
            if (state := self.before.get(path)) == "" or (state and state != _written(path)):
                return True
            path = path.rpartition("/")[0]
        return False


# Within `in_one_look`: the paths that were found to have no link in them.
_without_links: ContextVar[set[str] | None] = ContextVar("without_links", default=None)


def in_one_look() -> AbstractContextManager[None]:
    """For a block that changes no file, and asks about thousands of paths in a few folders."""
    return setting(_without_links, set())


def _real(path: str) -> str:
    """`realpath`, whose every step passes through the observer. Most paths have no link."""
    if path.startswith("/") and ".." not in path and not path.startswith("//"):
        known, asked = _without_links.get(), []
        plain = above = os.path.normpath(path)
        while above and above not in (known or ()):
            if _is_link(above):
                return os.path.realpath(path)
            asked.append(above)
            above = above.rpartition("/")[0]
        if known is not None:
            known.update(asked)
        return plain
    return os.path.realpath(path)


def _is_link(path: str) -> bool:
    try:
        return stat.S_ISLNK(posix.lstat(path).st_mode)
    except (OSError, ValueError):
        return False


def _written(path: str) -> str:
    """Changes when the file is written or replaced."""
    state = files.state(path)
    return f"{state.inode} {state.size} {state.mtime}" if state else ""
