"""The worker pool: `prefetch`, its size, Ctrl-C, and the line of progress."""

import os
import pty
import signal
import subprocess
import sys
import threading
import time

import pytest
from harness import is_running, wait_until

import kernelcache
from kernelcache import adapter
from kernelcache._engine.workers import pool
from kernelcache._host import capacity

SQUARES = """
    import os, sys, time, probe
    from kernelcache import adapter

    class Square(adapter.Compile):
        op, dsl = "square", "test"

        def __init__(self, n):
            self.n = n

        def key(self, inputs):
            inputs.argument("n", self.n)

        def build(self, out, inputs):
            probe.compiled()
            during(self.n)
            out.add("square", bytes([self.n**2]))
            return self.n**2

        def load(self, artifact):
            return artifact["square"][0]
"""


class Job(adapter.Compile):
    op, dsl = "job", "test"

    def __init__(self, n, work):
        self.n, self.work = n, work

    def key(self, inputs):
        inputs.argument("n", self.n)

    def build(self, out, inputs):
        self.work(self.n)
        out.add("n", bytes([self.n]))
        return self.n

    def load(self, artifact):
        return artifact["n"][0]


def test_prefetch_builds_side_by_side_and_leaves_errors_to_the_later_call():
    together, built = threading.Barrier(3), []

    def work(n):
        built.append(n)
        if n < 3:
            together.wait(60)
        if n == 5:
            raise KeyError("bad")

    jobs = [Job(n, work) for n in range(6)]
    with kernelcache.override(jobs=3):
        with kernelcache.no_compile():
            adapter.prefetch(jobs)
        assert built == []
        adapter.prefetch(iter(jobs))
    assert [adapter.cached(job) for job in jobs[:5]] == [0, 1, 2, 3, 4]
    assert sorted(built) == [0, 1, 2, 3, 4, 5]
    with pytest.raises(KeyError):
        adapter.cached(jobs[5])
    assert not [one for one in threading.enumerate() if one.name == "kernelcache-pool"]


def test_one_job_means_no_thread_and_a_prefetch_inside_another_waits_for_nobody():
    threads = set()
    with kernelcache.override(jobs=1):
        adapter.prefetch(Job(n, lambda _: threads.add(threading.get_ident())) for n in range(3))
    assert threads == {threading.get_ident()}
    inner = []

    def outer(n):
        adapter.prefetch(Job(n * 10 + k, inner.append) for k in range(2))

    with kernelcache.override(jobs=2):
        adapter.prefetch(Job(n, outer) for n in (3, 4))
    assert sorted(inner) == [30, 31, 40, 41]


def test_no_compile_runs_beside_a_benchmark_of_another_thread():
    running, seen = set(), []

    def work(n):
        running.add(n)
        time.sleep(0.05)
        running.remove(n)

    def compiles():
        with kernelcache.override(jobs=2):
            adapter.prefetch(Job(n, work) for n in range(12))

    thread = threading.Thread(target=compiles)
    thread.start()
    wait_until(lambda: running)
    with pool.quiet():
        for _ in range(20):
            seen += running
            time.sleep(0.01)
        assert thread.is_alive()
    thread.join()
    assert seen == []


def test_two_processes_divide_the_work_and_neither_waits_while_work_is_left(project):
    project.write(
        "main.py",
        SQUARES
        + """
    def during(n):
        open(f"began-{n}", "w").close()
        while not all(os.path.exists(f"began-{k}") for k in range(4)):
            time.sleep(0.01)

    adapter.prefetch(map(Square, range(4)))
    probe.report([adapter.cached(Square(n)) for n in range(4)])
    """,
    )
    ranks = [project.start(env={"KERNELCACHE_JOBS": 2}) for _ in "ab"]
    runs = [one.finish(timeout=100) for one in ranks]
    assert [(run.result, run.compiles) for run in runs] == [([0, 1, 4, 9], 2)] * 2
    assert "error" not in {event["outcome"] for event in project.events()}


def test_a_fork_that_dies_costs_nothing_but_its_task():
    def elsewhere(n):
        if n == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return os.getpid()

    tasks, found = [lambda n=n: pool.in_fork(n) or "here" for n in range(6)], {}
    with kernelcache.override(jobs=6):
        pool.run(tasks, lambda n, result, _: found.update({n: result}), in_forks=[elsewhere] * 6)
    assert found.pop(2) == "here"
    assert len(found) == 5 and os.getpid() not in found.values() and set(found.values()) != {"here"}


@pytest.mark.parametrize("send", [os.killpg, os.kill], ids=["terminal", "kill"])
@pytest.mark.parametrize("jobs", [2, 6], ids=["threads", "forks"])
def test_ctrl_c_leaves_no_worker_and_no_compiler_behind(project, jobs, send):
    project.write(
        "main.py",
        """
        import subprocess, threading, probe
        from kernelcache._engine.workers import pool

        def compiler():
            subprocess.run(["sh", "-c", "echo $$ $PPID >> pids; exec sleep 90"], check=True)

        try:
            tasks = [lambda: pool.in_fork() or compiler()] * 20
            pool.run(tasks, lambda *_: None, in_forks=[compiler] * 20)
        except KeyboardInterrupt:
            probe.report(threading.active_count())
        """,
    )
    pids = project.write("pids", "")
    job = project.start(env={"KERNELCACHE_JOBS": jobs}, start_new_session=True)
    wait_until(lambda: pids.read_text().count("\n") == jobs)
    send(job.process.pid, signal.SIGINT)
    assert job.finish(timeout=60).result == 1
    wait_until(lambda: not any(map(is_running, pids.read_text().split())), timeout=5)


GIB = 1 << 30


@pytest.mark.parametrize(
    ("files", "variables", "expected"),
    [
        ({}, {}, 16),
        ({"cgroup/pod/cpu.max": "350000 100000", "cgroup/pod/job/cpu.max": "max 100000"}, {}, 4),
        (
            {"cgroup/cpu/cpu.cfs_quota_us": "200000", "cgroup/cpu/cpu.cfs_period_us": "100000"},
            {},
            2,
        ),
        ({"cgroup/cpu/cpu.cfs_quota_us": "-1", "cgroup/cpu/cpu.cfs_period_us": "100000"}, {}, 16),
        ({"proc/meminfo": "MemFree: 1 kB\nMemAvailable:  1572864 kB"}, {}, 3),
        (
            {
                "cgroup/pod/memory.max": 8 * GIB,
                "cgroup/pod/memory.current": 7 * GIB,
                "cgroup/pod/memory.stat": f"anon 1\nfile {2 * GIB}",
            },
            {},
            6,
        ),
        ({}, {"LOCAL_WORLD_SIZE": "8"}, 2),
        ({}, {"LOCAL_WORLD_SIZE": "64"}, 1),
        ({}, {"SLURM_STEP_TASKS_PER_NODE": "8(x2),4"}, 2),
        ({}, {"SLURM_TASKS_PER_NODE": "8"}, 16),
        ({}, {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 16),  # bound to 16 of the 64 cores
        ({}, {"LOCAL_WORLD_SIZE": "8", "KERNELCACHE_JOBS": " 24\r"}, 24),
        ({}, {"KERNELCACHE_JOBS": "Auto"}, 16),
        ({}, {"KERNELCACHE_JOBS": "-1"}, 16),
    ],
)
def test_the_size_follows_what_the_host_has_room_for(
    project, monkeypatch, files, variables, expected
):
    for name, text in {"proc/self/cgroup": "2:cpu,cpuacct:/docker/1\n0::/pod/job", **files}.items():
        project.write(name, f"{text}\n")
    monkeypatch.setattr(capacity, "PROC", f"{project.root}/proc")
    monkeypatch.setattr(capacity, "CGROUPS", f"{project.root}/cgroup")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert pool.size() == expected


def test_a_long_wait_shows_on_a_terminal_and_nowhere_else(project):
    project.write(
        "main.py",
        SQUARES
        + """
    Square.op = "square\\x1b[31m"
    during = lambda n: time.sleep(float(sys.argv[1]) * n)
    adapter.prefetch(map(Square, range(2)))
    """,
    )

    def at_terminal(seconds):
        ours, theirs = pty.openpty()
        env = project.env | {"TERM": "xterm", "KERNELCACHE_DIR": f"{project.base}/{seconds}"}
        with open(ours, "rb", 0) as screen, open(theirs, "wb", 0) as stream:
            command = [sys.executable, "main.py", str(seconds)]
            subprocess.run(command, stderr=stream, env=env, cwd=project.root, check=True)
            return screen.read(1 << 16).decode().replace("@compile\r\n", "")

    to_file = project.start("main.py", 4)
    assert at_terminal(0.3) == ""
    shown = at_terminal(4)
    assert "\rkernelcache: 3 s, compiled 1/2, waiting for square?[31m\x1b[K\r" in shown
    assert shown.endswith("\r\x1b[K\r")
    assert to_file.finish().stderr == "@compile\n" * 2
