"""`report`: the events as one page."""

from __future__ import annotations

import click

from kernelcache._cli import options, output
from kernelcache._model.errors import cause
from kernelcache._model.reason import Outcome
from kernelcache._model.spent import Starts
from kernelcache._reports import events
from kernelcache._reports.entries import folder
from kernelcache._reports.page import kernels as page_kernels
from kernelcache._reports.page import render as page
from kernelcache._reports.summary import Summary

# A browser stays quick with a few thousand bars. The totals count every event.
_MAX_DRAWN = 2000


@click.command()
@click.option(
    "-o",
    "--output",
    "path",
    metavar="FILE.html",
    default="kernelcache-report.html",
    show_default=True,
    help="Where to write the page, or - for stdout.",
)
@options.since_option
@options.job_option
@output.json_option
def report(path: str, since: float | None, job: str | None, as_json: bool) -> None:
    """Write an offline page: timelines, time by function, resources, tunings and reasons.

    Totals count every event, but only the latest 20 timelines, 2,000 compiles and 2,000 hits are
    drawn. A pause of a minute starts a new timeline.
    """
    if as_json and path == "-":
        raise click.UsageError("--json and the page cannot both go to stdout.")
    directory, summary, count = folder.current(), Summary(), 0
    # Kept apart, so that a flood of hits cannot push the compiles off the page.
    slow, quick = events.Latest(_MAX_DRAWN), events.Latest(_MAX_DRAWN)
    waited, starts = Outcome.WAITED.value, Starts()
    used: set[str] | None = None if since is None and job is None else set()
    for event in events.read(directory, since or 0.0, job):
        count += 1
        summary.add(event)
        starts.add(event.fields)
        if used is not None:
            used.add(event.entry)
        (slow if event.compiled or event.reason or event.outcome == waited else quick).add(event)
    drawn = slow.events() + quick.events()
    text = page.render(directory.path, summary, starts, count, drawn, page_kernels.sections(used))
    if path == "-":
        click.echo(text.encode(), nl=False)
        return
    try:
        with open(path, "w", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise output.Failure(f"cannot write {path} ({cause(error)}).") from None
    if as_json:
        output.print_json({"path": path, "events": count})
    else:
        output.line(f"Wrote {path} from {output.counted(count, 'event')}.")
