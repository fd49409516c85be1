"""A broken cache costs a compile and one warning, and never the job."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from harness import TESTS, wait_until

import kernelcache

MAIN = """
import os, sys, time
import kernelcache, probe

@kernelcache.jit_cache
def build(n):
    probe.compiled()
    if os.path.exists("fork") and os.fork() == 0:
        while os.path.exists("fork"):
            time.sleep(0.02)
        os._exit(0)
    while os.path.exists(f"hold-{os.getpid()}") or os.path.exists("hold"):
        time.sleep(0.01)
    return b"kernel %d" % n * 2000

exec(sys.argv[1] if sys.argv[1:] else "")
probe.report([build(n) == b"kernel %d" % n * 2000 for n in (1, 2)])
"""
RIGHT = [True, True]
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as other users")


@pytest.fixture(autouse=True)
def main(project):
    project.write("main.py", MAIN)


def waiters(project):
    """As the kernel sees them."""
    inode = f":{(project.cache / 'lock').stat().st_ino} "
    return sum(
        "->" in line and inode in line for line in Path("/proc/locks").read_text().splitlines()
    )


def test_sixteen_processes_and_their_threads_compile_once(project):
    threads = "import concurrent.futures as f; list(f.ThreadPoolExecutor(4).map(build, [1] * 4))"
    hold = project.write("hold", "")
    started = [project.start("main.py", threads) for _ in range(16)]
    wait_until(lambda: (project.cache / "lock").exists() and waiters(project) == 15)
    hold.unlink()
    runs = [each.finish() for each in started]
    assert [(run.result, run.warnings) for run in runs] == [(RIGHT, [])] * 16
    assert sum(run.compiles for run in runs) == 2
    assert sum(event["outcome"] == "waited" for event in project.events()) >= 15


def holder_and_waiter(project, **waiter_options):
    hold = project.write("hold", "")
    holder = project.start()
    wait_until(lambda: holder.so_far().compiles)
    project.write(f"hold-{holder.process.pid}", "")
    hold.unlink()
    return holder, project.start(**waiter_options)


@pytest.mark.parametrize("with_child", [False, True])
def test_a_waiter_takes_over_at_once_from_a_killed_holder(with_child, project):
    fork = project.write("fork" if with_child else "unused", "")
    try:
        holder, waiter = holder_and_waiter(project)
        wait_until(lambda: waiters(project))
        holder.stop()
        run = waiter.finish(timeout=100)
    finally:
        fork.unlink()
    assert (run.result, run.compiles, run.warnings) == (RIGHT, 2, [])


def test_a_waiter_outlasts_a_stopped_holder_and_still_stores(project):
    hold = project.write("hold", "")
    holder = project.start()
    wait_until(lambda: holder.so_far().compiles)
    holder.process.send_signal(signal.SIGSTOP)
    hold.unlink()
    run = project.run(env={"KERNELCACHE_LOCK_TIMEOUT": "0.3"})
    assert (run.result, run.compiles, len(run.warnings)) == (RIGHT, 2, 1)
    assert project.events()[0]["outcome"] == "lock_timeout"
    assert project.run().compiles == 0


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
    wait_until(lambda: waiters(project))
    waiter.process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in waiter.finish(check=False).stderr
    (project.root / f"hold-{holder.process.pid}").unlink()
    assert holder.finish().result == RIGHT


DAMAGE = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[: len(data) // 2],
    "zero-filled": lambda data: bytes(len(data)),
    "one flipped bit": lambda data: data[:-99] + bytes([data[-99] ^ 1]) + data[-98:],
    "longer": lambda data: data + b"\0",
}


@pytest.mark.parametrize("kind", [*DAMAGE, "another entry", "a pipe", "a sparse terabyte"])
def test_one_compile_repairs_a_damaged_entry(kind, project):
    project.run()
    entry, other = project.entries("result")
    if kind == "a pipe":
        entry.unlink()
        os.mkfifo(entry)
    elif kind == "a sparse terabyte":
        os.truncate(entry, 1 << 40)
    else:
        entry.write_bytes(
            DAMAGE[kind](entry.read_bytes()) if kind in DAMAGE else other.read_bytes()
        )
    run = project.run()
    assert (run.result, run.compiles, len(run.warnings)) == (RIGHT, 1, 1)
    assert any("damaged" in event["reason"] for event in project.events())
    assert project.run().compiles == 0


def test_a_quota_costs_one_warning_and_leaves_no_half_file(project):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))"
    run = project.run("-W", "error", "main.py", limit)
    assert (run.result, len(run.warnings), project.entries("result")) == (RIGHT, 1, [])
    assert not list(project.cache.rglob(".*"))


def test_a_file_in_the_folders_place_costs_one_warning(project):
    project.cache.write_text("mine")
    run = project.run()
    assert (run.result, len(run.warnings), project.cache.read_text()) == (RIGHT, 1, "mine")
    assert "KERNELCACHE_DIR" in run.warnings[0]


def test_a_folder_deleted_during_the_run_is_made_again(project):
    delete = "build(1); import shutil; shutil.rmtree(os.environ['KERNELCACHE_DIR'])"
    run = project.run("main.py", delete)
    assert (run.result, run.warnings, len(project.entries("result"))) == (RIGHT, [], 1)


def in_mount_namespace(project, mounts, *command, **options):
    script = f'{mounts} && exec "$@"'
    if subprocess.run(["unshare", "-m", "true"], capture_output=True, check=False).returncode:
        pytest.skip("needs a mount namespace")
    return project.spawn("unshare", "-m", "sh", "-c", script, "sh", *command, **options).finish()


def test_a_full_disk_costs_one_warning(project):
    project.cache.mkdir()
    full = "mount -t tmpfs -o size=8k tmpfs ../cache"
    run = in_mount_namespace(project, full, sys.executable, "main.py")
    assert (run.result, len(run.warnings)) == (RIGHT, 1)
    assert "no space" in run.warnings[0]


def test_a_read_only_folder_still_hits(project):
    project.run()
    read_only = "mount --bind -o ro ../cache ../cache"
    hits = in_mount_namespace(project, read_only, sys.executable, "main.py")
    assert (hits.result, hits.compiles, hits.warnings) == (RIGHT, 0, [])
    new = in_mount_namespace(project, read_only, sys.executable, "main.py", "build(3), build(4)")
    assert (new.result, new.compiles, len(new.warnings)) == (RIGHT, 2, 1)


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


@pytest.mark.parametrize("error", ["ENOSYS", "ENOLCK", "ESTALE"])
def test_without_locks_it_still_stores(error, project):
    fault = FAULT.format(error=error, patch="fcntl.fcntl = failing(fcntl.fcntl, lambda *a: True)")
    run = project.run("main.py", fault)
    assert (run.result, len(run.warnings), project.run().compiles) == (RIGHT, 1, 0)


@pytest.mark.parametrize("call", ["read", "fstat", "replace", "listdir"])
def test_a_stale_file_handle_costs_a_compile_at_most(call, project):
    project.run("main.py", "build(1); probe.report(0); os._exit(0)")
    patch = f"os.{call} = failing(os.{call}, lambda *a: True)"
    run = project.run("main.py", FAULT.format(error="ESTALE", patch=patch))
    assert run.result == RIGHT
    assert len(run.warnings) <= 1


@pytest.fixture
def shared(project):
    """A place that other users can reach, and a way to run as one of them."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        base = Path(name)
        base.chmod(0o755)
        project.root = Path(shutil.copytree(project.root, base / "project"))
        shutil.copy(TESTS / "probe.py", project.root)
        shutil.copytree(Path(kernelcache.__file__).parent, project.root / "kernelcache")
        project.cache = base / "cache"
        project.env["KERNELCACHE_DIR"] = str(project.cache)

        def run_as(uid, groups=(), umask=0o022, then="", **options):
            # This interpreter may lie where others cannot read, so it imports first.
            become = (
                "import ctypes, logging, dis, kernelcache._sources.local_imports;"
                "kernelcache.jit_cache(lambda: 0); os.umask(%d); os.setgroups(%r);"
                "os.setgid(%d); os.setuid(%d); %s"
            )
            return project.run("main.py", become % (umask, list(groups), uid, uid, then), **options)

        yield run_as


@as_root
def test_a_group_shares_a_setgid_folder_whatever_the_umask(project, shared):
    project.cache.mkdir()
    os.chown(project.cache, 0, 5000)
    project.cache.chmod(0o2770)
    assert shared(5001, [5000], umask=0o077).compiles == 2
    second = shared(5002, [5000], umask=0o077, then="build(3)")
    assert (second.result, second.compiles, second.warnings) == (RIGHT, 1, [])
    assert shared(5001, [5000], then="build(3)").compiles == 0


@as_root
def test_an_image_built_as_root_hits_for_another_user(project, shared):
    shared(0)
    run = shared(5001)
    assert (run.result, run.compiles, run.warnings) == (RIGHT, 0, [])


@as_root
def test_a_user_with_no_name_and_no_home_has_a_cache(project, shared):
    temporary = project.root / "tmp"
    temporary.mkdir()
    temporary.chmod(0o1777)
    env = dict.fromkeys(["HOME", "USER", "LOGNAME", "XDG_CACHE_HOME", "KERNELCACHE_DIR"])
    runs = [shared(54321, env=env | {"TMPDIR": temporary}) for _ in range(2)]
    assert [(run.compiles, run.warnings) for run in runs] == [(2, []), (0, [])]


@as_root
def test_a_strangers_world_writable_folder_is_not_used(project):
    project.run()
    os.chown(project.cache, 5001, 5001)
    project.cache.chmod(0o777)
    before = {path: path.stat().st_size for path in project.cache.rglob("*")}
    run = project.run()
    assert (run.result, run.compiles, len(run.warnings)) == (RIGHT, 2, 1)
    assert "another user" in run.warnings[0]
    assert before == {path: path.stat().st_size for path in project.cache.rglob("*")}
