"""One worker process, as its owner sees it. A crash or a hang costs the task in hand only."""

from __future__ import annotations

import contextlib
import json
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence

import kernelcache
from kernelcache._host import profiles
from kernelcache._host.environment import DEVICE, HIDDEN_GPUS, RECORD, WORKER
from kernelcache._host.messages import warn_once
from kernelcache._host.settings.config import RUN_EVENTS
from kernelcache._jobs.task import FAILED, WARNING, Precompiled, Task

# A worker may still be uploading to a remote when it is told to end.
_GRACE = 30
_START = f"import sys; sys.path.append(sys.argv[1]); import {__package__}.worker as w; w.main()"
_WARNINGS = re.compile(f"{WARNING}kernelcache: (.*)")
# How torch and CUDA's bindings fail when asked to use a GPU that is not there.
_NO_GPU = re.compile(
    r"NVIDIA driver|No CUDA GPUs|CUDA driver|with CUDA|libcuda|has no GPU|CUDA_ERROR_NO"
)
# By the worker's exit status, which is None if it was still running at the time limit.
_REMEDIES = {
    None: "raise --timeout if these compiles are only slow.",
    -signal.SIGKILL: "the workers may have run out of memory. Lower -j.",
}
_HOME = os.path.dirname(os.path.dirname(kernelcache.__file__))


class WorkerProcess:
    """Its first task starts it. Another GPU restarts it, since modules ask for one on import."""

    def __init__(self, variables: Mapping[str, str], path: Sequence[str]) -> None:
        self._variables, self._path = variables, path
        self._process: subprocess.Popen[bytes] | None = None
        self._gpu: tuple[str | None, str] = (None, "")
        # Functions that failed with a stand-in GPU, because their modules then tried to use it.
        self._need_no_gpu: set[str] = set()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115

    def _start(self, target: str | None, device: str) -> subprocess.Popen[bytes]:
        environment = {**os.environ, **self._variables}
        environment |= HIDDEN_GPUS
        environment[WORKER] = "1"
        for name in (RECORD, RUN_EVENTS, DEVICE, "KERNELCACHE_DISABLE"):
            environment.pop(name, None)
        if target:
            environment["KERNELCACHE_TARGET"] = target
        if profile := profiles.of_target(target):
            environment[DEVICE] = device or json.dumps(profile.as_dict())
        # Its own session, so that a kill takes its compilers along and Ctrl-C reaches only us.
        process = subprocess.Popen(
            [sys.executable, "-c", _START, _HOME],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output,
            env=environment,
            bufsize=0,
            start_new_session=True,
        )
        self._process, self._gpu = process, (target, device)
        self._send(list(self._path))
        return process

    def _send(self, message: object) -> None:
        assert self._process and self._process.stdin
        data = f"{json.dumps(message)}\n".encode()
        with contextlib.suppress(BrokenPipeError):  # the caller notices that no answer comes
            while data:
                data = data[self._process.stdin.write(data) :]

    def perform(self, task: Task, allowed: str, timeout: float) -> Precompiled:
        if task.device and task.op not in self._need_no_gpu:
            result = self._perform(task, allowed, timeout)
            if not (result.status == FAILED and _NO_GPU.search(result.reason)):
                return result
            self._need_no_gpu.add(task.op)
        return self._perform(task._replace(device=""), allowed, timeout)

    def _perform(self, task: Task, allowed: str, timeout: float) -> Precompiled:
        gpu = (task.target, task.device)
        if self._process and (self._gpu != gpu or self._process.poll() is not None):
            self.stop()
        started = time.monotonic()
        process = self._process or self._start(*gpu)
        assert process.stdout
        self._output.truncate(0)
        self._output.seek(0)
        self._send([task, allowed])
        answer, waiting = b"", select.poll()
        waiting.register(process.stdout, select.POLLIN)
        while not answer.endswith(b"\n") and time.monotonic() - started < timeout:
            # Its children may keep the pipe open after it has died.
            if waiting.poll(200):
                more = process.stdout.read(1 << 16)
                answer += more
                if not more:
                    process.wait()
                    break
            elif process.poll() is not None:
                break
        if answer.endswith(b"\n"):
            self._repeat_warnings()
            return Precompiled(*json.loads(answer))
        status = process.poll()
        self.stop(at_once=True)
        reason = f"it took more than {timeout:g} s" if status is None else self._crash(status)
        seconds = time.monotonic() - started
        failed = Precompiled(task.op, task.raw_key, task.target, FAILED, reason, seconds)
        return failed._replace(remedy=_REMEDIES.get(status, ""))

    def _repeat_warnings(self) -> None:
        """The worker's output is hidden, but the user must hear if it failed to store or upload."""
        descriptor = self._output.fileno()
        output = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
        for text in _WARNINGS.findall(output.decode(errors="replace")):
            warn_once(text, text)

    def _crash(self, status: int) -> str:
        how = (signal.strsignal(-status) or "").lower() if status < 0 else f"exit status {status}"
        self._output.seek(max(self._output.seek(0, os.SEEK_END) - 300, 0))
        last = self._output.read().decode(errors="replace").strip().rpartition("\n")[2]
        return f"its worker crashed ({how})" + (f": {last}" if last else "")

    def kill(self, number: int = signal.SIGKILL) -> None:
        """Any thread may call this."""
        process = self._process
        if process and process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, number)

    def stop(self, *, at_once: bool = False) -> None:
        if self._process:
            with self._process as process:
                if not at_once and process.stdin:
                    self._send(None)  # a forked child of ours may hold the pipe open
                    process.stdin.close()
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(_GRACE)
                self.kill()
            self._process = None
            self._repeat_warnings()

    def close(self) -> None:
        self.stop()
        self._output.close()
