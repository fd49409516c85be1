"""Runs TileLang programs below `kernelcache run`, without paying for its import each time.

`project.forked()` gets a fresh fork of a process that has imported TileLang and done nothing
else.
"""

import functools
import os
import shutil
import subprocess

import pytest
from forks import Server, new_folder
from harness import HAS_GPU, Project

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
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


@functools.cache
def _server(config):
    first = Project(new_folder(config))
    prepare(first)
    program(first, "")
    server = Server(first, "main.py")
    config.add_cleanup(server.stop)
    return server


@pytest.fixture
def project(project, pytestconfig):
    prepare(project)

    def forked(*args, **options):
        return project.run(*args, popen=_server(pytestconfig).popen, **options)

    project.forked = forked
    return project


def allow_linking_without_a_driver(project):
    """Two back ends pass -lcuda. An empty library satisfies the linker."""
    if not HAS_GPU:
        folder = project.base / "driver"
        folder.mkdir()
        command = ["g++", "-shared", "-x", "c++", "/dev/null", "-o", folder / "libcuda.so"]
        subprocess.run(command, check=True)
        project.env |= {"LIBRARY_PATH": str(folder), "LD_LIBRARY_PATH": str(folder)}
