"""Starts the workers, and hears what they say."""

import collections
import contextlib
import fcntl
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from worker import THREADS


class Failed(Exception):
    pass


class Crew:
    def __init__(self, hosts, seed, hang_limit):
        self.hosts, self._seed, self.hang_limit = hosts, seed, hang_limit
        self._host_of = {name: host for host in hosts for name in host.workers}
        self._reading, self._writing = os.pipe()
        # A small pipe keeps the workers from running far ahead of the faults.
        fcntl.fcntl(self._writing, fcntl.F_SETPIPE_SZ, 4096)
        self._unread, self._heard, self._killed = b"", {}, []
        self.workers, self.figures, self.operations = {}, {}, 0
        self.outcomes, self.tags = collections.Counter(), collections.Counter()
        for name in self._host_of:
            self._start(name)

    def _start(self, name):
        script, seed = Path(__file__).with_name("worker.py"), [self._seed, name, len(self._killed)]
        self.workers[name] = subprocess.Popen(
            [sys.executable, script, name, str(seed), *["cute"] * ("cute" in name)],
            stdin=subprocess.PIPE,
            stdout=self._writing,
            stderr=self._writing,
            bufsize=0,
            env=self._host_of[name].env,
            start_new_session=True,
        )

    def go(self, *names):
        for name in names or self.workers:
            self.workers[name].stdin.write(b"go\n")
            self._heard |= {f"{name}.{index}": time.monotonic() for index in range(THREADS)}

    def rest(self):
        """Stops all threads, and returns each worker's figures."""
        self.figures = {}
        for worker in self.workers.values():
            worker.stdin.write(b"rest\n")
        self.listen(lambda: len(self.figures) == len(self.workers) and not self._orphans())
        return self.figures

    def kill(self, name):
        """Its forked children live on."""
        self._check(name)
        self.workers[name].kill()
        self._replace(name)

    def kill_host(self, host):
        """All its processes die, and leave their leases behind. A new host starts cold."""
        for name in host.workers:
            self._check(name)
            os.killpg(self.workers[name].pid, signal.SIGSTOP)  # or they would start new helpers
        _kill_all(host.helpers())
        for name in host.workers:
            os.killpg(self.workers[name].pid, signal.SIGKILL)
        shutil.rmtree(host.cache, ignore_errors=True)
        for name in host.workers:
            self._replace(name)

    def _replace(self, name):
        worker = self.workers[name]
        worker.wait()
        worker.stdin.close()
        self._killed.append(worker.pid)
        self._start(name)
        self.go(name)

    @property
    def kills(self):
        return len(self._killed)

    def _orphans(self):
        found = []
        for path in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                state, _, _, session = path.read_text().rpartition(")")[2].split()[:4]
                if int(session) in self._killed and state != "Z" and self._is_ours(path.parent):
                    found.append(int(path.parent.name))
        return found

    def _is_ours(self, process):
        """A killed worker's number may have gone to a stranger since."""
        return (process / "fd/1").stat().st_ino == os.fstat(self._writing).st_ino

    def listen(self, until):
        while not until():
            *lines, self._unread = (self._unread + self._read(0.02)).split(b"\n")
            for index, line in enumerate(lines):
                if not line.startswith((b"@op ", b"@rest ")):
                    raise Failed(self._story(lines[index:]))
                self._note(*line.decode().split(" ", 2))
            for name in self.workers:
                self._check(name)
            thread = min(self._heard, key=self._heard.get)
            if time.monotonic() - self._heard[thread] > self.hang_limit:
                for pid in self._orphans():
                    os.kill(pid, signal.SIGUSR1)
                os.killpg(self.workers[thread.partition(".")[0]].pid, signal.SIGUSR1)
                raise Failed(self._story([b"hang: thread %s is silent" % thread.encode()]))

    def _note(self, kind, name, text):
        if kind == "@rest":
            self.figures[name] = json.loads(text)
            return
        outcome, *tags = text.split()
        self._heard[name] = time.monotonic()
        self.operations += 1
        self.outcomes[outcome] += 1
        self.tags.update(tags)
        if outcome == "remote_hit":
            self.tags[f"from {self._host_of[name.partition('.')[0]].remote}"] += 1

    def _check(self, name):
        if (status := self.workers[name].poll()) is not None:
            raise Failed(self._story([b"worker %s ended with status %d" % (name.encode(), status)]))

    def _read(self, timeout):
        is_ready = select.select([self._reading], [], [], timeout)[0]
        return os.read(self._reading, 4096) if is_ready else b""

    def _story(self, lines):
        """With what follows, since a traceback comes in pieces."""
        text, deadline = b"\n".join([*lines, self._unread]), time.monotonic() + 0.2
        while time.monotonic() < deadline:
            text += self._read(0.02)
        lines = text.decode(errors="replace").splitlines()
        return "\n".join(line for line in lines if not line.startswith("@op "))

    def close(self):
        for worker in self.workers.values():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)
            worker.wait()
        _kill_all(self._orphans())
        _kill_all(pid for host in self.hosts for pid in host.helpers())


def _kill_all(pids):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
