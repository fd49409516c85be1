"""`gc --remote`. It needs only the listing, and downloads nothing."""

from __future__ import annotations

import time

import click

from kernelcache._cli import output
from kernelcache._host.settings.quantities import NO_LIMIT
from kernelcache._reports.entries.remote_tier import connected
from kernelcache._reports.entries.removal import newest_that_fit
from kernelcache._store.local import listing


def gc(
    max_size: int | None,
    max_files: int | None,
    older_than: float | None,
    *,
    dry_run: bool,
    as_json: bool,
) -> None:
    if max_size is None and max_files is None and older_than is None:
        raise click.UsageError(
            "a remote has no limits of its own. Give --older-than, --max-size or --max-files."
        )
    oldest = 0.0 if older_than is None else time.time() - older_than
    with connected(to_write=not dry_run) as remote:
        found = sorted(remote.listed(), key=lambda stored: -stored.used)
        # An entry whose time is unknown is never too old, but is the first to make room.
        fresh = [stored for stored in found if not 0 < stored.used < oldest]
        kept = newest_that_fit(fresh, max_size or NO_LIMIT, max_files or NO_LIMIT)
        doomed = list({*found} - {*kept})
        if not dry_run:
            remote.remove(doomed)
    removed, left = (listing.Usage(sum(s.size for s in part), len(part)) for part in (doomed, kept))
    if as_json:
        figures = {"removed_files": removed.files, "removed_bytes": removed.bytes}
        plan = {"dry_run": True, "paths": sorted(s.name for s in doomed)} if dry_run else {}
        output.print_json({**figures, **plan, **left._asdict()})
    else:
        output.line(
            f"{'Would remove' if dry_run else 'Removed'} {output.amount(removed)} from "
            f"{remote.name}. {output.amount(left)} {'would be ' if dry_run else ''}left."
        )
