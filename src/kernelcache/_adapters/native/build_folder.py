"""Makes ninja's build folder safe to build in and to store from.

ninja goes by file times, and knows nothing of compilers, variables or gcc's system headers. So it
may keep an object only if our note in the folder shows that the object is still right.
"""

from __future__ import annotations

import contextlib
import glob
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping

from kernelcache._host.settings.config import settings
from kernelcache._inputs import files
from kernelcache._inputs.manifest import Manifest
from kernelcache._model.errors import BadEntry
from kernelcache._store.local import extract

# Without its log, ninja runs every step again.
_LOG, _NOTE = ".ninja_log", ".kernelcache-built"
NINJA_FILE = "build.ninja"


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def drop_stale(folder: str, sources: Mapping[str, str]) -> None:
    """`sources` has a digest of the sources of each step, by its output."""
    try:
        with open(f"{folder}/{_NOTE}", "rb") as file:
            log, earlier = json.loads(file.readline())
            is_sound = log == list(files.signature(f"{folder}/{_LOG}") or ())
            is_sound = is_sound and not Manifest.decode(file.read()).changes()
    except (OSError, ValueError, TypeError, BadEntry):
        is_sound = False
    for output in sources:
        if not is_sound or settings().recompile or earlier.get(output) != sources[output]:
            _remove(os.path.join(folder, output))
    _remove(f"{folder}/{_NOTE}")


def note_build(folder: str, sources: Mapping[str, str], read: Manifest) -> None:
    """`read` is all that the build read but its sources."""
    with contextlib.suppress(OSError):
        start = json.dumps([files.signature(f"{folder}/{_LOG}"), sources])
        extract.write(folder, _NOTE, f"{start}\n".encode() + read.encode())


def place(folder: str, product: str, data: bytes) -> None:
    """Writes the module by rename."""
    path = os.path.join(folder, product)
    before = files.signature(path)
    extract.write(*os.path.split(path), data, 0o777)
    if files.signature(path) != before:  # or ninja would take it for the link of its own objects
        _remove(f"{folder}/{_LOG}")


def is_busy(folder: str) -> bool:
    """Whether a process works there, such as the compilers of a build that was killed."""
    here = os.stat(folder)
    for link in glob.glob("/proc/[0-9]*/cwd"):
        with contextlib.suppress(OSError):
            if os.path.samestat(os.stat(link), here) and link != f"/proc/{os.getpid()}/cwd":
                return True
    return False


@contextlib.contextmanager
def stand_in(folder: str, outputs: list[str]) -> Iterator[str]:
    """A folder beside `folder` with the same files, whose ninja file writes only there."""
    other = tempfile.mkdtemp(dir=os.path.dirname(folder), prefix=".kernelcache-")
    try:
        with open(f"{folder}/{NINJA_FILE}", encoding="utf-8", errors="surrogateescape") as file:
            text = file.read()
        for output in filter(os.path.isabs, outputs):
            text = text.replace(output, os.path.basename(output))
        extract.write(other, NINJA_FILE, text.encode(errors="surrogateescape"))
        own = (NINJA_FILE, ".ninja", *map(os.path.basename, outputs))
        for name in os.listdir(folder):
            if not name.startswith(own) or name.endswith((".c", ".cpp", ".cu", ".cubin")):
                os.symlink(f"{folder}/{name}", f"{other}/{name}")
        yield other
    finally:
        shutil.rmtree(other, ignore_errors=True)


def reported_headers(folder: str) -> list[str]:
    """What the compilers told ninja that they read. It includes headers that macros name."""
    said = subprocess.run(["ninja", "-t", "deps"], cwd=folder, capture_output=True, check=True)
    lines = os.fsdecode(said.stdout).splitlines()
    return list(dict.fromkeys(line[4:] for line in lines if line.startswith("    ")))
