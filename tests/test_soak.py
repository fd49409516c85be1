"""The short form of tests/soak, and what the long form has found."""

import shutil
from pathlib import Path

import pytest
import servers
from harness import TESTS, needs

import kernelcache


def test_a_short_soak(project):
    report = project.run(TESTS / "soak", "--seed=1", "--operations=2000").json()
    assert report["operations"] >= 2000
    assert report["outcomes"]["memory_hit"] < report["operations"] / 2
    assert {"disk_hit", "compiled", "error"} <= report["outcomes"].keys()
    assert report["of them"]["forked"]
    assert all(report["faults"][kind] for kind in ("flip", "kill", "stop", "fill", "gc", "clear"))


@needs("obstore", "redis")
@pytest.mark.slow
def test_a_short_soak_with_remotes(project):
    servers.program("minio"), servers.program("valkey-server", "redis-server")
    report = project.run(TESTS / "soak", "--seed=1", "--operations=1800", "--remotes").json()
    assert report["of them"]["from minio"] and report["of them"]["from valkey"]
    assert all(report["faults"][kind] for kind in ("kill_host", "kill_server", "stop_server"))


def test_the_soak_fails_without_the_checksum(project):
    shutil.copytree(Path(kernelcache.__file__).parent, project.root / "kernelcache")
    project.edit("kernelcache/_model/entry.py", 'raise BadEntry("its checksum is wrong")', "pass")
    # It ends at the first failure, which takes some hundred operations.
    arguments = (TESTS / "soak", "--seed=1", "--operations=100000", "--no-mount")
    run = project.run(*arguments, env={"PYTHONPATH": project.root}, check=False)
    assert run.status == 1
    assert "wrong result" in run.stderr


@pytest.mark.parametrize(
    "module", ["kernelcache._host.device", "logging", "inspect", "kernelcache._inputs.python.scan"]
)
def test_a_child_forked_while_another_thread_makes_the_first_call_is_sound(module, project):
    project.write(
        "main.py",
        """
        import gc, os, signal, sys, threading
        import kernelcache, probe

        @kernelcache.jit_cache
        def build(n):
            return b"%d" % n if n else None  # None cannot be stored, and brings a warning

        def pause(frame, event, argument):
            if frame.f_globals.get("__name__") == sys.argv[1] and not importing.is_set():
                importing.set()
                forked.wait()

        importing, forked = threading.Event(), threading.Event()
        threading.settrace(pause)
        threading.Thread(target=build, args=[0]).start()
        assert importing.wait(100)
        if not os.fork():
            signal.alarm(100)
            probe.report([build(0), build(1), gc.isenabled()])
            os._exit(0)
        forked.set()
        os.wait()
        """,
    )
    assert project.run("main.py", module).results == [[None, "1", True]]


def test_a_process_stopped_while_it_counts_costs_others_no_threads_or_descriptors(project):
    project.write(
        "main.py",
        """
        import fcntl, os, threading
        import kernelcache, probe

        build = kernelcache.jit_cache(lambda n: b"%d" % n)
        build(0)
        # Such a process holds the first byte of the lock file.
        holder = os.open(os.environ["KERNELCACHE_DIR"] + "/lock", os.O_RDWR)
        fcntl.lockf(holder, fcntl.LOCK_EX, 1)
        for n in range(1, 4):
            build(n)
            probe.report([threading.active_count(), len(os.listdir("/proc/self/fd"))])
        """,
    )
    first, *later = project.run().results
    assert later == [first] * 2
    assert len(project.entries("result")) == 4


def test_a_hit_while_another_thread_imports_what_its_first_miss_needs(project):
    project.write(
        "main.py",
        """
        import sys, threading
        import kernelcache, probe

        build = kernelcache.jit_cache(lambda n: b"%d" % n)

        def pause(frame, event, argument):
            if frame.f_globals.get("__name__") == "kernelcache._inputs.observe.observer":
                importing.set()
                done.wait()

        importing, done = threading.Event(), threading.Event()
        if sys.argv[1:]:
            threading.settrace(pause)
            threading.Thread(target=build, args=[2], daemon=True).start()
            assert importing.wait(100)
        probe.report(build(1))
        """,
    )
    assert project.run().result == project.run("main.py", "race").result == "1"
