"""A manifest: the inputs that one compile was seen to read, each with the state that it had.

    manifest = JSON {"roots": {name: folder}, "places": [...], "inputs": [...]}
    input    = [kind, subject, state, label]

`roots` says where each named folder was, so that a path can be found again after a move.
`places` are the key's. A path with `/./` in it counts from the one that ends there, and no root.
"""

from __future__ import annotations

import functools
import json
import operator
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from kernelcache._host.collector import collector_paused
from kernelcache._host.settings.config import settings
from kernelcache._inputs import absent, files, kinds
from kernelcache._inputs.file_groups import FileGroup, grouped
from kernelcache._inputs.files import roots
from kernelcache._inputs.kinds import DEFAULT, EXISTS, FILE, PATHS, PROGRAM
from kernelcache._inputs.outputs import Outputs
from kernelcache._model.errors import BadEntry
from kernelcache._model.key import to_json
from kernelcache._model.reason import Cause, Reason

_WORDS = {PROGRAM: "compiler", EXISTS: "file"}
_name_of = operator.itemgetter(0, 1)


class Input(NamedTuple):
    kind: str
    subject: str
    state: str
    label: str  # its name in a reason


class Manifest:
    """`untracked` says why the compile may have read more than is listed."""

    def __init__(self) -> None:
        self.inputs: dict[tuple[str, str], Input] = {}
        self.untracked: list[str] = []
        self.outputs = Outputs()
        # The modules whose code ran. Their folders are roots.
        self.modules: set[str] = set()
        # Programs whose own reads cannot be seen, and whether the user has declared those.
        self.unknown_programs: list[str] = []
        self.is_declared = False
        # Of a decoded manifest: its roots here, and its inputs as they are checked.
        self._roots: dict[str, str] = {}
        self._checked: tuple[list[FileGroup], list[Input]] | None = None
        self._earlier_places: list[Input] = []
        # Where two places have become one, a subject can have a second state.
        self._seconds: list[Input] = []

    def add(self, kind: str, subject: str, label: str = "") -> None:
        """Notes the state that the subject has now, unless it was read before."""
        if kind in PATHS and "/" in subject and self.outputs.holds(os.path.dirname(subject)):
            subject = os.path.realpath(subject)  # a link in its own folder may lead out of it
        if (kind, subject) not in self.inputs and not (
            kind in PATHS and self.outputs.holds(subject)
        ):
            if kind in PATHS and self.outputs.is_expected(subject):
                self.outputs.noted_early.add((kind, subject))
            word = _WORDS.get(kind, kind)
            label = label or f"{word} {os.path.basename(subject.rstrip('/')) or '.'}"
            self.inputs[kind, subject] = Input(kind, subject, kinds.OF[kind](subject), label)

    def add_left_behind(self, path: str) -> None:
        """For a path in a result. If the compile made it, a hit needs it to be as it is now."""
        if not (path and os.path.exists(path) and self.outputs.holds(path)):
            return
        inner = [f"{path}/{name}" for name, _ in files.below(path)] if os.path.isdir(path) else []
        for kind, subject in [(EXISTS, path), *((FILE, one) for one in inner or [path])]:
            label = f"its output {os.path.basename(subject)}"
            self.inputs.pop((DEFAULT, subject), None)
            self.inputs[kind, subject] = Input(kind, subject, kinds.OF[kind](subject), label)

    def include(self, other: Manifest) -> None:
        for name, found in list(other.inputs.items()):
            # A default was made by the compile and still counts: see `settle`.
            may_be_output = self.outputs.before and found.kind in PATHS and found.kind != DEFAULT
            if not (may_be_output and self.outputs.holds(found.subject)):
                self.inputs.setdefault(name, found)
        self.outputs.update(other.outputs.before)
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
                if state := kinds.OF[FILE](one.subject):
                    self.inputs[DEFAULT, one.subject] = one._replace(kind=DEFAULT, state=state)
        for path in sorted(self.outputs.optional):
            if not os.access(path, os.F_OK):
                label = f"file {os.path.basename(path)}"
                self.inputs.setdefault((FILE, path), Input(FILE, path, "", label))
        if self.unknown_programs and not self.is_declared:
            self.untracked.append(
                f"it starts {self.unknown_programs[0]}, whose own reads cannot be seen "
                "(name them with kernelcache.depends_on)"
            )
        self.unknown_programs = []

    def changes(self) -> Reason | None:
        """Which inputs are no longer as they were, if any."""
        groups, others = self._checked or grouped(list(self.inputs.values()))
        listed = others + [one for g in groups if not g.is_unchanged() for one in g.inputs]
        # Code may name a path outright, and then reads the same place after a move.
        earlier = [one for one in self._earlier_places if os.access(one.subject, os.R_OK)]
        changed = {
            one: now
            for one in (*listed, *earlier, *self._seconds)
            if (now := kinds.OF[one.kind](one.subject)) != one.state
            and (now or one.kind != DEFAULT)
        }
        toolchain = absent.of_toolchain([one for one, now in changed.items() if not now])
        old: dict[str, str] = {}
        new: dict[str, str] = {}
        for one in toolchain:
            del changed[one]
        for one, now in changed.items():
            if one.label not in old:
                old[one.label], new[one.label] = one.state, now
        rest = Reason.between(*({n: s for n, s in side.items() if s} for side in (old, new)))
        if toolchain and not settings().trust_toolchain:
            return Reason(Cause.NO_TOOLCHAIN, toolchain[0].label, rest.changes if rest else ())
        return rest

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

    def _read(self, fields: dict[str, Any], places: tuple[str, ...]) -> None:
        then, earlier = fields["roots"], fields.get("places", ())
        self._roots = {name: roots.locate(name) for name in then}
        now = {name: self._roots[name] or folder for name, folder in then.items()}
        listed = list(map(Input._make, fields["inputs"]))
        if now == then and tuple(earlier) == places:
            self.inputs = dict(zip(map(_name_of, listed), listed, strict=True))
        else:
            self._move(listed, zip(earlier, places, strict=True), then, now)
        self._checked = grouped(self.inputs.values())
        if not {one.kind for one in self._checked[1]} <= kinds.OF.keys():
            raise BadEntry("its manifest is of a later release")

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
            self._put(Input(one.kind, place + one.subject[len(earlier) :], one.state, one.label))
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


@functools.lru_cache(maxsize=8)  # a library's kernels mostly read the same headers
def _decoded(data: bytes, places: tuple[str, ...]) -> Manifest:
    manifest = Manifest()
    try:
        with collector_paused():
            manifest._read(json.loads(data), places)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise BadEntry("its manifest does not parse") from None
    return manifest
