"""What `run` writes once its command has ended: a summary, and a bundle."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

import click

from kernelcache._cli import output
from kernelcache._cli.run_bundle import Uses
from kernelcache._engine.activation import UNREACHED
from kernelcache._engine.sinks.summary import RunSummary
from kernelcache._host.settings.config import RUN_EVENTS, settings
from kernelcache._jobs import reach, supervisor
from kernelcache._model.errors import cause
from kernelcache._reports import events
from kernelcache._reports.summary import Summary
from kernelcache._store import bundle

# A job may compile without end, and the counts still cover all.
_MAX_LISTED = 1000
# The exit statuses of a command that could not be run.
_NOT_STARTED = (126, 127)


class Wanted(NamedTuple):
    summary: bool
    summary_json: str | None
    bundle: str | None

    def check(self) -> None:
        """Before the job, which may take hours. A file of another kind is never replaced."""
        if self.bundle is not None:
            _check_file("--bundle", self.bundle, bundle.MAGIC)
            if settings().disable:
                raise output.Failure("--bundle needs the cache. Unset KERNELCACHE_DISABLE.")
        if self.summary_json is not None:
            _check_file("--summary-json", self.summary_json, b"{")
            # If we are killed, an earlier run's summary must not pass for this one's.
            Path(self.summary_json).resolve().unlink(missing_ok=True)


def _check_file(flag: str, path: str, start: bytes) -> None:
    if not path or path.startswith("-"):  # the name was left out
        raise click.UsageError(f"{flag} needs the name of a file")
    try:
        if os.path.exists(path):
            if not os.path.isfile(path):
                raise output.Failure(f"{path} is not a regular file. Give {flag} another.")
            with open(path, "rb") as file:
                if not start.startswith(file.read(len(start))):
                    raise output.Failure(f"{path} exists, and {flag} did not write it.")
        tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(path))).close()
    except OSError as error:
        raise output.Failure(f"cannot write {path} ({cause(error)}).") from None


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        click.echo(f"kernelcache: {output.printable(text)}", err=True)


def run(
    wanted: Wanted,
    command: Sequence[str],
    environment: dict[str, str],
    become: Callable[[], NoReturn],
) -> NoReturn:
    """Ends as the command ended, or with 1 if that succeeded and a file could not be written."""
    try:
        own = tempfile.TemporaryDirectory(prefix="kernelcache-run-", ignore_cleanup_errors=True)
        copies, unreached = Path(own.name, "events"), Path(own.name, "unreached")
        copies.touch()
        unreached.touch()
        uses = Uses(own.name, wanted.bundle) if wanted.bundle else None
    except OSError as error:
        if wanted.bundle or wanted.summary_json:
            raise output.Failure(f"cannot make a temporary folder ({cause(error)}).") from None
        _say(f"there will be no summary ({error}).")
        become()
    with own:
        for name, path in ((RUN_EVENTS, copies), (UNREACHED, unreached)):
            outer = environment.get(name)  # this may be a run inside another
            environment[name] = os.pathsep.join(filter(None, [outer, str(path)]))
        environment |= uses.variables if uses else {}
        began = time.time()
        status = supervisor.supervise(command, become)
        with contextlib.suppress(OSError):  # the job may have deleted the folder
            if unreached.exists() and not copies.stat().st_size and status not in _NOT_STARTED:
                _say(f"no Python process was reached. {reach.why_none_was_reached(command)}")
        totals = RunSummary([])
        with contextlib.suppress(OSError), copies.open("rb") as lines:
            totals = RunSummary(lines, began)
        is_written = [
            not uses or _write_bundle(uses, status),
            not wanted.summary_json or _write_summary(wanted.summary_json, copies, totals, status),
        ]
        if wanted.summary and copies.exists():
            with contextlib.suppress(OSError):
                click.echo(str(totals), err=True)
    supervisor.end_with(status or int(not all(is_written)))


def _write_bundle(uses: Uses, status: int) -> bool:
    try:
        _say(uses.pack(succeeded=status == 0))
    except output.Failure as failure:
        _say(failure.message)
        return False
    return True


def _write_summary(path: str, copies: Path, totals: RunSummary, status: int) -> bool:
    summary, compiles = Summary(), events.Latest(_MAX_LISTED)
    for event in events.in_file(str(copies)):
        summary.add(event)
        if event.compiled:
            compiles.add(event)
    figures = {
        "exit_status": 128 - status if status < 0 else status,
        "job": settings().job,
        **summary.as_dict(),
        "saved_ms": round(totals.saved_ms, 3),
        "start": {f"{name}_ms": round(ms, 3) for name, ms in totals.start().items()},
        "compiles": [event.as_dict() for event in compiles.events()],
    }
    try:
        copies.stat()  # zeros must not pass for a job that compiled nothing
        Path(path).write_text(json.dumps(figures, indent=2) + "\n")
    except OSError as error:
        _say(f"cannot write {path} ({error}).")
        return False
    return True
