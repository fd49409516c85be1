"""NVIDIA's programs, from the toolkit or from Triton."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from kernelcache._inputs.files import packages
from kernelcache._model.errors import cause

_TOOLKIT = "Install the CUDA toolkit and put its bin folder on PATH, or set CUDA_HOME"


class Absent(Exception):
    """A stage or a tool is not there. The text says which, and how to get it."""


def _copies(name: str) -> list[str]:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    folders = [None, *(f"{home}/bin" for home in homes if home)]
    if triton := packages.location("triton"):
        folders.append(f"{triton}/backends/nvidia/bin")
    found = (shutil.which(name, path=folder) for folder in folders)
    return list(dict.fromkeys(map(os.path.abspath, filter(None, found))))


def run(name: str, *arguments: str, given: Mapping[str, bytes]) -> tuple[bytes, dict[str, bytes]]:
    """Runs it in a folder with the `given` files. Returns its output, and the files that it made.

    An old toolkit refuses code for a new GPU, so each copy gets its turn.
    """
    remedy = _TOOLKIT if name == "nvcc" else f"{_TOOLKIT}. `pip install triton` also brings it"
    problem = f"{name} was not found"
    for program in _copies(name):
        try:
            with tempfile.TemporaryDirectory(prefix="kernelcache-") as folder:
                for file, data in given.items():
                    Path(folder, file).write_bytes(data)
                ran = subprocess.run(
                    [program, *arguments], cwd=folder, stdin=subprocess.DEVNULL, capture_output=True
                )
                if ran.returncode == 0:
                    made = (path for path in Path(folder).iterdir() if path.name not in given)
                    return ran.stdout, {path.name: path.read_bytes() for path in sorted(made)}
            said = ran.stderr.decode(errors="replace").strip().partition("\n")[0]
            problem = f"{program} failed ({said or f'status {ran.returncode}'})"
            remedy = "It may be older than the kernel's compiler: put a newer one on PATH"
        except OSError as error:
            problem = f"{program} did not run ({cause(error)})"
    raise Absent(f"{problem}. {remedy}.")
