"""The report's resources and tunings."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator

from kernelcache._model.entry import RESULT, Entry, Header
from kernelcache._model.key import arguments_in
from kernelcache._reports.entries import folder, tiers
from kernelcache._reports.entries.catalogue import Catalogue
from kernelcache._reports.kernels import cubins, tunings
from kernelcache._reports.kernels.contents import PROBLEMS, contents_of
from kernelcache._reports.kernels.cubins import FIGURES
from kernelcache._reports.kernels.tunings import Ranked
from kernelcache._reports.page.markup import Html, table, tag
from kernelcache._reports.words import counted, cut

# These keep the page quick to write and to read, however large the cache.
_MAX_ENTRIES, _MAX_KERNELS, _MAX_TUNINGS, _MAX_CANDIDATES, _MAX_TEXT = 2000, 200, 20, 40, 100


def sections(digests: Collection[str] | None) -> Iterator[Html]:
    """Of the latest results, or only of those with these digests."""
    among = tiers.listed(tiers.local())
    catalogue = Catalogue(among)
    chosen = [one for one in among if digests is None or one.address.digest in digests]
    kernels: list[tuple[cubins.Resources, Header]] = []
    plots: list[Html] = []
    for count, entry in enumerate(_results(Catalogue(chosen)), 1):
        with contextlib.suppress(*PROBLEMS):
            if not tunings.is_tuning(entry):
                kernels += [(one, entry.header) for one in contents_of(entry, catalogue).kernels()]
            elif len(plots) < _MAX_TUNINGS:
                plots += _plot(entry, catalogue)
        if count == _MAX_ENTRIES:
            break
    if kernels:
        yield tag("h2", "Kernels")
        kernels.sort(key=lambda one: cubins.severity(one[0]), reverse=True)
        titles = ("function", "kernel", "arguments", *FIGURES, "key")
        yield table(titles, (_row(*one) for one in kernels[:_MAX_KERNELS]), "kernels")
        if len(kernels) > _MAX_KERNELS or count == _MAX_ENTRIES:
            said = f"At most {_MAX_KERNELS}, of the latest {_MAX_ENTRIES:,} entries."
            yield tag("p.note", f"{said} `kernelcache ls --resources` lists all.")
    if plots:
        yield tag("h2", "Tunings")
        yield from plots
        if len(plots) == _MAX_TUNINGS:
            yield tag("p.note", f"The latest {_MAX_TUNINGS}. `kernelcache show` has the others.")


def _results(catalogue: Catalogue) -> Iterator[Entry]:
    for stored, header in catalogue.newest_first():
        if header.kind == RESULT and (entry := catalogue.entry_at(stored.address)):
            yield entry


def _short(text: str, most: int = _MAX_TEXT) -> Html:
    return tag("span", cut(text, most), title=text if len(text) > most else "")


def _figures(kernel: cubins.Resources) -> list[str]:
    registers, spills, *rest = cubins.cells(kernel)
    return [registers, tag("b.spills", spills) if kernel.spills else spills, *rest]


def _row(kernel: cubins.Resources, header: Header) -> list[str]:
    texts = _short(header.op), _short(kernel.kernel, 32), _short(arguments_in(header.inputs))
    return [*texts, *_figures(kernel), header.address.digest[: folder.SHORT_KEY]]


def _plot(entry: Entry, catalogue: Catalogue) -> Iterator[Html]:
    """A bar for each candidate's time. A tuning that kept only its winner has none."""
    every = tunings.candidates_of(entry)
    timed, failed = ([one for one in every if bool(one.failure) is has] for has in (False, True))
    shown = tunings.with_kernels(timed[:_MAX_CANDIDATES] + failed[:_MAX_CANDIDATES], catalogue)
    slowest = max((one.ms or 0 for one in shown), default=0)

    def row(one: Ranked) -> list[str]:
        width = f"width:{(one.ms or 0) / (slowest or 1):.2%}"
        bar = tag("div.meter", tag("i.load" if one.is_winner else "i.trace", style=width))
        figures = _figures(cubins.largest(one.kernels)) if one.kernels else [""] * len(FIGURES)
        drawn = tag("span.spills", one.why) if one.failure else bar
        return [_short(one.config), drawn, one.time, *figures]

    if slowest or failed:
        counts = counted(len(every), "candidate")
        counts += f", {len(shown)} drawn" if len(shown) < len(every) else ""
        about = "; ".join(filter(None, (cut(arguments_in(entry.header.inputs), 300), counts)))
        drawn = table(("configuration", "", "time", *FIGURES), map(row, shown), "candidates")
        yield tag("section.tuning", tag("h3", entry.header.op), tag("p.note", about), drawn)
