"""What differs between two entries: their inputs, their kernels' resources and their stages."""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Iterator
from typing import Any

from kernelcache._engine.compile import MANIFEST
from kernelcache._inputs.manifest import inputs_in
from kernelcache._model.entry import Entry, Header
from kernelcache._model.key import ARGUMENT, digest
from kernelcache._model.reason import TUNING
from kernelcache._reports.entries import folder
from kernelcache._reports.entries.catalogue import Catalogue
from kernelcache._reports.failure import Failure
from kernelcache._reports.kernels import changes, details, tunings
from kernelcache._reports.kernels.contents import PROBLEMS, Contents
from kernelcache._reports.kernels.cubins import FIGURES, Resources

Pair = tuple[Resources | None, Resources | None]
# The part of a Triton key that holds num_warps and the like.
_OPTIONS = "code of the options"


def _call(header: Header, *, with_fields: bool) -> dict[str, str]:
    """An edit to `__init__` changes the fields of a kernel object, but not the call."""
    return {
        name: value
        for name, value in header.inputs.items()
        if name.startswith(ARGUMENT) or name in ("target", "GPU model")
        if with_fields or not name.startswith(f"{ARGUMENT}self.")
    }


def _is_candidate(entry: Entry, catalogue: Catalogue) -> bool:
    """A tuning is stored after its candidates."""
    header, used = entry.header, catalogue.stored(entry).used
    later = itertools.takewhile(lambda one: one[0].used >= used, catalogue.newest_first())
    for stored, other in later:
        if other.op == TUNING + header.op and (tuning := catalogue.entry_at(stored.address)):
            with contextlib.suppress(*PROBLEMS):
                if header.address.digest in [one.entry for one in tunings.candidates_of(tuning)]:
                    return True
    return False


def previous(entry: Entry, catalogue: Catalogue) -> Entry:
    header = entry.header
    # Another candidate of the same tuning is no earlier version.
    fixed = [_OPTIONS] if _is_candidate(entry, catalogue) else []
    for with_fields in (True, False):
        call = _call(header, with_fields=with_fields)
        for other in catalogue.before(entry):
            if (
                _call(other, with_fields=with_fields) == call
                and all(other.parts.get(name) == header.parts.get(name) for name in fixed)
                and (found := catalogue.entry_at(other.address))
            ):
                return found
    lines = [f"{details.label(header)} has no earlier version for the same arguments."]
    for other in itertools.islice(catalogue.before(entry), 1):
        keys = " ".join(one.address.digest[: folder.SHORT_KEY] for one in (other, header))
        lines.append(f"For the entry before it, use `kernelcache diff {keys}`.")
    raise Failure(*lines)


def inputs_of(entries: list[Entry], catalogue: Catalogue) -> list[dict[str, str]]:
    """The key's, the sources behind it, what the compile read, and what a tuning chose."""
    found = [{"function": entry.header.op, **entry.header.inputs} for entry in entries]
    sources = [details.sources_of(entry, catalogue) for entry in entries]
    for inputs, entry, listed in zip(found, entries, sources, strict=True):
        inputs |= listed if listed and None not in sources else {}
        with contextlib.suppress(*PROBLEMS, LookupError, TypeError, RecursionError):
            if tunings.is_tuning(entry):
                winners = (one.config for one in tunings.candidates_of(entry) if one.is_winner)
                inputs["winner"] = next(winners, "none")
            if MANIFEST in entry:
                inputs |= _read_by(entry)
    return found


def _read_by(entry: Entry) -> dict[str, str]:
    """By label, since paths move. Files of one name count together."""
    states: dict[str, list[str]] = {}
    for one in inputs_in(json.loads(entry.payload(MANIFEST))):
        if one.state:
            states.setdefault(str(one.label), []).append(str(one.state))
    return {
        label: same[0][:32] if len(same) == 1 else digest(" ".join(sorted(same)))[:32]
        for label, same in states.items()
    }


def paired(old: list[Resources], new: list[Resources]) -> Iterator[Pair]:
    """By name, and the rest in order, since a symbol may spell out the arguments."""
    earlier, later = list(old), []
    for kernel in new:
        if alike := next((one for one in earlier if one[:2] == kernel[:2]), None):
            earlier.remove(alike)
            yield alike, kernel
        else:
            later.append(kernel)
    yield from itertools.zip_longest(earlier, later)


def name_of(pair: Pair) -> str:
    return next(kernel.kernel for kernel in reversed(pair) if kernel)


def changed_figures(pair: Pair) -> Iterator[dict[str, Any]]:
    for figure in FIGURES:
        old, new = (getattr(kernel, figure, None) for kernel in pair)
        if old != new:
            yield {"name": figure, "old": old, "new": new, "kernel": name_of(pair)}


def patch_of(contents: list[Contents], name: str, keys: tuple[str, ...]) -> str:
    old, new = (details.stage_of(one, name) for one in contents)
    return changes.unified(old.text, new.text, new.language, (keys[0], keys[1]))
