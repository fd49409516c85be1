"""A cached function that talks to other ranks does not wait for their lock."""

import os

import pytest
from harness import needs

MAIN = """
    import datetime, os, sys, kernelcache, probe, torch
    import torch.distributed as dist
    from torch.distributed import all_reduce

    rank, wait = int(sys.argv[1]), datetime.timedelta(seconds=60)
    store = f"file://{os.getcwd()}/store"
    dist.init_process_group("gloo", store, wait, world_size=2, rank=rank)

    @kernelcache.jit_cache
    def by_module(n):
        dist.all_reduce(total := torch.tensor([n]))
        return str(total.item())

    @kernelcache.jit_cache
    def by_name(n):
        all_reduce(total := torch.tensor([n]))
        return str(total.item())

    @kernelcache.jit_cache
    def agreed():
        dist.broadcast_object_list(held := [open("tile").read() if rank == 0 else None], 0)
        return held[0]

    tiles = [agreed()]
    if rank == 0:
        with open("tile", "w") as file: file.write("128")
    probe.report([by_module(1), by_name(2), *tiles, agreed()])
    dist.barrier()
    dist.destroy_process_group()
"""


@needs("torch")
@pytest.mark.parametrize("memory_only", ["0", "1"])
def test_a_collective_inside_a_cached_function(project, memory_only):
    project.write("main.py", MAIN), project.write("tile", "64")
    env = {"GLOO_SOCKET_IFNAME": "lo", "KERNELCACHE_DISABLE": memory_only}
    ranks = [project.start("main.py", str(rank), env=env) for rank in range(2)]
    assert [rank.finish().result for rank in ranks] == [["2", "4", "64", "128"]] * 2


@needs("torch")
def test_a_collective_in_a_handler_of_logs(project):
    main = (
        MAIN.partition("    @kernelcache")[0]
        + """
    import logging

    class Together(logging.Handler):
        def emit(self, record): dist.barrier()
    (log := logging.getLogger("build")).addHandler(Together())

    @kernelcache.jit_cache
    def build():
        log.warning("compiling")
        return "kernel"

    probe.report(build())
    dist.destroy_process_group()
    """
    )
    project.write("main.py", main)
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [project.start("main.py", str(rank), env=env) for rank in range(2)]
    for run in [rank.finish() for rank in ranks]:
        assert run.result == "kernel" and "ranks may talk in it" in str(run.warnings)


def test_ranks_that_talk_through_any_library(project):
    main = """
        import os, sqlite3, time, kernelcache, probe

        @kernelcache.jit_cache
        def agreed():
            with sqlite3.connect("meeting", timeout=60, isolation_level=None) as meeting:
                meeting.execute("create table if not exists here (x)")
                meeting.execute("insert into here values (1)")
                for _ in range(2000):
                    if len(meeting.execute("select * from here").fetchall()) == 2:
                        return "both"
                    time.sleep(0.01)

        probe.report(agreed())
    """
    project.write("main.py", main)
    ranks = [project.start("main.py", env={"RANK": rank, "WORLD_SIZE": 2}) for rank in range(2)]
    assert [rank.finish().result for rank in ranks] == ["both"] * 2


def test_ranks_that_cannot_talk_compile_once(project):
    main = """
        import os, subprocess, tempfile, time, kernelcache, probe

        @kernelcache.jit_cache
        def build():
            with open(os.devnull):
                probe.compiled()
            time.sleep(1)
            with tempfile.TemporaryDirectory() as folder:
                return subprocess.check_output(["echo", "done"], cwd=folder, text=True)

        probe.report(build())
    """
    project.write("main.py", main)
    ranks = [project.start("main.py", env={"RANK": rank, "WORLD_SIZE": 3}) for rank in range(3)]
    assert sum(rank.finish().compiles for rank in ranks) == 1


@pytest.mark.parametrize(
    "wait",
    [
        'while not os.path.exists("built"): time.sleep(0.01)',
        'while True:\n        try: return open("built").read()\n'
        "        except OSError: time.sleep(0.01)",
        'while not os.path.exists("built"): pass',
        'while not any(map(os.path.isfile, ["built"])): threading.Event().wait(0.01)',
        "for _ in range(999):\n        if is_built(): break\n        threading.Event().wait(0.01)",
        "for _ in [0] * 999:\n        if is_built(): break\n        nap()",
        'ready = lambda: os.path.exists("built")\n    while not ready(): pass',
        'any(os.listdir(".").count("built") for _ in itertools.count())',
        "wait_again()",
        'os.environ["RANK"] == "0" or BUILT.wait()',
        'while True:\n        try: io.FileIO("built").close(); break\n        except OSError: pass',
        'while subprocess.run(["cat", "built"], capture_output=True).returncode: pass',
    ],
)
def test_a_rank_that_polls_gets_its_file_on_a_warm_run_too(wait, project):
    main = f"""
import io, itertools, os, subprocess, threading, time, kernelcache, probe

BUILT = threading.Event()  # as a thread that watches for the file would set it
def is_built(): return os.path.exists("built")
def nap(): time.sleep(0.01)
def wait_again(): return os.path.exists("built") or time.sleep(0.01) or wait_again()

@kernelcache.jit_cache
def build():
    if os.environ["RANK"] == "0":
        with open("new", "w") as file: file.write("kernel")
        os.rename("new", "built")
    {wait}
    return open("built").read()

probe.report(build())
"""
    project.write("main.py", main)
    alone = [project.run("main.py", env={"RANK": 0, "WORLD_SIZE": 1}) for _ in range(2)]
    assert [run.warnings for run in alone] == [[], []]
    for _ in range(2):
        (project.root / "built").unlink()
        first = project.run("main.py", env={"RANK": 0, "WORLD_SIZE": 2})
        assert "a loop that may wait" in first.warnings[0]
        assert (project.root / "built").read_text() == "kernel"


def test_loops_that_do_not_wait_keep_the_shortcut_among_ranks(project):
    main = """
        import os, kernelcache, probe

        @kernelcache.jit_cache
        def build(n):
            probe.compiled()
            for name in ("absent", "tile"):
                if os.path.exists(name):
                    break
            while n % 2:
                n += 1
            return text(name, n)

        def text(name, n):
            parts = []
            for _ in range(n):
                with open(name) as file:
                    parts.append(file.read())
            return "".join(parts)

        probe.report(build(1))
    """
    project.write("main.py", main), project.write("tile", "64")
    runs = [project.run("main.py", env={"RANK": rank, "WORLD_SIZE": 2}) for rank in range(2)]
    assert [(run.result, run.compiles) for run in runs] == [("6464", 1), ("6464", 0)]


LOCKED = """
    import contextlib, fcntl, os, sys, threading, time, kernelcache, probe
    THREADS = threading.RLock()

    @contextlib.contextmanager
    def locked():
        THREADS.acquire()
        with open("build.lock", "a") as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            yield
        THREADS.release()

    @kernelcache.jit_cache
    def build():
        open("entered", "w").close()
        with locked():
            return "kernel"

    def after(name):
        while not os.path.exists(name):
            time.sleep(0.01)

    def holder():
        with locked():
            open("held", "w").close()
            after("entered")
            return build()

    def other():
        return after("held") or build()

    (thread := threading.Thread(target=other if sys.argv[1] == "both" else None)).start()
    probe.report(other() if sys.argv[1] == "other" else holder())
    thread.join()
"""


@pytest.mark.parametrize("roles", [["holder", "other"], ["both"]], ids=["processes", "threads"])
def test_a_caller_does_not_wait_for_a_compile_that_needs_its_lock(project, roles):
    project.write("main.py", LOCKED)
    env = {"KERNELCACHE_LOCK_TIMEOUT": "20s"}
    runs = [one.finish() for one in [project.start("main.py", role, env=env) for role in roles]]
    assert [(run.result, run.warnings) for run in runs] == [("kernel", [])] * len(roles)


@pytest.mark.parametrize("mode", ["w", "a"])
def test_a_call_that_feeds_a_named_pipe_runs_each_time(project, mode):
    main = f"""
        import os, kernelcache, probe

        @kernelcache.jit_cache
        def build():
            with open("pipe", "{mode}") as pipe:
                pipe.write("kernel")
            return "sent"

        reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
        probe.report([build(), os.read(reader, 99).decode()])
    """
    project.write("main.py", main), os.mkfifo(project.root / "pipe")
    assert [project.run("main.py").result for _ in range(2)] == [["sent", "kernel"]] * 2


def test_a_call_whose_python_child_feeds_a_named_pipe_runs_each_time(project):
    main = """
        import os, subprocess, sys, kernelcache, probe

        @kernelcache.jit_cache
        def build():
            subprocess.run([sys.executable, "feed.py"], check=True)
            return "sent"

        reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
        probe.report([build(), os.read(reader, 99).decode()])
    """
    project.write("feed.py", "import os\nos.write(os.open('pipe', os.O_WRONLY), b'kernel')")
    project.write("main.py", main), os.mkfifo(project.root / "pipe")
    assert [project.run("main.py").result for _ in range(2)] == [["sent", "kernel"]] * 2
