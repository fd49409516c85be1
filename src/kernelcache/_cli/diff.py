"""`diff`: what changed between two entries, and what that did to their kernels."""

from __future__ import annotations

import itertools
import re
from typing import Any

import click

from kernelcache._cli import output, show
from kernelcache._model import explain
from kernelcache._reports.entries import folder
from kernelcache._reports.entries.catalogue import Catalogue
from kernelcache._reports.kernels import cubins, details
from kernelcache._reports.kernels.contents import STAGES
from kernelcache._reports.kernels.differences import (
    Pair,
    changed_figures,
    inputs_of,
    name_of,
    paired,
    patch_of,
    previous,
)


@click.command()
@click.argument("first", metavar="NAME|KEY")
@click.argument("second", metavar="[NAME|KEY]", required=False)
@show.stage_options("Also compare")
@output.json_option
def diff(first: str, second: str | None, as_json: bool, **asked: bool) -> None:
    """Show how two entries differ: their inputs, the likeliest cause first, and their resources.

    One NAME or KEY is compared with the version before it for the same arguments.

    The JSON is a list of `name`, `old` and `new`, with `kernel` for a resource and `diff` for a
    stage.
    """
    catalogue = Catalogue()
    if second is None:
        latest = catalogue.open(first)
        latest = catalogue.followed(latest) or latest
        entries = [previous(latest, catalogue), latest]
    else:
        entries = [catalogue.open(first), catalogue.open(second)]
    keys = tuple(entry.header.address.digest[: folder.SHORT_KEY] for entry in entries)
    old, new = inputs_of(entries, catalogue)
    # A reason leaves out what follows from its causes. Here that comes last.
    names = dict.fromkeys(explain.differences(old, new))
    names |= dict.fromkeys(name for name in sorted(old | new) if old.get(name) != new.get(name))
    contents = [details.contents_behind(entry, catalogue) for entry in entries]
    pairs = list(paired(*map(details.kernels_of, contents)))
    patches = {name: patch_of(contents, name, keys) for name in STAGES if asked[name]}
    if as_json:
        rows: list[dict[str, Any]] = [
            {"name": n, "old": old.get(n), "new": new.get(n)} for n in names
        ]
        rows += itertools.chain.from_iterable(map(changed_figures, pairs))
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


def _resources_row(pair: Pair) -> tuple[str, output.Cell]:
    (old, new), name = pair, output.cut(name_of(pair), details.MAX_NAME)
    if old is None or new is None:
        return name, f"new: {cubins.in_words(new)}" if new else "gone"
    said = [
        f"{one['name']} {one['old']} → {cubins.spelled(one['name'], one['new'])}"
        for one in changed_figures(pair)
    ]
    style = "red" if new.spills > old.spills else ""
    return name, (", ".join(said) or f"unchanged: {cubins.in_words(new)}", style)
