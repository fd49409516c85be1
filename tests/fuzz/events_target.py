"""An event file: `stats`, `why`, `report`, `run --summary`, and the trimmer's look at it."""

import time

from commands import FIXTURES, empty_cache, run

from kernelcache._engine.sinks.summary import summarise


def seeds():
    data = next(FIXTURES.glob("folder-v1/events-v1/*")).read_bytes()
    return [data, *data.splitlines()]


def check(data):
    folder = empty_cache() / "events-v1"
    folder.mkdir()
    (folder / time.strftime("%Y-%m-%d-host-0.jsonl")).write_bytes(data)
    for command in ("stats", "why"):
        run(command)
        run(command, "--json")
    assert "<script" not in run("report", "-o", "-")
    summarise(data.splitlines())
    run("gc", "--max-size=1K")
