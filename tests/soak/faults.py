"""What happens to the workers and their folder. A fault lasts for operations, not for a time."""

import collections
import contextlib
import errno
import os
import resource
import signal
import subprocess
import sys

from crew import Failed

# Dealt again and again in a seeded order, so that even a short run has each.
DECK = {"flip": 22, "flip_other": 3, "cut": 3, "kill": 4, "stop": 3, "fill": 1}
DECK |= {"gc": 2, "clear": 1, "inspect": 1}
REMOTE_DECK = {"kill_host": 2, "kill_helper": 1, "kill_server": 1, "stop_server": 1}
_INSPECTIONS = (["verify", "--repair"], ["stats"], ["why"], ["ls", "-a"], ["report", "-o", "-"])


class Faults:
    """`disk` is a small file system that holds the caches. Without one, a limit stands in."""

    def __init__(self, crew, mortal, rng, servers, disk):
        self._crew, self._mortal, self._rng = crew, mortal, rng
        self._servers, self._disk = servers, disk
        self._host = crew.hosts[0]  # the one that the current fault hits
        self._deck, self._commands = [], []
        # What is to be undone, and after how many more faults.
        self._lasting = {}
        self.counts = collections.Counter()

    def strike(self):
        for kind, (left, undo) in list(self._lasting.items()):
            self._lasting[kind] = (left - 1, undo)
            if not left:
                self._lasting.pop(kind)[1]()
        if "fill" in self._lasting:  # trimming makes room
            self._fill_up()
        if not self._deck:
            self._deck = list(
                collections.Counter(DECK | (REMOTE_DECK if self._servers else {})).elements()
            )
            self._rng.shuffle(self._deck)
        kind, self._host = self._deck.pop(), self._rng.choice(self._crew.hosts)
        # Drawn here, so that the sequence of faults does not depend on what each one finds.
        self.counts[kind] += getattr(self, f"_{kind}")(self._rng.random()) is not False

    def calm(self):
        while self._lasting:
            self._lasting.popitem()[1][1]()
        while self._commands:
            self._finish_command()

    def _last(self, kind, count, undo):
        if kind in self._lasting:
            self._lasting[kind][1]()
        self._lasting[kind] = (count, undo)

    def _kill(self, draw):
        self._crew.kill(_pick(self._mortal, draw))

    def _stop(self, draw):
        worker = _pick(list(self._crew.workers.values()), draw)
        self._last("stop", 6, lambda: worker.send_signal(signal.SIGCONT))
        worker.send_signal(signal.SIGSTOP)

    def _kill_host(self, draw):
        hosts = [host for host in self._crew.hosts if {*host.workers} <= {*self._mortal}]
        self._crew.kill_host(_pick(hosts, draw))

    def _kill_helper(self, draw):
        with contextlib.suppress(IndexError, ProcessLookupError):
            os.kill(_pick(self._host.helpers(), draw), signal.SIGKILL)
            return True
        return False

    def _kill_server(self, _):
        server = self._servers[self._host.remote]
        self._last("server", 3, server.start)
        server.stop()

    def _stop_server(self, _):
        server = self._servers[self._host.remote]
        self._last("server", 3, lambda: server.process.send_signal(signal.SIGCONT))
        server.process.send_signal(signal.SIGSTOP)

    def _fill(self, _):
        self._last("fill", 4, self._make_room)
        self._fill_up()

    def _fill_up(self):
        if not self._disk:
            self._limit_files(4096)
            return
        try:
            with open(self._disk / "filler", "ab", buffering=0) as file:
                while True:
                    file.write(bytes(1 << 20))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise

    def _make_room(self):
        if self._disk:
            (self._disk / "filler").unlink()
        else:
            self._limit_files(resource.getrlimit(resource.RLIMIT_FSIZE)[0])

    def _limit_files(self, size):
        for worker in self._crew.workers.values():
            hard = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
            resource.prlimit(worker.pid, resource.RLIMIT_FSIZE, (size, hard))

    def _flip(self, draw):
        return _damage(self._host.cache.glob("entries-v1/*/[0-9a-f]*"), draw, _flip_bit)

    def _flip_other(self, draw):
        """The lock's tally, the evicted list, events and memos."""
        patterns = ("lock", "evicted-v1", "events-v1/*", "hashes-v1/*")
        return _damage(
            [path for p in patterns for path in self._host.cache.glob(p)], draw, _flip_bit
        )

    def _cut(self, draw):
        entries = self._host.cache.glob("entries-v1/*/[0-9a-f]*")
        return _damage(entries, draw, lambda file, bit: file.truncate(bit // 8))

    def _gc(self, draw):
        self._run("gc", *_pick((["--max-files=40"], ["--max-size=1M"], ["--older-than=1s"]), draw))

    def _clear(self, _):
        self._run("clear")

    def _inspect(self, draw):
        self._run(*_pick(_INSPECTIONS, draw))

    def _run(self, *args):
        if len(self._commands) > 1:
            self._finish_command()
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
        command = [sys.executable, "-m", "kernelcache", *args]
        self._commands.append(
            subprocess.Popen(
                command, env=self._host.env, stderr=subprocess.PIPE, text=True, **streams
            )
        )

    def _finish_command(self):
        command = self._commands.pop(0)
        try:
            said = command.communicate(timeout=self._crew.hang_limit)[1]
        except subprocess.TimeoutExpired:
            command.kill()
            raise Failed(f"hang: {command.args[2:]}") from None
        if command.returncode or said not in ("", "No entries.\n"):
            raise Failed(f"{command.args[2:]} ended with status {command.returncode}: {said}")

    def collect(self, host):
        """A plain `gc`, to its end."""
        self._host = host
        self._run("gc")
        self.calm()

    def close(self):
        for command in self._commands:
            command.kill()
            command.wait()


def _pick(items, draw):
    return items[int(draw * len(items))]


def _flip_bit(file, bit):
    file.seek(bit // 8)
    (byte,) = file.read(1)
    file.seek(bit // 8)
    file.write(bytes([byte ^ 1 << bit % 8]))


def _damage(paths, draw, change):
    """In place, under any reader. Returns whether there was a file to damage."""
    with contextlib.suppress(FileNotFoundError, IndexError, ValueError):
        with open(_pick(sorted(paths), draw), "r+b", buffering=0) as file:
            change(file, int(draw * (1 << 53)) % max(file.seek(0, 2) * 8, 1))
        return True
    return False
