"""`diff`: what changed between two entries, and what that did to their kernels."""

from __future__ import annotations

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import click

from kernelcache._cli import folder, output, show
from kernelcache._cli.catalogue import Catalogue
from kernelcache._cli.kernels import changes, cubins, tunings
from kernelcache._cli.kernels.contents import PROBLEMS, STAGES, Contents
from kernelcache._cli.kernels.cubins import FIGURES, Kernel
from kernelcache._engine.artifact import MANIFEST
from kernelcache._model import explain
from kernelcache._model.entry import Entry, Header
from kernelcache._model.key import ARGUMENT, digest
from kernelcache._model.spent import TUNING

_Pair = tuple[Kernel | None, Kernel | None]
# The part of a Triton key that holds num_warps and the like.
_OPTIONS = "code of the options"


@click.command()
@click.argument("first", metavar="NAME|KEY")
@click.argument("second", metavar="[NAME|KEY]", required=False)
@show.stage_options("Also compare")
@output.json_option
def diff(first: str, second: str | None, as_json: bool, **asked: bool) -> None:
    """Show how two entries differ: their inputs, the likeliest cause first, and their resources.

    One NAME or KEY is compared with the version before it for the same arguments.
    """
    catalogue = Catalogue()
    if second is None:
        latest = catalogue.open(first)
        latest = catalogue.followed(latest) or latest
        entries = [_previous(latest, catalogue), latest]
    else:
        entries = [catalogue.open(first), catalogue.open(second)]
    keys = tuple(entry.header.address.digest[: folder.SHORT_KEY] for entry in entries)
    old, new = _inputs(entries, catalogue)
    # A reason leaves out what follows from its causes. Here that comes last.
    names = dict.fromkeys(explain.differences(old, new))
    names |= dict.fromkeys(name for name in sorted(old | new) if old.get(name) != new.get(name))
    contents = [show.contents_behind(entry, catalogue) for entry in entries]
    pairs = list(_paired(*map(show.kernels_of, contents)))
    patches = {name: _patch(contents, name, keys) for name in STAGES if asked[name]}
    if as_json:
        rows: list[dict[str, Any]] = [
            {"name": n, "old": old.get(n), "new": new.get(n)} for n in names
        ]
        rows += itertools.chain.from_iterable(map(_changed_figures, pairs))
        rows += (
            {"name": n, "old": keys[0], "new": keys[1], "diff": t} for n, t in patches.items() if t
        )
        output.print_json_list(rows)
        return
    if names:
        output.line((explain.explain(old, new), "bold"))
        output.line()
        cells = [(n, (_shown(old, n), "red"), (_shown(new, n), "green")) for n in names]
        output.table(("", *keys), cells)
    elif entries[0].header.address == entries[1].header.address:
        output.line("No difference: they are the same entry.")
    else:
        output.line("Their parts are the same, but they belong to different functions.")
    if pairs:
        output.heading("Resources")
        output.table((), list(map(_resources_row, pairs)))
    for name, patch in patches.items():
        output.line()
        output.code(patch or f"The {name.upper()} is the same.", "diff")


def _shown(inputs: dict[str, str], name: str) -> str:
    return re.sub("^([0-9a-f]{16})[0-9a-f]{48}$", r"\1", inputs.get(name, "absent"))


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


def _previous(entry: Entry, catalogue: Catalogue) -> Entry:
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
    lines = [f"{show.label(header)} has no earlier version for the same arguments."]
    for other in itertools.islice(catalogue.before(entry), 1):
        keys = " ".join(one.address.digest[: folder.SHORT_KEY] for one in (other, header))
        lines.append(f"For the entry before it, use `kernelcache diff {keys}`.")
    raise output.Failure(*lines)


def _inputs(entries: list[Entry], catalogue: Catalogue) -> list[dict[str, str]]:
    """The key's, the sources behind it, what the compile read, and what a tuning chose."""
    found = [{"function": entry.header.op, **entry.header.inputs} for entry in entries]
    sources = [show.sources_of(entry, catalogue) for entry in entries]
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
    for _, _, state, label in json.loads(entry.payload(MANIFEST))["inputs"]:
        if state:
            states.setdefault(str(label), []).append(str(state))
    return {
        label: same[0][:32] if len(same) == 1 else digest(" ".join(sorted(same)))[:32]
        for label, same in states.items()
    }


def _paired(old: list[Kernel], new: list[Kernel]) -> Iterator[_Pair]:
    """By name, and the rest in order, since a symbol may spell out the arguments."""
    earlier, later = list(old), []
    for kernel in new:
        if alike := next((one for one in earlier if one[:2] == kernel[:2]), None):
            earlier.remove(alike)
            yield alike, kernel
        else:
            later.append(kernel)
    yield from itertools.zip_longest(earlier, later)


def _name(pair: _Pair) -> str:
    return next(kernel.kernel for kernel in reversed(pair) if kernel)


def _changed_figures(pair: _Pair) -> Iterator[dict[str, Any]]:
    for figure in FIGURES:
        old, new = (getattr(kernel, figure, None) for kernel in pair)
        if old != new:
            yield {"name": figure, "old": old, "new": new, "kernel": _name(pair)}


def _resources_row(pair: _Pair) -> tuple[str, output.Cell]:
    (old, new), name = pair, output.cut(_name(pair), show.MAX_NAME)
    if old is None or new is None:
        return name, f"new: {cubins.in_words(new)}" if new else "gone"
    said = [
        f"{one['name']} {one['old']} → {cubins.spelled(one['name'], one['new'])}"
        for one in _changed_figures(pair)
    ]
    style = "red" if new.spills > old.spills else ""
    return name, (", ".join(said) or f"unchanged: {cubins.in_words(new)}", style)


def _patch(contents: list[Contents], name: str, keys: tuple[str, ...]) -> str:
    old, new = (show.stage_of(one, name) for one in contents)
    return changes.unified(old.text, new.text, new.language, (keys[0], keys[1]))
