"""The report's HTML. It has no script and fetches nothing, and `_tag` escapes all text."""

from __future__ import annotations

import html
import importlib.resources
import itertools
from collections.abc import Iterable, Iterator, Sequence

from kernelcache._base.event import CompileEvent, Outcome
from kernelcache._base.spent import PHASES
from kernelcache._cli.output import counted, duration, moment, printable
from kernelcache._cli.summary import Summary

# Weeks on one axis would hide every bar, so a pause of so many seconds starts a new timeline.
_PAUSE = 60
_MAX_TIMELINES = 20
_MAX_FUNCTIONS = 50
_MAX_REASONS = 500
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_LEGEND = (*PHASES, "error")


class _Html(str):
    """Markup of our own making."""


def _escaped(text: str) -> str:
    return text if isinstance(text, _Html) else html.escape(printable(text))


def _tag(name: str, *children: str, **attributes: str) -> _Html:
    """`name` may have a class, as in "div.bar"."""
    name, _, css = name.partition(".")
    given = {"class": css, **attributes}
    pairs = "".join(f' {key}="{_escaped(value)}"' for key, value in given.items() if value)
    return _Html(f"<{name}{pairs}>{''.join(map(_escaped, children))}</{name}>")


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]], css: str) -> _Html:
    head = _tag("tr", *(_tag("th", title) for title in titles))
    body = (_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows)
    return _tag(f"table.{css}", _tag("thead", head), _tag("tbody", *body))


def render(folder: str, summary: Summary, count: int, events: list[CompileEvent]) -> str:
    """`events` are those to draw, of the `count` that `summary` has seen."""
    body = [
        _tag("h1", "kernelcache report"),
        _tag("p.note", f"{counted(count, 'event')} in {folder}"),
    ]
    if count:
        body += [_totals(summary), _tag("h2", "Where the time went")]
        body += [_table(*summary.time_table(), "compilers"), *_timelines(events, count)]
        body += [*_functions(summary), *_reasons(events)]
    else:
        body.append(_tag("p", "No events are recorded. Run a program that uses the cache first."))
    style = importlib.resources.files(__package__).joinpath("page.css").read_text()
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>kernelcache report</title>\n<style>\n{style}</style></head>\n<body>\n"
        + "\n".join(body)
        + "\n</body></html>\n"
    )


def _totals(summary: Summary) -> _Html:
    totals = summary.totals()
    figures = {
        "hit rate": "none" if totals["hit_rate"] is None else f"{totals['hit_rate']:.0%}",
        "compiles": f"{totals['compiled']:,}",
        "spent": duration(totals["wall_ms"]),
        "compiling": duration(totals["compile_ms"]),
        "waiting": duration(totals["wait_ms"]),
        "saved": duration(totals["saved_ms"]),
    }
    return _tag("div.totals", *(_tag("div", _tag("b", v), name) for name, v in figures.items()))


def _start(event: CompileEvent) -> float:
    return event.time - event.wall_ms / 1e3


def _timelines(events: list[CompileEvent], count: int) -> Iterator[_Html]:
    bursts: list[list[CompileEvent]] = []
    end = 0.0
    for event in sorted(events, key=_start):
        if not bursts or _start(event) > end + _PAUSE:
            bursts.append([])
        bursts[-1].append(event)
        end = max(end, event.time)
    shown = bursts[::-1][:_MAX_TIMELINES]
    legend = (_tag("span", _tag(f"i.{phase}"), phase) for phase in _LEGEND)
    yield _tag("h2", "Timeline", _tag("span.legend", *legend))
    drawn = sum(map(len, shown))
    if drawn < count:
        yield _tag("p.note", f"The latest {drawn:,} of {count:,} events, with compiles preferred.")
    yield from map(_timeline, shown)


def _timeline(events: list[CompileEvent]) -> _Html:
    """The events are in the order of their starts."""
    origin = _start(events[0])
    span = max(max(event.time for event in events) - origin, 1e-3)
    processes: dict[tuple[str, int], list[CompileEvent]] = {}
    for event in events:
        processes.setdefault((event.host, event.pid), []).append(event)
    rows = []
    for (host, pid), own in processes.items():
        rank = "" if own[0].rank is None else f"rank {own[0].rank}, "
        lanes = (_tag("div.lane", *(_bar(e, origin, span) for e in lane)) for lane in _lanes(own))
        label = _tag("div.label", f"{rank}pid {pid}, {host}", title=host)
        rows.append(_tag("div.process", label, _tag("div.lanes", *lanes)))
    ticks = (_tag("span", duration(span * 1e3 * step / 4)) for step in range(5))
    axis = _tag("div.axis", _tag("div.label", moment(origin)), _tag("div.ticks", *ticks))
    return _tag("section.timeline", axis, *rows)


def _lanes(events: list[CompileEvent]) -> list[list[CompileEvent]]:
    """Threads and nested lookups overlap, and go below each other."""
    lanes: list[list[CompileEvent]] = []
    for event in events:
        # An event's time is taken a moment after its length.
        free = next((lane for lane in lanes if lane[-1].time <= _start(event) + 1e-3), None)
        if free is None:
            lanes.append([event])
        else:
            free.append(event)
    return lanes


def _parts(times: dict[str, float], whole: float) -> Iterator[_Html]:
    for phase, ms in times.items():
        if ms > 0 and whole > 0:
            yield _tag(f"i.{phase}", style=f"width:{min(ms / whole, 1):.2%}")


def _bar(event: CompileEvent, origin: float, span: float) -> _Html:
    times = {
        "wait": event.wait_ms,
        "trace": event.trace_ms,
        "compile": event.compile_ms,
        "load": event.load_ms,
    }
    phases = ", ".join(f"{phase} {duration(ms)}" for phase, ms in times.items() if ms >= 0.05)
    width = event.wall_ms / 1e3 / span
    if event.outcome == Outcome.ERROR:
        times = {"error": event.wall_ms}
    return _tag(
        "div.bar",
        *_parts(times, event.wall_ms),
        _tag("span", event.op if width > 0.04 else ""),
        style=f"left:{(_start(event) - origin) / span:.3%};width:{width:.3%}",
        title=_Html("&#10;".join(map(_escaped, filter(None, (str(event), event.key, phases))))),
    )


def _functions(summary: Summary) -> Iterator[_Html]:
    functions = summary.costliest()
    blamed = {function.op: function.blamed() for function in summary.recompiling()}
    rows = []
    for f in functions[:_MAX_FUNCTIONS]:
        meter = _tag("div.meter", *_parts(f.spent.phases(), functions[0].spent.total))
        figures = (duration(f.spent.total), duration(f.saved_ms), f"{f.compiled:,}", f"{f.hits:,}")
        rows.append((f.op, meter, *figures, blamed.get(f.op, "")))
    yield _tag("h2", "Time by function")
    titles = ("function", "", "spent", "saved", "compiles", "hits", "keeps recompiling for")
    yield _table(titles, rows, "functions")
    if len(functions) > _MAX_FUNCTIONS:
        yield _tag("p.note", f"The costliest {_MAX_FUNCTIONS} of {len(functions):,}.")


def _reasons(events: list[CompileEvent]) -> Iterator[_Html]:
    explained = sorted((e for e in events if e.compiled or e.reason), key=lambda e: -e.time)
    rows = (
        (moment(e.time), e.op, e.key, e.outcome.replace("_", " "), duration(e.wall_ms), e.reason)
        for e in itertools.islice(explained, _MAX_REASONS)
    )
    yield _tag("h2", "Reasons")
    if not explained:
        yield _tag("p", "Nothing was compiled.")
        return
    yield _table(("when", "function", "arguments", "outcome", "took", "reason"), rows, "reasons")
    if len(explained) > _MAX_REASONS:
        yield _tag("p.note", f"The latest {_MAX_REASONS}. `kernelcache why -n` shows more.")
