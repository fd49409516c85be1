"""All that `show` tells of one entry."""

from __future__ import annotations

import json
import re
from typing import Any

from kernelcache._engine import reasons
from kernelcache._engine.compile import MANIFEST
from kernelcache._inputs.kinds import VALUE, Input
from kernelcache._inputs.manifest import inputs_in
from kernelcache._model.entry import Entry, Header
from kernelcache._model.errors import BadEntry, cause
from kernelcache._reports import terminal
from kernelcache._reports.entries import folder
from kernelcache._reports.entries.catalogue import Catalogue
from kernelcache._reports.entries.rows import Row
from kernelcache._reports.failure import Failure
from kernelcache._reports.kernels import tunings
from kernelcache._reports.kernels.contents import PROBLEMS, STAGES, Contents, Stage, contents_of
from kernelcache._reports.kernels.cubins import Resources
from kernelcache._reports.kernels.tools import Absent
from kernelcache._reports.kernels.tunings import Ranked
from kernelcache._store.local import extract

# A template's or a CuTe kernel's symbol spells out all of its types.
MAX_NAME = 60


def label(header: Header) -> str:
    return f"{header.op} ({header.address.digest[: folder.SHORT_KEY]})"


def sources_of(entry: Entry, catalogue: Catalogue) -> dict[str, str] | None:
    digest = entry.header.inputs.get("sources")
    return reasons.stored_sources(catalogue.stored(entry).tier.get, digest) if digest else None


def contents_behind(entry: Entry, catalogue: Catalogue) -> Contents:
    try:
        entry, note = tunings.kernel_entry(entry, catalogue)
        terminal.note(note)
    except PROBLEMS:
        pass  # `show` tells of it with the candidates
    return contents_of(entry, catalogue)


def kernels_of(contents: Contents) -> list[Resources]:
    """The rest of an entry is worth seeing without them."""
    try:
        return contents.kernels()
    except PROBLEMS as problem:
        terminal.note(f"No resources for {label(contents.header)}: {problem}")
        return []


def stage_of(contents: Contents, name: str) -> Stage:
    try:
        if tunings.is_tuning(contents.entry):
            raise Absent("its winner's kernel is not in the cache. Run the program to compile it.")
        stage = contents.stage(name)
    except PROBLEMS as problem:
        raise Failure(f"no {name.upper()} for {label(contents.header)}: {problem}") from None
    terminal.note(stage.note)
    return stage


def candidates_behind(entry: Entry, catalogue: Catalogue) -> list[Ranked]:
    entry = catalogue.followed(entry) or entry
    try:
        found = tunings.candidates_of(entry) if tunings.is_tuning(entry) else []
        return tunings.with_kernels(found, catalogue)
    except PROBLEMS as problem:
        terminal.note(f"No candidates for {label(entry.header)}: {problem}")
        return []


def sections(entry: Entry, catalogue: Catalogue) -> dict[str, dict[str, Any]]:
    sources = sources_of(entry, catalogue) or {}
    parts, notes = entry.header.parts, entry.header.notes
    return {"parts": parts, "notes": notes, "sources": sources, "payloads": entry.sizes()}


def _read_by(entry: Entry) -> list[Input]:
    """What its compile was seen to read, at the paths of that time."""
    try:
        listed = inputs_in(json.loads(entry.payload(MANIFEST))) if MANIFEST in entry else []
        return [one for one in listed if one.kind != VALUE]
    except (BadEntry, ValueError, KeyError, TypeError):
        terminal.note(f"The list of what {label(entry.header)} read is damaged.")
        return []


def read_in_all(entry: Entry, catalogue: Catalogue) -> list[Input]:
    """What a trace read is kept with the shortcut that leads to its kernel."""
    shortcut = catalogue.shortcut_to(entry)
    return list(dict.fromkeys(_read_by(entry) + (_read_by(shortcut) if shortcut else [])))


def as_dict(entry: Entry, contents: Contents, catalogue: Catalogue) -> dict[str, Any]:
    stored, target = catalogue.stored(entry), entry.header.points_to
    return {
        **Row.of(stored, entry.header)._asdict(),
        "path": stored.tier.path_of(stored.address),
        "points_to": target.digest if target else None,
        **sections(entry, catalogue),
        "read": [
            {"kind": one.kind, "name": one.subject, "state": one.state}
            for one in read_in_all(entry, catalogue)
        ],
        "kernels": [kernel._asdict() for kernel in kernels_of(contents)],
        "candidates": [one.as_dict() for one in candidates_behind(entry, catalogue)],
    }


def write_files(contents: Contents, place: str) -> list[str]:
    """Its files under their own names, then the cubins and stages that are not among those."""
    stem = re.sub(r"[^\w.-]+", "_", contents.header.op)[-MAX_NAME:].lstrip(".-") or "kernel"
    made: dict[str, bytes] = {}
    for name in ("cubin", *STAGES):
        try:
            if name == "cubin":
                many = len(contents.cubins) > 1
                for index, cubin in enumerate(contents.cubins, 1):
                    made[f"{stem}{f'.{index}' * many}.cubin"] = cubin
            else:
                stage = contents.stage(name)
                made[f"{stem}.{stage.language}"] = stage.text.encode()
                terminal.note(stage.note)
        except PROBLEMS as problem:
            terminal.note(f"No {name.upper()}: {problem}")
    try:
        files = dict(contents.files)
        for name, data in made.items():
            suffix = "." + name.rpartition(".")[2]
            if not any(own.endswith(suffix) and data == held for own, held in files.items()):
                files.setdefault(name, data)
        for name, held in files.items():
            extract.write(place or ".", name, held)
    except (BadEntry, OSError, ValueError) as error:
        why = cause(error) if isinstance(error, OSError) else error
        raise Failure(f"cannot extract it to {place}: {why}.") from None
    return [f"{place.rstrip('/') if place else '.'}/{name}" for name in files]
