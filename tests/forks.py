"""Runs programs without paying for their imports each time.

A `Server` runs one program, and then starts each later one in a fresh fork of itself. So a fork
is like a process that has got as far as the first program did.
"""

import atexit
import contextlib
import functools
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path


def new_folder(config):
    """It lasts as long as pytest runs, and other users can reach it."""
    base = Path(tempfile.mkdtemp(prefix="kernelcache-test-", dir="/tmp"))
    base.chmod(0o755)
    config.add_cleanup(functools.partial(shutil.rmtree, base, ignore_errors=True))
    return base


class Server:
    def __init__(self, project, first, python=sys.executable):
        """`first` is a script in `project`. It runs below `kernelcache run`."""
        self._process = subprocess.Popen(
            [sys.executable, "-m", "kernelcache", "run", "--", python, __file__, first],
            # A fork cannot use its parent's CUDA.
            env=project.env | {"CUDA_VISIBLE_DEVICES": ""},
            cwd=project.root,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._project = project
        self._answer()

    def ask(self, question):
        print(json.dumps(question, default=str), file=self._process.stdin, flush=True)
        return self._answer()

    def _answer(self):
        answer = next((line for line in self._process.stdout if line[:8] == "@server "), None)
        assert answer, "the server has died"
        return json.loads(answer[8:])

    def popen(self, command, *, stdout, stderr, env, cwd, stdin=None):
        """In place of `subprocess.Popen`, for Python with a script and its arguments."""
        assert command[0] == sys.executable
        earlier = self._project.env
        changes = {name: env.get(name) for name in {*earlier, *env}}
        job = {
            "argv": command[1:],
            "cwd": cwd,
            # Only the differences, since imports set variables too.
            "env": {name: value for name, value in changes.items() if value != earlier.get(name)},
            "outputs": [f"/proc/{os.getpid()}/fd/{file.fileno()}" for file in (stdout, stderr)],
        }
        return _Fork(self, self.ask(job))

    def stop(self):
        self._process.communicate(timeout=60)


class _Fork:
    def __init__(self, server, pid):
        self._server, self.pid, self.returncode = server, pid, None

    def poll(self):
        if self.returncode is None:
            self.returncode = self._server.ask(self.pid)
        return self.returncode

    def wait(self, timeout=400):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            assert time.monotonic() < deadline, "the program did not end"
            time.sleep(0.01)

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _run(argv, cwd, env, outputs):
    for descriptor, path in enumerate([os.devnull, *outputs]):
        os.dup2(os.open(path, os.O_RDWR | os.O_APPEND), descriptor)
    for name, value in env.items():
        os.environ.pop(name, None) if value is None else os.environ.update({name: value})
    tempfile.tempdir = None
    os.chdir(cwd)
    sys.argv[:] = argv
    sys.path.insert(0, os.path.dirname(os.path.abspath(argv[0])))
    runpy.run_path(os.path.abspath(argv[0]), run_name="__main__")


def _end(status):
    with contextlib.suppress(BaseException):
        sys.stdout.flush()
        atexit._run_exitfuncs()
    os._exit(status)  # taking torch apart would cost a second


def _serve(first):
    import gc

    runpy.run_path(first)
    gc.freeze()  # or each fork's first collection would copy the whole heap
    answer = None
    while True:
        print("@server", json.dumps(answer), flush=True)
        question = json.loads(sys.stdin.readline() or "null")
        if question is None:
            _end(0)
        if isinstance(question, int):
            ended, status = os.waitpid(question, os.WNOHANG)
            answer = os.waitstatus_to_exitcode(status) if ended else None
        elif (answer := os.fork()) == 0:
            try:
                _run(**question)
            except BaseException:
                traceback.print_exc()
                _end(1)
            _end(0)


if __name__ == "__main__":
    _serve(sys.argv[1])
