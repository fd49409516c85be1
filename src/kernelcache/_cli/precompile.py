"""`precompile`: replays recordings."""

from __future__ import annotations

import collections
import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from typing import BinaryIO

import click

from kernelcache._cli import output
from kernelcache._cli.run import target_warning
from kernelcache._cli.run_bundle import Uses
from kernelcache._host import profiles, recording, settings
from kernelcache._host.settings import config, quantities
from kernelcache._jobs import replay, schedule
from kernelcache._jobs import task as tasks
from kernelcache._jobs.task import Precompiled
from kernelcache._model.errors import cause
from kernelcache._model.key import to_json

_STATUSES = (tasks.COMPILED, tasks.CACHED, tasks.FAILED, tasks.SKIPPED)
_MAX_NAMED = 20


def _warn(text: str) -> None:
    click.echo(f"kernelcache: {output.printable(text)}", err=True)


@click.command()
@click.argument("recordings", nargs=-1, required=True, type=click.File("rb"))
@click.option(
    "--target",
    "targets",
    multiple=True,
    type=settings.parse_target,
    metavar="ARCH",
    help="Compile for this GPU, not the recorded one. May be repeated.",
)
@click.option(
    "--device",
    "devices",
    multiple=True,
    type=profiles.named,
    metavar="GPU",
    help="Compile for this model, as h100, not the recorded one. May be repeated.",
)
@click.option(
    "-j", "--jobs", type=click.IntRange(1), help="Local workers. One for each core by default."
)
@click.option(
    "--timeout",
    type=quantities.parse_duration,
    default=schedule.TIMEOUT,
    metavar="TIME",
    help="For one kernel, imports included. 10m by default.",
)
@click.option("--bundle", type=click.Path(dir_okay=False), help="Pack the kernels into this file.")
@click.option("--partial", is_flag=True, help="Write the bundle even if some requests are skipped.")
@click.option("--dask", metavar="ADDRESS", help="Compile on the workers of this Dask scheduler.")
@output.json_option
def precompile(
    recordings: Sequence[BinaryIO],
    targets: Sequence[str],
    devices: Sequence[profiles.Profile],
    jobs: int | None,
    timeout: float,
    bundle: str | None,
    partial: bool,
    dask: str | None,
    as_json: bool,
) -> None:
    """Compile what `run --record` has listed, from today's source and with no GPU.

    It calls only cached functions and kernels, but importing their modules runs their code.
    The status is 1 if a kernel failed, a line was bad, or the bundle would lack a kernel.
    """
    if partial and not bundle:
        raise click.UsageError("--partial goes with --bundle")
    started, recorded, bad_lines = time.monotonic(), [], 0
    lines: dict[str, str] = {}
    for file in recordings:
        data = file.read()
        found, bad = recording.parse(data)
        if bad and not found and b'"version"' not in data:
            raise output.Failure(
                f"{file.name} is not a recording. "
                "Make one with `kernelcache run --record FILE -- COMMAND`."
            )
        if not bad and not found:
            _warn(f"{file.name} is empty: its job asked for no kernel.")
        recorded += found
        lines |= {_request_of(one): f"line {one.number} of {file.name}" for one in found}
        bad_lines += len(bad)
        for number, why in bad.items():
            _warn(f"skipping line {number} of {file.name}: {why}.")
    chosen = config.settings().target
    targets = [*targets, *(one.arch for one in devices if not any(map(one.fits, targets)))]
    planned, results = replay.plan(
        recorded, list(dict.fromkeys(targets)) or ([chosen] if chosen else []), devices
    )
    for target in sorted({str(task.target) for task in planned if task.is_retargeted}):
        _warn(
            f"some requests were not recorded on {target}. "
            "A job there may pass other arguments, and so still compile."
        )
    cute_targets = {task.target for task in planned if task.kind == "jit_cache"}
    for warning in sorted(filter(None, map(target_warning, cute_targets))):
        _warn(warning)
    uses = _collect_uses(bundle) if bundle else None
    try:
        with (
            _executor(dask) as executor,
            contextlib.closing(
                schedule.run(planned, jobs=jobs, timeout=timeout, executor=executor)
            ) as ending,
        ):
            ended = dict(next(ending) for _ in output.progress(planned, "Compiling"))
    except schedule.NoCache as error:
        raise output.Failure(f"{error}.") from None
    # Only a worker can tell these, since an adapter has kinds of value of its own.
    malformed = {
        lines[_request_of(planned[index])]: ended.pop(index).reason
        for index in sorted(ended)
        if ended[index].status == tasks.MALFORMED
    }
    for line, why in malformed.items():
        _warn(f"skipping {line}: {why}.")
    results += ended.values()
    bad_lines += len(malformed)
    counts = {status: sum(result.status == status for result in results) for status in _STATUSES}
    if as_json:
        output.print_json(
            {**counts, "bad_lines": bad_lines, "kernels": [result._asdict() for result in results]}
        )
    else:
        _print(results, counts, time.monotonic() - started)
    for remedy in _remedies(results, targets):
        _warn(remedy)
    has_failed = bool(counts[tasks.FAILED] or bad_lines)
    if uses:
        skipped = [result for result in results if result.status == tasks.SKIPPED]
        if skipped and not partial:
            uses.give_up()
            raise output.Failure(_why_incomplete(bundle, skipped))
        # Each worker imports in an order of its own, so their packs would repeat each other.
        uses.forget_bytecode()
        said = uses.pack(succeeded=not has_failed)
        click.echo(output.printable(said[0].upper() + said[1:]), err=True)
    sys.exit(int(has_failed))


def _why_incomplete(bundle: str | None, skipped: Sequence[Precompiled]) -> str:
    names = sorted({result.op for result in skipped})
    more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
    return (
        f"not writing {bundle}: it would lack {', '.join(names[:_MAX_NAMED])}{more}, which cannot "
        f"be replayed. Pack them with `kernelcache run --bundle {bundle} -- COMMAND` where the "
        "job runs, or add --partial to do without them."
    )


def _collect_uses(bundle: str) -> Uses:
    """From now until the command ends. The workers inherit our variables."""
    context = click.get_current_context()
    folder = context.with_resource(tempfile.TemporaryDirectory(prefix="kernelcache-run-"))
    uses = Uses(folder, bundle)
    os.environ.update(uses.variables)
    return uses


def _request_of(one: recording.Recorded | tasks.Task) -> str:
    return to_json([one.kind, one.request])


def _remedies(results: Sequence[Precompiled], targets: Sequence[str]) -> list[str]:
    known = list(dict.fromkeys(result.remedy for result in results if result.remedy))
    return known or [
        f"nothing compiled for {target}. Check that the DSL supports that target."
        for target in dict.fromkeys(targets)
        if {r.status for r in results if r.target == target} - {tasks.SKIPPED} == {tasks.FAILED}
    ]


@contextlib.contextmanager
def _executor(address: str | None) -> Iterator[Executor | None]:
    if address is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError:
        raise output.Failure("--dask needs Dask: pip install distributed") from None
    try:
        client = Client(address, timeout=10, set_as_default=False)
    except Exception as error:  # asyncio's timeouts too, which are no OSError in Python 3.10
        raise output.Failure(
            f"cannot reach a Dask scheduler at {address} ({cause(error)}). "
            "Give the address that `dask scheduler` prints, such as tcp://scheduler:8786."
        ) from None
    with client:
        if not client.nthreads():
            _warn(f"the scheduler at {address} has no workers yet. Waiting for one.")
        yield client.get_executor(pure=False)


def _print(results: Sequence[Precompiled], counts: dict[str, int], seconds: float) -> None:
    groups = collections.defaultdict(list)
    for result in results:
        groups[result.op, result.target or "-"].append(result)
    rows = [
        [
            *name,
            *(str(sum(result.status == status for result in group)) for status in _STATUSES),
            output.duration(sum(result.seconds for result in group) * 1e3),
        ]
        for name, group in sorted(groups.items())
    ]
    if rows:
        output.table(
            ["Function", "Target", *map(str.title, _STATUSES), "Time"], rows, right=range(2, 7)
        )
    troubles = (result for result in results if result.status in (tasks.FAILED, tasks.SKIPPED))
    for text in dict.fromkeys(f"{r.status}: {r.op}({r.key}): {r.reason}" for r in troubles):
        output.line(text)
    memory = max((result.worker_bytes for result in results), default=0)
    said = ", ".join(f"{count} {status}" for status, count in counts.items())
    output.line(
        f"{said} in {output.duration(seconds * 1e3)}. Largest worker: {output.size(memory)}."
    )
