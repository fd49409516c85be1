"""The report's HTML. It has no script and fetches nothing."""

from __future__ import annotations

import importlib.resources
import itertools
from collections.abc import Iterable, Iterator

from kernelcache._model.event import CompileEvent
from kernelcache._model.reason import Outcome
from kernelcache._model.spent import PHASE_WORDS, PHASES, START_PARTS, Starts
from kernelcache._reports.page.markup import Html, escaped, table, tag
from kernelcache._reports.summary import Summary
from kernelcache._reports.words import counted, duration, moment

# Weeks on one axis would hide every bar, so a pause of so many seconds starts a new timeline.
_PAUSE = 60
_MAX_TIMELINES = 20
_MAX_STARTS = 20
_MAX_FUNCTIONS = 50
_MAX_REASONS = 500
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_LEGEND = (*PHASES, "error")


def render(
    folder: str,
    summary: Summary,
    starts: Starts,
    count: int,
    events: list[CompileEvent],
    kernels: Iterable[Html],
) -> str:
    """`events` are those to draw, of the `count` that `summary` has seen."""
    body = [
        tag("h1", "kernelcache report"),
        tag("p.note", f"{counted(count, 'event')} in {folder}"),
    ]
    if count:
        body += [_totals(summary), tag("h2", "Where the time went")]
        body += [
            table(*summary.time_table(), "compilers"),
            *_starts(starts),
            *_timelines(events, count),
        ]
        body += [*_functions(summary), *kernels, *_reasons(events)]
    else:
        body.append(tag("p", "No events are recorded. Run a program that uses the cache first."))
        body += kernels
    style = importlib.resources.files(__package__).joinpath("page.css").read_text()
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>kernelcache report</title>\n<style>\n{style}</style></head>\n<body>\n"
        + "\n".join(body)
        + "\n</body></html>\n"
    )


def _totals(summary: Summary) -> Html:
    totals = summary.totals()
    figures = {
        "hit rate": "none" if totals["hit_rate"] is None else f"{totals['hit_rate']:.0%}",
        "compiles": f"{totals['compiled']:,}",
        "spent": duration(totals["wall_ms"]),
        "compiling": duration(totals["compile_ms"]),
        "waiting": duration(totals["wait_ms"]),
        "saved": duration(totals["saved_ms"]),
    }
    return tag("div.totals", *(tag("div", tag("b", v), name) for name, v in figures.items()))


def _process(host: str, pid: int, rank: int | None) -> str:
    return f"{'' if rank is None else f'rank {rank}, '}pid {pid}, {host}"


def _starts(starts: Starts) -> Iterator[Html]:
    latest = sorted(starts.by_process.values(), key=lambda start: -start.started)[:_MAX_STARTS]
    if latest:
        rows = (
            [
                _process(start.host, start.pid, start.rank),
                moment(start.started),
                *map(duration, (*start.parts().values(), start.wall_ms)),
            ]
            for start in latest
        )
        titles = ["process", "began", *(START_PARTS[name] for name in latest[0].parts()), "in all"]
        yield tag("h2", "The latest processes, up to their last lookup")
        yield table(titles, rows, "compilers")


def _start(event: CompileEvent) -> float:
    return event.time - event.wall_ms / 1e3


def _timelines(events: list[CompileEvent], count: int) -> Iterator[Html]:
    bursts: list[list[CompileEvent]] = []
    end = 0.0
    for event in sorted(events, key=_start):
        if not bursts or _start(event) > end + _PAUSE:
            bursts.append([])
        bursts[-1].append(event)
        end = max(end, event.time)
    shown = bursts[::-1][:_MAX_TIMELINES]
    legend = (tag("span", tag(f"i.{phase}"), PHASE_WORDS.get(phase, phase)) for phase in _LEGEND)
    yield tag("h2", "Timeline", tag("span.legend", *legend))
    drawn = sum(map(len, shown))
    if drawn < count:
        yield tag("p.note", f"The latest {drawn:,} of {count:,} events, with compiles preferred.")
    yield from map(_timeline, shown)


def _timeline(events: list[CompileEvent]) -> Html:
    """The events are in the order of their starts."""
    origin = _start(events[0])
    span = max(max(event.time for event in events) - origin, 1e-3)
    processes: dict[tuple[str, int], list[CompileEvent]] = {}
    for event in events:
        processes.setdefault((event.host, event.pid), []).append(event)
    rows = []
    for (host, pid), own in processes.items():
        lanes = (tag("div.lane", *(_bar(e, origin, span) for e in lane)) for lane in _lanes(own))
        label = tag("div.label", _process(host, pid, own[0].rank), title=host)
        rows.append(tag("div.process", label, tag("div.lanes", *lanes)))
    ticks = (tag("span", duration(span * 1e3 * step / 4)) for step in range(5))
    axis = tag("div.axis", tag("div.label", moment(origin)), tag("div.ticks", *ticks))
    return tag("section.timeline", axis, *rows)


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


def _parts(times: dict[str, float], whole: float) -> Iterator[Html]:
    for phase, ms in times.items():
        if ms > 0 and whole > 0:
            yield tag(f"i.{phase}", style=f"width:{min(ms / whole, 1):.2%}")


def _bar(event: CompileEvent, origin: float, span: float) -> Html:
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
    return tag(
        "div.bar",
        *_parts(times, event.wall_ms),
        tag("span", event.op if width > 0.04 else ""),
        style=f"left:{(_start(event) - origin) / span:.3%};width:{width:.3%}",
        title=Html("&#10;".join(map(escaped, filter(None, (str(event), event.key, phases))))),
    )


def _functions(summary: Summary) -> Iterator[Html]:
    functions = summary.costliest()
    blamed = {function.op: function.blamed() for function in summary.recompiling()}
    rows = []
    for f in functions[:_MAX_FUNCTIONS]:
        meter = tag("div.meter", *_parts(f.spent.phases(), functions[0].spent.total))
        figures = (duration(f.spent.total), duration(f.saved_ms), f"{f.compiled:,}", f"{f.hits:,}")
        rows.append((f.op, meter, *figures, blamed.get(f.op, "")))
    yield tag("h2", "Time by function")
    titles = ("function", "", "spent", "saved", "compiles", "hits", "keeps recompiling for")
    yield table(titles, rows, "functions")
    if len(functions) > _MAX_FUNCTIONS:
        yield tag("p.note", f"The costliest {_MAX_FUNCTIONS} of {len(functions):,}.")


def _reasons(events: list[CompileEvent]) -> Iterator[Html]:
    explained = sorted((e for e in events if e.compiled or e.reason), key=lambda e: -e.time)
    rows = (
        (moment(e.time), e.op, e.key, e.outcome.replace("_", " "), duration(e.wall_ms), e.reason)
        for e in itertools.islice(explained, _MAX_REASONS)
    )
    yield tag("h2", "Reasons")
    if not explained:
        yield tag("p", "Nothing was compiled.")
        return
    yield table(("when", "function", "arguments", "outcome", "took", "reason"), rows, "reasons")
    if len(explained) > _MAX_REASONS:
        yield tag("p.note", f"The latest {_MAX_REASONS}. `kernelcache why -n` shows more.")
