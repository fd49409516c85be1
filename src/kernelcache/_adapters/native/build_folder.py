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
from collections.abc import Iterator, Mapping, Sequence

from kernelcache.adapter import Inputs, settings, write_file

# Without its log, ninja runs every step again.
_LOG, _NOTE = ".ninja_log", ".kernelcache-built"
NINJA_FILE = "build.ninja"


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def _state(path: str) -> list[int]:
    """Changes when the file is written or replaced."""
    try:
        status = os.stat(path)
    except OSError:
        return []
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def drop_stale(folder: str, sources: Mapping[str, str]) -> None:
    """`sources` has a digest of the sources of each step, by its output."""
    try:
        with open(f"{folder}/{_NOTE}", "rb") as file:
            log, earlier = json.loads(file.readline())
            is_sound = log == _state(f"{folder}/{_LOG}") and not Inputs().restore(file.read())
    except (OSError, ValueError, TypeError):
        is_sound = False
    for output in sources:
        if not is_sound or settings().recompile or earlier.get(output) != sources[output]:
            _remove(os.path.join(folder, output))
    _remove(f"{folder}/{_NOTE}")


def note_build(folder: str, sources: Mapping[str, str], read: Inputs) -> None:
    """`read` is all that the build read but its sources."""
    with contextlib.suppress(OSError):
        start = json.dumps([_state(f"{folder}/{_LOG}"), sources])
        write_file(f"{folder}/{_NOTE}", f"{start}\n".encode() + read.saved())


def place(folder: str, output: str, data: bytes, mode: int = 0o777) -> None:
    """Writes an output by rename."""
    before = _state(path := os.path.join(folder, output))
    write_file(path, data, mode)
    if _state(path) != before:  # or ninja would take it for the link of its own objects
        _remove(f"{folder}/{_LOG}")


def listing(folder: str, outputs: Sequence[str]) -> dict[str, list[int]]:
    """The state of each file beside the outputs, but for ninja's own and ours."""
    folders = {os.path.dirname(os.path.normpath(os.path.join(folder, path))) for path in outputs}
    return {
        path: _state(path)
        for above in filter(os.path.isdir, folders)
        for name in os.listdir(above)
        if os.path.isfile(path := f"{above}/{name}") and not name.startswith((".ninja", _NOTE))
    }


def is_busy(folder: str, words: Sequence[str] | None = None) -> bool:
    """Whether a process works there, such as the compilers of a build that was killed.

    With `words`, only one counts that has such a file on its command line.
    """
    here, names = os.stat(folder), {os.path.basename(word) for word in words or ()}
    for process in set(glob.glob("/proc/[0-9]*")) - {f"/proc/{os.getpid()}"}:
        with contextlib.suppress(OSError):
            if os.path.samestat(os.stat(f"{process}/cwd"), here):
                with open(f"{process}/cmdline", "rb") as file:
                    given = map(os.path.basename, os.fsdecode(file.read()).split("\0"))
                if words is None or not names.isdisjoint(given):
                    return True
    return False


@contextlib.contextmanager
def stand_in(folder: str, outputs: list[str]) -> Iterator[str]:
    """A folder beside `folder` with the same files, whose ninja file writes only there."""
    other = tempfile.mkdtemp(dir=os.path.dirname(folder), prefix=".kernelcache-")
    try:
        with open(f"{folder}/{NINJA_FILE}", "rb") as file:
            text = os.fsdecode(file.read())
        for output in filter(os.path.isabs, outputs):
            text = text.replace(output, os.path.basename(output))
        write_file(f"{other}/{NINJA_FILE}", os.fsencode(text))
        own = (NINJA_FILE, ".ninja", *map(os.path.basename, outputs))
        for name in os.listdir(folder):
            if not name.startswith(own) or name.endswith((".c", ".cpp", ".cu", ".cubin")):
                os.symlink(f"{folder}/{name}", f"{other}/{name}")
        yield other
    finally:
        shutil.rmtree(other, ignore_errors=True)


def reported_headers(ninja: Sequence[str], folder: str) -> list[str]:
    """What the compilers told ninja that they read. It includes headers that macros name."""
    said = subprocess.run([*ninja, "-t", "deps"], cwd=folder, capture_output=True, check=True)
    lines = os.fsdecode(said.stdout).splitlines()
    return list(dict.fromkeys(line[4:] for line in lines if line.startswith("    ")))
