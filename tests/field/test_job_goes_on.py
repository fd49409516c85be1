"""Through each adapter, a broken cache costs a compile and one warning, and never the job."""

import os
import shutil
import signal

import pytest
import servers
from field_harness import all_but, as_root, cold, pytest_generate_tests, warm  # noqa: F401
from harness import lock_waiters, needs, wait_until

HOLD = "probe.during_compile(lambda: wait_while('hold'))"


def holder(field, before=HOLD, code="ask(1)"):
    field.write("hold", "")
    started = field.fork(code, before=before)
    wait_until(lambda: started.so_far().compiles)
    return started


@pytest.mark.parametrize("count", [4, pytest.param(16, marks=pytest.mark.slow)])
def test_racing_processes_and_their_threads_compile_once(cold, count):
    # Helion's front end fails in two threads at once, with or without us.
    threads = f"""if True:
        from concurrent.futures import ThreadPoolExecutor
        import gc
        gc.disable()  # in Python 3.11, a collection can break ast.parse in another thread
        pool = ThreadPoolExecutor({1 if cold.adapter == "helion" else 2})
        probe.report(list(pool.map(lambda k: run(build(k)), [1, 1])))
    """
    racers = [holder(cold, code=threads), *(cold.fork(threads) for _ in range(count - 1))]
    wait_until(lambda: lock_waiters(cold.cache) >= count - 1)
    (cold.root / "hold").unlink()
    runs = [racer.finish() for racer in racers]
    assert [(run.result, run.warnings) for run in runs] == [([222, 222], [])] * count
    assert sum(run.compiles for run in runs) == cold.once
    assert sum(event["outcome"] == "waited" for event in cold.events()) >= count - 1


def test_a_waiter_takes_over_from_a_killed_holder_whose_child_lives_on(cold):
    forks = "probe.during_compile(lambda: (os.fork(), wait_while('hold'), os._exit(0)))"
    try:
        first, waiter = holder(cold, forks), cold.fork()
        wait_until(lambda: lock_waiters(cold.cache))
        first.stop()
        cold.check(waiter.finish(timeout=100), [222], 1)
    finally:
        (cold.root / "hold").unlink()


def test_a_waiter_outlasts_a_stopped_holder_and_still_stores(cold):
    holder(cold).process.send_signal(signal.SIGSTOP)
    cold.check(cold.job(KERNELCACHE_LOCK_TIMEOUT=0.1), [222], 1, warnings=1)
    assert "lock_timeout" in [event["outcome"] for event in cold.events()]
    cold.check(cold.job(), [222], 0)


def test_one_compile_repairs_each_kind_of_damage(warm):
    for damaged in (
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: bytes(len(data)),
        lambda data: data[:-99] + bytes([data[-99] ^ 1]) + data[-98:],
    ):
        for entry in warm.entries("result") + warm.entries("shortcut"):
            entry.write_bytes(damaged(entry.read_bytes()))
        shutil.rmtree(warm.env["TORCHINDUCTOR_CACHE_DIR"], ignore_errors=True)  # or it answers
        warm.check(warm.job(), [222], 1, warnings=1)
        assert "damaged" in warm.reasons()
    warm.check(warm.job(), [222], 0)


def test_a_folder_that_is_a_file(cold):
    cold.cache.write_text("mine")
    cold.check(cold.job(), [222], 1, warnings=1)
    assert cold.cache.read_text() == "mine"


def test_a_folder_deleted_during_the_run(warm):
    code = """if True:
        import shutil
        loaded = build(1)
        probe.during_compile(lambda: shutil.rmtree(os.environ["KERNELCACHE_DIR"], True))
        probe.report([run(build(2)), run(loaded)])
    """
    warm.check(warm.job(code), [444, 222], 1)
    assert warm.entries("result")


@as_root
def test_a_full_disk(cold):
    cold.cache.mkdir()
    full = "mount('-t', 'tmpfs', '-o', 'size=4k', 'tmpfs', '../cache')\n"
    run = cold.job(before=full + "open('../cache/ballast', 'w').write('x')")
    cold.check(run, [222], 1, warnings=1)
    assert "no space" in run.warnings[0]


@as_root
def test_a_read_only_folder(warm):
    read_only = "mount('--bind', '-o', 'ro', '../cache', '../cache')"
    warm.check(warm.job(before=read_only), [222], 0)
    warm.check(warm.job("ask(1, 2)", before=read_only), [222, 444], 1, warnings=1)


def test_a_file_system_without_locks(cold):
    no_locks = "import fcntl; fail(fcntl, 'fcntl', 'ENOLCK')"
    cold.check(cold.job(before=no_locks), [222], 1, warnings=1)
    cold.check(cold.job(before=no_locks), [222], 0)


def test_stale_file_handles(warm):
    stale = "fail(os, 'read', 'ESTALE'), fail(os, 'replace', 'ESTALE')"
    warm.check(warm.job(before=stale), [222], 1, warnings=1)


def for_others(field):
    """The libraries' own folders and the temporary one, which any user may write."""
    for name in ("own", "tmp"):
        (field.base / name).mkdir()
        (field.base / name).chmod(0o777)
    field.env["TMPDIR"] = str(field.base / "tmp")


@as_root
def test_a_user_with_no_name_and_no_home(cold):
    for_others(cold)
    cold.env |= dict.fromkeys(["HOME", "USER", "LOGNAME", "XDG_CACHE_HOME", "KERNELCACHE_DIR"])
    for compiled in (1, 0):
        cold.check(cold.job(before="become(54321)"), [222], compiled)


@as_root
def test_the_cache_and_the_temporary_folder_are_noexec(warm):
    for_others(warm)
    noexec = "[mount('--bind', '-o', 'noexec', path, path) for path in ('../cache', '../tmp')]"
    # TileLang itself loads what it compiles from the temporary folder.
    ks = [1] if warm.adapter == "tilelang" else [1, 2]
    warm.check(warm.job(f"ask(*{ks})", before=noexec), [222 * k for k in ks], len(ks) - 1)


@as_root
def test_a_group_shares_a_setgid_folder(cold):
    for_others(cold)
    cold.cache.mkdir()
    os.chown(cold.cache, 0, 5000)
    cold.cache.chmod(0o2770)
    for uid, compiled in ((5001, 1), (5002, 0)):
        own = {name: f"{path}{uid}" for name, path in cold.env.items() if "/own/" in path}
        cold.check(cold.job(before=f"become({uid}, [5000], 0o077)", **own), [222], compiled)


@as_root
def test_an_image_built_as_root_hits_for_another_user(warm):
    for_others(warm)
    warm.check(warm.job(before="become(5001)"), [222], 0)


FAILING = """
def fail():
    raise error("in the compiler")

probe.during_compile(fail)
for error in (RuntimeError, KeyboardInterrupt):
    try:
        ask(1)
    except BaseException as caught:
        probe.report([type(caught).__name__, "in the compiler" in str(caught)])
wait_while("hold")
"""


def test_a_compile_that_raises_leaves_no_entry_and_no_lock(cold):
    plain = cold.uncached(FAILING)
    failed = holder(cold, "", FAILING)
    wait_until(lambda: len(failed.so_far().results) == 2)
    assert (failed.so_far().results, failed.so_far().compiles) == (plain.results, 2)
    assert plain.results[1] == ["KeyboardInterrupt", True]
    assert cold.entries("result") == cold.entries("shortcut") == []
    cold.check(cold.job(KERNELCACHE_LOCK_TIMEOUT=60), [222], 1)


def test_trimming_keeps_both_limits_and_harms_no_loaded_kernel(warm):
    def used():
        sizes = [path.stat().st_size for path in warm.cache.rglob("*") if path.is_file()]
        return len(sizes), sum(sizes)

    # Where the folder holds nothing but one entry, the next must still fit.
    files, size = max(used()[0], 3), used()[1] + 1024
    code = f"""if True:
        loaded = build(1)
        kernelcache.configure(max_files={files}, max_size={size})
        probe.report([run(build(2)), run(loaded)])
    """
    warm.check(warm.job(code), [444, 222], 1)
    assert used()[0] <= files and used()[1] <= size


REMOTES = {
    "hangs": lambda connection: connection.makefile("rb").read(),
    "denies": lambda connection: (connection.recv(65536), connection.sendall(b"-NOAUTH no\r\n")),
    "talks nonsense": lambda connection: (connection.recv(65536), connection.sendall(b"\xff\r\n")),
    "is down": lambda connection: None,
}


@needs("redis")
@pytest.mark.parametrize(
    "fault",
    [name if name == "hangs" else pytest.param(name, marks=pytest.mark.slow) for name in REMOTES],
)
def test_a_remote_that(cold, fault):
    with servers.Listener(REMOTES[fault]) as listener:
        port = servers.free_port() if fault == "is down" else listener.port
        remote = {"KERNELCACHE_REMOTE": f"redis://127.0.0.1:{port}"}
        run = cold.job(KERNELCACHE_REMOTE_TIMEOUT=0.2 if fault == "hangs" else 30, **remote)
    cold.check(run, [222], 1, warnings=1)
    assert "needs a library" not in run.warnings[0]
    assert ("no answer in 0.2 s" in run.warnings[0]) == (fault == "hangs")
    cold.check(cold.job(), [222], 0)


@as_root
def test_a_strangers_world_writable_folder_is_not_used(warm):
    os.chown(warm.cache, 5001, 5001)
    warm.cache.chmod(0o777)
    before = sorted(warm.cache.rglob("*"))
    run = warm.job()
    warm.check(run, [222], 1, warnings=1)
    assert "another user" in run.warnings[0]
    assert sorted(warm.cache.rglob("*")) == before


@all_but("bytes", "vllm")
def test_a_wrapper_that_hides_the_parameters_of_what_we_hook_does_not_fail_the_job(cold):
    before = "enable_below_wrappers()"
    if cold.adapter == "numba_cuda":  # it needs a fix before its import
        before = f"import numba_probe; numba_probe.counted_cuda(); {before}"
    runs = [cold.run("main.py", "ask(1)", before) for _ in range(2)]
    assert [run.result for run in runs] == [[222], [222]]
    assert runs[1].warnings or not runs[1].compiles, "the cache is off in silence"
