"""The cache stays under its limits by itself, and trimming never harms a job."""

import os
import threading
import time

import pytest

from kernelcache._store.local import trim
from kernelcache._store.local.directory import Directory

PROGRAM = """
    import sys, kernelcache, probe

    @kernelcache.jit_cache
    def build(n, size):
        probe.compiled()
        return str(n).encode().ljust(size)

    size, *numbers = map(int, sys.argv[1:])
    for n in numbers:
        build.cache_clear()
        assert build(n, size) == str(n).encode().ljust(size)
"""


@pytest.fixture
def job(project):
    project.write("main.py", PROGRAM)

    def start(numbers, size=10_000, **limits):
        env = {f"KERNELCACHE_{name.upper()}": value for name, value in limits.items()}
        return project.start("main.py", size, *numbers, env=env)

    return start


def used(project):
    sizes = [path.stat().st_size for path in project.cache.rglob("*") if path.is_file()]
    return trim.Usage(sum(sizes), len(sizes))


def plant(project, relative, size, age):
    path = project.cache / relative
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(size))
    os.utime(path, (time.time() - age,) * 2)
    return path


def test_the_size_limit_holds_and_the_newest_stay(project, job):
    assert job(range(40), max_size="100kb").finish().warnings == []
    assert 60_000 < used(project).bytes <= 100_000
    assert job([39, 38, 37], max_size="100kb").finish().compiles == 0
    assert job([0], max_size="100kb").finish().compiles == 1
    assert project.reason() == "the entry was evicted"


@pytest.mark.parametrize("max_files", [3, 5, 6, 20])
def test_the_file_limit_holds_however_tiny(project, job, max_files):
    assert job(range(25), max_files=max_files).finish().warnings == []
    assert used(project).files <= max_files
    assert job([24], max_files=max_files).finish().compiles == 0


@pytest.mark.parametrize(("max_size", "fits"), [(1024, False), (5_000, False), (11_500, True)])
def test_the_size_limit_holds_however_tiny(project, job, max_size, fits):
    job(range(5), max_size=f"{max_size}B").finish()
    assert used(project).bytes <= max_size
    assert job([4], max_size=f"{max_size}B").finish().compiles == (not fits)


@pytest.mark.parametrize("age", [0, 86400])
def test_a_hit_keeps_an_entry(project, job, age):
    job(range(10)).finish()
    for path in project.entries():
        os.utime(path, (path.stat().st_mtime - age,) * 2)
    assert job([0, *range(10, 14)], max_files=14).finish().compiles == 4
    assert job([0]).finish().compiles == 0
    assert job([1]).finish().compiles == 1


@pytest.mark.parametrize("limits", [{"max_files": 6}, {"max_files": 30}, {"max_size": 150_000}])
def test_racing_writers_end_under_the_limit_and_unharmed(project, job, limits):
    racers = [job([*range(10), *range(100 * n, 100 * n + 30)], **limits) for n in range(1, 6)]
    assert [racer.finish().warnings for racer in racers] == [[]] * 5
    assert used(project).files <= limits.get("max_files", 30)
    assert used(project).bytes <= limits.get("max_size", 10**6)


def test_clearing_never_harms_a_running_job(project, job):
    running = job([*range(30)] * 5)
    while running.process.poll() is None:
        trim.trim(Directory(str(project.cache)), 0, 0)
        time.sleep(0.005)
    run = running.finish()
    assert run.compiles > 30 and run.warnings == []


def test_what_is_written_during_a_trim_is_trimmed_by_the_same_writer(project, job, monkeypatch):
    job(range(10)).finish()
    scan, writers = trim.files_in, [range(10, 14)]

    def scan_then_write(directory):
        yield from scan(directory)
        if writers:  # it finds the trimmer's lock taken
            job(writers.pop(), max_files=10).finish()

    monkeypatch.setattr(trim, "files_in", scan_then_write)
    trim.account(Directory(str(project.cache)), trim.Usage(0, 0), 10**9, 10)
    assert not writers and used(project).files <= 10


def test_events_of_hits_alone_are_bounded_and_evict_no_kernel(project, job):
    assert job([1, 2] * 300, max_size="40kb").finish().compiles == 2
    assert used(project).bytes < 28_000


def test_old_event_files_go_and_many_hosts_do_not_crowd_out_kernels(project, job):
    old = plant(project, "events-v1/2020-01-01-host-0.jsonl", 10, 31 * 86400)
    job(range(10)).finish()
    assert not old.exists()
    for host in range(30):
        plant(project, f"events-v1/2020-01-02-host{host}-0.jsonl", 10, 0)
    project.cli("gc", "--max-files", "20")
    assert used(project).files <= 20 and len(project.entries("result")) == 10


def test_what_killed_writers_left_goes_but_a_write_in_progress_stays(project, job):
    old, recent, live = (
        plant(project, f"entries-v1/00/.kernelcache-tmp-{age:016x}", size, age)
        for size, age in ((10, 7200), (90_000, 300), (10, 0))
    )
    job([0]).finish()
    assert (old.exists(), recent.exists()) == (False, True)
    job([1], max_size="100kb").finish()
    assert (recent.exists(), live.exists()) == (False, True)
    assert len(project.entries("result")) == 2


def test_a_hit_never_pays_for_the_periodic_scan(project, job):
    job([0]).finish()
    for path in [project.cache / "lock", *project.cache.glob("events-v1/*")]:
        path.unlink()
    leftover = plant(project, ".kernelcache-tmp-" + "0" * 16, 10, 7200)
    assert job([0]).finish().compiles == 0
    assert leftover.exists()
    job([1]).finish()
    assert not leftover.exists()


@pytest.mark.parametrize("garbage", [b"", b"\xff" * 100, b"\x7f" * 48])
def test_a_damaged_total_is_measured_again(project, job, garbage):
    job(range(10)).finish()
    (project.cache / "lock").write_bytes(garbage)
    assert job([10], max_files=10).finish().warnings == []
    assert used(project).files <= 10


@pytest.mark.parametrize("has_threads", [True, False])
def test_a_large_trim_works_with_and_without_threads(project, monkeypatch, has_threads):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    paths = [plant(project, f"entries-v1/00/{0:016x}-{n:064x}", 1, n) for n in range(300)]
    if not has_threads:
        monkeypatch.setattr(threading.Thread, "start", refuse)
    removal, left = trim.trim(Directory(str(project.cache)), 10**9, 52)
    assert (removal.removed.files, left.files) == (250, 50)
    assert project.entries() == paths[:50]


@pytest.mark.parametrize(
    ("variable", "said"),
    [
        ("MAX_SIZE=0", None),
        ("MAX_FILES=0", None),
        ("MAX_SIZE=20", "no entry fits in 20 bytes"),
        ("MAX_SIZE=0.5", "no entry fits"),
        ("MAX_SIZE=4096", "with no unit it would mean bytes"),
        ("MAX_SIZE=8k", "too large for a limit of 8,192 bytes"),
        ("MAX_FILES=1", "an entry needs 3 files"),
        ("MAX_FILES=4.000", "a dot does not separate thousands"),
    ],
)
def test_a_limit_of_zero_or_a_mistyped_one_deletes_nothing(project, job, variable, said):
    job(range(5)).finish()
    before, (name, value) = project.entries(), variable.lower().split("=")
    run = job([0, 5], **{name: value}).finish()
    assert run.compiles == 1 and {*before} <= {*project.entries()}
    assert any(said in warning for warning in run.warnings) if said else not run.warnings


@pytest.mark.parametrize("limit", [{"max_size": "100 gigs"}, {"maxsize": "100G"}])
def test_the_default_limit_does_not_replace_a_mistyped_larger_one(project, job, limit):
    large = plant(project, f"entries-v1/00/{0:016x}-{0:064x}", 0, 60)
    os.truncate(large, 11 << 30)  # sparse
    (warning,) = job([0], **limit).finish().warnings
    assert large.exists() and "KERNELCACHE_MAX_SIZE" in warning
    assert job([1]).finish().compiles == 1 and not large.exists()


def test_events_after_a_trim_never_pass_the_size_limit(project):
    """Each limit leaves another few bytes free, which the next events would fill unnoticed."""
    project.write(
        "main.py",
        """
        import pathlib, sys, kernelcache, probe

        @kernelcache.jit_cache
        def build(n):
            return bytes(20_000)

        over = []
        for limit in range(21_000, 24_000, 40):
            folder = pathlib.Path(sys.argv[1], str(limit))
            kernelcache.configure(dir=str(folder), max_size=limit, max_files=3)
            for n in [0, 1, 1, 1, 1]:
                build.cache_clear()
                build(n)
                used = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
                over += [(limit, used)] * (used > limit)
        probe.report(over)
        """,
    )
    assert project.run("main.py", project.cache).result == []
