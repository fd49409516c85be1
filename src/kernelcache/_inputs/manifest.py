"""A manifest: the inputs that one compile was seen to read, each with the state that it had.

    manifest = JSON {"roots": {name: folder}, "files": digest, "inputs": [input, ...]}
    input    = [kind, subject, state, label]

`roots` says where each named folder was, so that a path can be found again after a move.
`files` is one digest of all the files, which a memo can answer without reading them.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from typing import NamedTuple

from kernelcache._base import explain
from kernelcache._base.errors import BadEntry
from kernelcache._base.key import to_json
from kernelcache._inputs import digests, files, roots, states
from kernelcache._inputs.states import DEFAULT, EXISTS, FILE, PATHS, PROGRAM

_WORDS = {PROGRAM: "compiler", EXISTS: "file"}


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
        # The files and folders that the compile made itself, by absolute path.
        self.made: set[str] = set()
        # The modules whose code ran. Their folders are roots.
        self.modules: set[str] = set()
        # Programs whose own reads cannot be seen, and whether the user has declared those.
        self.unknown_programs: list[str] = []
        self.is_declared = False
        self._files = ""
        self._earlier_places: list[Input] = []

    def add(self, kind: str, subject: str, label: str = "") -> None:
        """Notes the state that the subject has now, unless it was read before."""
        if kind in PATHS and "/" in subject and self.has_made(os.path.dirname(subject)):
            subject = os.path.realpath(subject)  # a link in its own folder may lead out of it
        if (kind, subject) not in self.inputs and not (kind in PATHS and self.has_made(subject)):
            word = _WORDS.get(kind, kind)
            label = label or f"{word} {os.path.basename(subject.rstrip('/')) or '.'}"
            self.inputs[kind, subject] = Input(kind, subject, states.OF[kind](subject), label)

    def note_made(self, path: str) -> None:
        self.made.add(os.path.realpath(path))

    def has_made(self, path: str) -> bool:
        path = os.path.realpath(path) if self.made else ""
        while path and path not in self.made:
            path = path.rpartition("/")[0]
        return bool(path)

    def include(self, other: Manifest) -> None:
        for name, found in list(other.inputs.items()):
            if not (found.kind in PATHS and self.has_made(found.subject)):
                self.inputs.setdefault(name, found)
        self.made |= other.made
        self.modules |= other.modules
        self.untracked += [why for why in other.untracked if why not in self.untracked]

    def settle(self) -> None:
        """After the compile. What it looked for in vain and then made is not an input.

        If it left such a file behind, the next compile would find it, so an edit to it counts.
        """
        for name, one in list(self.inputs.items()):
            if one.kind in (FILE, EXISTS) and not one.state and self.has_made(one.subject):
                del self.inputs[name]
                if state := states.OF[FILE](one.subject):
                    self.inputs[DEFAULT, one.subject] = one._replace(kind=DEFAULT, state=state)
        if self.unknown_programs and not self.is_declared:
            self.untracked.append(
                f"it starts {self.unknown_programs[0]}, whose own reads cannot be seen "
                "(name them with kernelcache.depends_on)"
            )
        self.unknown_programs = []

    def changes(self) -> str:
        """Which inputs are no longer as they were, in the words of a reason."""
        listed = list(self.inputs.values())
        if self._files and self._files == _files_digest(listed):
            listed = [one for one in listed if one.kind != FILE]
        # Code may name a path outright, and then reads the same place after a move.
        earlier = [one for one in self._earlier_places if os.access(one.subject, os.R_OK)]
        old: dict[str, str] = {}
        new: dict[str, str] = {}
        for one in (*listed, *earlier):
            now = states.OF[one.kind](one.subject)
            if now != one.state and (now or one.kind != DEFAULT) and one.label not in old:
                old[one.label], new[one.label] = one.state, now
        return explain.explain(*({n: s for n, s in side.items() if s} for side in (old, new)))

    def encode(self) -> bytes:
        listed = sorted(self.inputs.values())
        named = roots.of_paths((one.subject for one in listed if one.kind in PATHS), self.modules)
        return to_json({"roots": named, "files": _files_digest(listed), "inputs": listed}).encode()

    @classmethod
    def decode(cls, data: bytes) -> Manifest:
        """With each path where it would be in this process. Raises BadEntry."""
        manifest = cls()
        try:
            fields = json.loads(data)
            then, manifest._files = fields["roots"], fields["files"]
            now = {name: roots.locate(name) or folder for name, folder in then.items()}
            for one in map(Input._make, fields["inputs"]):
                if (
                    now != then
                    and one.kind in PATHS
                    and (names := roots.holding(one.subject, then))
                ):
                    first, *others = (now[n] + one.subject[len(then[n]) :] for n in names)
                    others = [*{*others, one.subject} - {first}]
                    manifest._earlier_places += [one._replace(subject=path) for path in others]
                    one = one._replace(subject=first)
                manifest.inputs[one.kind, one.subject] = one
            if not {kind for kind, _ in manifest.inputs} <= states.OF.keys():
                raise BadEntry("its manifest is of a later release")
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise BadEntry("its manifest does not parse") from None
        return manifest


def _files_digest(inputs: Iterable[Input]) -> str:
    paths = enumerate(one.subject for one in inputs if one.kind == FILE)
    found = [(str(index), path, at) for index, path in paths if (at := files.signature(path))]
    return digests.of_listing(found)
