"""`run --ahead`: idle cores compile what a recording lists, while the job starts.

One process beside the job owns the workers, and ends when the job does.
`_engine/waiting.py` has the job's side.
"""

from __future__ import annotations

import collections
import contextlib
import os
import select
import shutil
import signal
import socket
import tempfile
import threading
from collections.abc import Mapping, Sequence

from kernelcache._engine.sinks import recorder
from kernelcache._engine.waiting import pause_socket
from kernelcache._host import capacity, target
from kernelcache._host.environment import AHEAD
from kernelcache._host.profiles import Profile
from kernelcache._host.recording import Recorded
from kernelcache._host.settings.config import PREFIX, as_variables, settings
from kernelcache._jobs import detached, replay, schedule
from kernelcache._jobs import task as tasks
from kernelcache._jobs.process import WorkerProcess

# Seconds between looks at whether the job is still there.
_POLL = 0.05


def start(recorded: Sequence[Recorded], environment: Mapping[str, str]) -> dict[str, str]:
    """For the job that this process is about to become. Returns its further variables.

    Raises OSError and NoCache.
    """
    schedule.store_to_fill()
    folder, job = tempfile.mkdtemp(prefix="kernelcache-ahead-"), os.getpid()

    def work() -> None:
        try:
            _own_workers(listener, folder, job, recorded)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    try:
        with socket.socket(socket.AF_UNIX) as listener:
            with pause_socket(folder) as address:
                listener.bind(address)
            listener.listen()
            detached.start(work, environment)
    except OSError:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return {AHEAD: folder}


def _own_workers(
    listener: socket.socket, folder: str, job: int, recorded: Sequence[Recorded]
) -> None:
    arch = settings().target or target.present_arch()
    here = _this_gpu(recorded, arch)
    left = collections.deque(replay.plan(recorded, [arch] if arch else [], here)[0])
    # The job keeps a core, and half of the memory that is free before it has loaded anything.
    count = settings().jobs or max(capacity.jobs(2 * capacity.PROCESS_BYTES) - 1, 1)
    variables = as_variables(leave_out=["target"]) | {AHEAD: folder, f"{PREFIX}JOBS": "1"}
    workers = [WorkerProcess(variables, ()) for _ in range(min(count, len(left)))]

    def work(worker: WorkerProcess) -> None:
        with contextlib.closing(worker), contextlib.suppress(IndexError, OSError):
            while True:
                worker.perform(left.popleft(), tasks.AHEAD, schedule.TIMEOUT)

    threads = [threading.Thread(target=work, args=(one,), daemon=True) for one in workers]
    benchmarks: list[socket.socket] = []
    try:
        for thread in threads:
            thread.start()
        while _is_running(job) and any(thread.is_alive() for thread in threads):
            ready = select.select([listener, *benchmarks], [], [], _POLL)[0]
            new = [listener.accept()[0]] if listener in ready else []
            for ended in {*ready} - {listener}:
                ended.close()
                benchmarks.remove(ended)
            benchmarks += new
            # Again on each turn, for a worker that has started since.
            for worker in workers if benchmarks or ready else ():
                worker.kill(signal.SIGSTOP if benchmarks else signal.SIGCONT)
            for connection in new:
                with contextlib.suppress(OSError):
                    connection.send(b".")
    finally:
        left.clear()
        for worker in workers:
            worker.kill()
        for thread, worker in zip(threads, workers, strict=True):
            while thread.is_alive():
                worker.kill()
                thread.join(_POLL)


def _this_gpu(recorded: Sequence[Recorded], arch: str | None) -> list[Profile]:
    """Asking the driver takes a second, so a recording from this model is taken at its word."""
    models = {one.device.name for one in recorded if one.device}
    if models == {gpu.model for gpu in target.gpus()}:
        return []
    return list(filter(None, [recorder.device_for(arch)]))


def _is_running(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()[0] not in (b"Z", b"X")
    except (OSError, IndexError):
        return False
