"""Runs TileLang programs below `kernelcache run`, without paying for its import each time.

`project.forked()` gets a fresh fork of a process that has imported TileLang and done nothing
else.
"""

import json
import os
import shutil
import subprocess
import sys

import pytest
from harness import HAS_GPU, TESTS, Project, Run

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
_FORKS = TESTS / "programs/tilelang_forks.py"
_START = """
    import os, probe, tilelang, torch, kernelcache
    import tilelang.language as T
    from tilelang_probe import *
"""


def program(project, text, name="main.py"):
    project.write(name, _START + text)


def prepare(project):
    env = project.env
    for name in [name for name in env if name.startswith(("TILELANG_", "TL_", "NVCC_"))]:
        del env[name]
    (project.base / "tmp").mkdir()
    env |= {"TILELANG_CACHE_DIR": str(project.base / "own"), "TMPDIR": str(project.base / "tmp")}
    if os.path.isdir("/usr/local/cuda"):  # TileLang is misled by an nvcc that is a wrapper
        env.setdefault("CUDA_HOME", "/usr/local/cuda")


class Server:
    def __init__(self, base):
        self._project = project = Project(base)
        prepare(project)
        project.env["CUDA_VISIBLE_DEVICES"] = ""  # a fork cannot use its parent's CUDA
        self._process = None

    def run(self, project, script="main.py", env=None, cwd=None):
        if self._process is None:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "kernelcache", "run", "--", sys.executable, _FORKS],
                env=self._project.env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
        names = ("KERNELCACHE_DIR", "TILELANG_CACHE_DIR", "TMPDIR", "LIBRARY_PATH")
        given = {name: project.env[name] for name in names if name in project.env} | (env or {})
        outputs = [project.base / "stdout", project.base / "stderr"]
        job = {"script": script, "cwd": cwd or project.root, "outputs": outputs}
        job["env"] = {name: str(value) for name, value in given.items()}
        print(json.dumps(job, default=str), file=self._process.stdin, flush=True)
        reply = next(line for line in self._process.stdout if line.startswith("@status"))
        done = Run(int(reply.split()[1]), *(path.read_text() for path in outputs))
        assert done.status == 0, done.stdout + done.stderr
        return done

    def stop(self):
        if self._process is not None:
            self._process.communicate(timeout=60)


_servers = []


@pytest.fixture
def project(project, request, tmp_path_factory):
    if not _servers:
        _servers.append(Server(tmp_path_factory.mktemp("tilelang")))
        request.config.add_cleanup(_servers[0].stop)
    prepare(project)
    project.forked = lambda *args, **options: _servers[0].run(project, *args, **options)
    return project


def allow_linking_without_a_driver(project):
    """Two back ends pass -lcuda. An empty library satisfies the linker."""
    if not HAS_GPU:
        folder = project.base / "driver"
        folder.mkdir()
        command = ["g++", "-shared", "-x", "c++", "/dev/null", "-o", folder / "libcuda.so"]
        subprocess.run(command, check=True)
        project.env |= {"LIBRARY_PATH": str(folder), "LD_LIBRARY_PATH": str(folder)}
