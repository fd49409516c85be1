"""A project whose programs use Triton, with every library's own cache in a folder beside ours."""

import textwrap
from pathlib import Path

import pytest

import kernelcache

HEAD = """\
import os, sys
from triton_probe import *
import kernelcache
"""


@pytest.fixture
def project(project):
    project.tritons = project.base / "triton-cache"
    # As below `kernelcache run`, without its start-up in each of many processes.
    boot = Path(kernelcache.__file__).parent / "_jobs" / "site"
    project.plain = {"PYTHONPATH": project.env["PYTHONPATH"]}
    theirs = ("TRITON_", "HELION_", "TORCHINDUCTOR_", "RANK", "LOCAL_RANK", "WORLD_SIZE")
    project.env = {k: v for k, v in project.env.items() if not k.startswith(theirs)} | {
        "PYTHONPATH": f"{boot}:{project.env['PYTHONPATH']}",
        "TRITON_CACHE_DIR": str(project.tritons),
        "TRITON_HOME": str(project.base / "triton-home"),
        "TORCHINDUCTOR_CACHE_DIR": str(project.base / "inductor-cache"),
        "HELION_CACHE_DIR": str(project.base / "helion-cache"),
    }
    project.program = lambda *texts, name="main.py": project.write(
        name, HEAD + "".join(map(textwrap.dedent, texts))
    )
    return project


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())
