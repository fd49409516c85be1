"""A broken cache costs a compile and one warning, and never the job.

field/test_job_goes_on.py has the cases that run through every adapter.
"""

import os
import signal

import pytest
from harness import lock_waiters, wait_until

MAIN = """
import os, sys, time
import kernelcache, probe

@kernelcache.jit_cache
def build(n):
    probe.compiled()
    while os.path.exists(f"hold-{os.getpid()}") or os.path.exists("hold"):
        time.sleep(0.01)
    return b"kernel %d" % n * 2000

exec(sys.argv[1] if sys.argv[1:] else "")
probe.report([build(n) == b"kernel %d" % n * 2000 for n in (1, 2)])
"""
RIGHT = [True, True]


@pytest.fixture(autouse=True)
def main(project):
    project.write("main.py", MAIN)


def holder_and_waiter(project, **waiter_options):
    hold = project.write("hold", "")
    holder = project.start()
    wait_until(lambda: holder.so_far().compiles)
    project.write(f"hold-{holder.process.pid}", "")
    hold.unlink()
    return holder, project.start(**waiter_options)


def test_a_lock_that_is_granted_after_the_timeout_is_released(project):
    linger = "build(1); open('done', 'w'); time.sleep(300)"
    holder, late = holder_and_waiter(project)
    late.stop()
    late = project.start("main.py", linger, env={"KERNELCACHE_LOCK_TIMEOUT": "0.1"})
    wait_until((project.root / "done").exists)
    holder.stop()
    run = project.run(env={"KERNELCACHE_RECOMPILE": 1, "KERNELCACHE_LOCK_TIMEOUT": 30})
    assert (run.compiles, run.warnings, late.process.poll()) == (2, [], None)


def test_an_interrupted_waiter_raises_and_harms_no_one(project):
    holder, waiter = holder_and_waiter(project)
    wait_until(lambda: lock_waiters(project.cache))
    waiter.process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in waiter.finish(check=False).stderr
    (project.root / f"hold-{holder.process.pid}").unlink()
    assert holder.finish().result == RIGHT


@pytest.mark.parametrize("kind", ["longer", "another entry", "a pipe", "a sparse terabyte"])
def test_one_compile_repairs_a_damaged_entry(kind, project):
    project.run()
    entry, other = project.entries("result")
    if kind == "a pipe":
        entry.unlink()
        os.mkfifo(entry)
    elif kind == "a sparse terabyte":
        os.truncate(entry, 1 << 40)
    else:
        entry.write_bytes(entry.read_bytes() + b"\0" if kind == "longer" else other.read_bytes())
    run = project.run()
    assert (run.result, run.compiles, len(run.warnings)) == (RIGHT, 1, 1)
    assert any("damaged" in event["reason"] for event in project.events())
    assert project.run().compiles == 0


def test_a_quota_costs_one_warning_and_leaves_no_half_file(project):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))"
    run = project.run("-W", "error", "main.py", limit)
    assert (run.result, len(run.warnings), project.entries("result")) == (RIGHT, 1, [])
    assert not list(project.cache.rglob(".*"))


# No file system here refuses locks, so the system calls are made to.
FAULT = """
import errno, fcntl
def failing(original, wanted):
    def call(*args, **kwargs):
        if wanted(*args):
            raise OSError(errno.{error}, os.strerror(errno.{error}))
        return original(*args, **kwargs)
    return call
{patch}
"""


@pytest.mark.parametrize("error", ["ENOSYS", "ESTALE"])
def test_without_locks_it_still_stores(error, project):
    fault = FAULT.format(error=error, patch="fcntl.fcntl = failing(fcntl.fcntl, lambda *a: True)")
    run = project.run("main.py", fault)
    assert (run.result, len(run.warnings), project.run().compiles) == (RIGHT, 1, 0)


@pytest.mark.parametrize("call", ["fstat", "listdir"])
def test_a_stale_file_handle_costs_a_compile_at_most(call, project):
    project.run("main.py", "build(1); probe.report(0); os._exit(0)")
    patch = f"os.{call} = failing(os.{call}, lambda *a: True)"
    run = project.run("main.py", FAULT.format(error="ESTALE", patch=patch))
    assert run.result == RIGHT
    assert len(run.warnings) <= 1


NO_DESCRIPTORS = """
    import contextlib, os, resource, sys
    import kernelcache, probe

    @kernelcache.jit_cache
    def build(n):
        if n == 2:
            os.close(os.open(os.devnull, os.O_RDONLY))
        return b"%d" % n

    exec(sys.argv[2])
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    held = []
    with contextlib.suppress(OSError):
        while True:
            held.append(os.open(os.devnull, os.O_RDONLY))
    for _ in range(free := int(sys.argv[1])):
        os.close(held.pop())
    probe.report([build(1), free and build(2), kernelcache.compile_and_cache(3, lambda: b"3")])
    os.closerange(held[0], 64)
    probe.report(build(4))
"""


@pytest.mark.parametrize("free", [0, 1, 2])
@pytest.mark.parametrize("before", ["", "build(0)"])
def test_a_process_with_no_free_descriptor_gets_its_results(project, free, before):
    project.write("main.py", NO_DESCRIPTORS)
    run = project.run("main.py", free, before)
    assert run.results == [["1", free and "2", "3"], "4"]
    assert "Traceback" not in run.stderr and all("too many open" in w for w in run.warnings)
    # What it stored afterwards has the key that a healthy process computes.
    assert project.events()[-1]["outcome"] == "compiled"
    project.run("main.py", 30, before)
    assert project.events()[-1]["outcome"] == "disk_hit"


def test_the_first_use_of_the_package_needs_no_descriptor(project):
    limit = "import kernelcache, resource as r; r.setrlimit(r.RLIMIT_NOFILE, (3, 3))"
    call = "print(kernelcache.compile_and_cache(1, lambda: 'result'))"
    assert project.run("-c", f"{limit}; {call}").stdout == "result\n"
