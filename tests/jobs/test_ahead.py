"""`run --ahead`: the recording's kernels are compiled beside the job, and never in its way."""

import json
import os
import sys
import time

import pytest
from harness import wait_until

KERNELS = """
    import os, probe, kernelcache

    @kernelcache.jit_cache
    def build(n):
        probe.compiled()
        return bytes([n * FACTOR])

    FACTOR = 2
    is_worker = "_KERNELCACHE_WORKER" in os.environ

    def note(_seen=[]):
        import time
        with open("compiles", "a") as file:
            print("worker" if is_worker else "job", os.getpid(), file=file)
        while is_worker and os.path.exists("stall"):
            time.sleep(0.01)

    probe.during_compile(note)
"""
JOB = """
    import os, sys, time, probe, kernels

    def compiles():
        return [line.split() for line in open("compiles")]

    def wait_for(count):
        while len(compiles()) < count:
            time.sleep(0.01)

    exec(sys.argv[1])
    probe.report([kernels.build(n)[0] for n in (3, 1, 2)])
"""


@pytest.fixture
def recorded(project):
    """After an edit, so that the cache holds nothing of use."""
    project.write("kernels.py", KERNELS)
    project.write("main.py", JOB)
    project.cli("run", "--record", "k.jsonl", "--", sys.executable, "main.py", "")
    project.edit("kernels.py", "FACTOR = 2", "FACTOR = 3")
    project.compiles = project.write("compiles", "")
    project.tmp = project.base / ("longer than a socket's address " * 4).strip()
    project.tmp.mkdir()
    project.env |= {"KERNELCACHE_JOBS": "1", "TMPDIR": str(project.tmp)}
    project.ahead = lambda first: project.cli(
        "run", "--ahead", "k.jsonl", "--", sys.executable, "main.py", first
    )
    return project


def has_left_nothing(project):
    pids = project.compiles.read_text().split()[1::2]
    is_alive = any(os.path.exists(f"/proc/{pid}") for pid in pids)
    return not is_alive and not os.listdir(project.tmp)


def test_workers_compile_in_the_order_of_need_and_the_job_hits(recorded):
    lines = [json.loads(line) | {"cost_ms": 60_000} for line in (recorded.root / "k.jsonl").open()]
    recorded.write("k.jsonl", "\n".join(map(json.dumps, lines)))
    run = recorded.ahead("wait_for(3)")
    assert (run.result, run.compiles, run.warnings) == ([9, 3, 6], 0, [])
    wait_until(lambda: has_left_nothing(recorded))
    compiled = [event["key"] for event in recorded.events() if event["compiled"]]
    assert compiled == ["n=3", "n=1", "n=2"] * 2


def test_a_worker_that_is_stuck_does_not_hold_up_the_job_and_ends_with_it(recorded):
    recorded.write("stall", "")
    started = time.monotonic()
    run = recorded.ahead("wait_for(1)")
    assert (run.result, run.compiles, run.warnings) == ([9, 3, 6], 3, [])
    assert time.monotonic() - started < 100, "the lock's timeout is 300 s"
    wait_until(lambda: has_left_nothing(recorded))


def test_workers_stand_still_during_a_benchmark(recorded):
    recorded.write("stall", "")
    recorded.ahead(
        """
from kernelcache._engine.workers import pool
wait_for(1)
is_stopped = lambda: open(f"/proc/{compiles()[0][1]}/stat").read().split()[2] == "T"
with pool.quiet():
    os.remove("stall")
    time.sleep(0.5)
    assert is_stopped() and len(compiles()) == 1
wait_for(3)
"""
    )


@pytest.mark.parametrize(
    ("text", "cause"), [(None, "no such file"), ("import torch", "is not a recording")]
)
def test_the_job_runs_without_a_usable_recording(project, text, cause):
    if text:
        project.write("k.jsonl", text)
    run = project.cli("run", "--ahead", "k.jsonl", "--", "echo", "ran")
    assert run.stdout == "ran\n" and cause in run.warnings[0] and len(run.warnings) == 1
    forgotten = project.cli("run", "--ahead", "--", "echo", "ran", check=False)
    assert forgotten.status == 2 and "--ahead needs a file" in forgotten.stderr
