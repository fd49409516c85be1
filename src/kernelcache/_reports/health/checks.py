"""The doctor's checks of this machine. Each tries what a job would, and leaves nothing behind."""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import shlex
import shutil
import stat
import subprocess
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

from kernelcache._adapters.cute.export import LINKERS
from kernelcache._host import environment
from kernelcache._host import target as targets
from kernelcache._host.memory_file import memory_file
from kernelcache._host.settings import config, given, settings_file
from kernelcache._model.errors import cause
from kernelcache._reports import words
from kernelcache._store.local import listing
from kernelcache._store.local.directory import LOCK, TEMPORARY, Directory
from kernelcache._store.local.lock import FileLock, Got
from kernelcache._store.tiers import directory_of

# With a warning the cache works, but less well than it could.
OK, WARNING, FAULT = "ok", "warning", "fault"

# Room for a few hundred kernels.
_LOW_BYTES, _LOW_FILES = 100 << 20, 1000
# Mount options under which a lock holds on one host only.
_LOCAL_LOCKS = {"nolock", "local_lock=all", "local_lock=posix", "localflock", "noflock", "nobrl"}
_ELSEWHERE = "Set KERNELCACHE_DIR to a writable folder of your own or of your group."


class Finding(NamedTuple):
    name: str
    status: str
    detail: str
    remedy: str = ""


def _directory() -> Directory:
    return directory_of(config.settings())


def _existing() -> str:
    """The cache folder, or the folder in which it would be made."""
    path = _directory().path
    while not os.path.isdir(path):
        path = os.path.dirname(path)
    return path


@contextlib.contextmanager
def _trial_file() -> Iterator[str]:
    """It has a writer's name, so that trimming removes it if we are killed."""
    path = f"{_existing()}/{TEMPORARY}{os.urandom(8).hex()}"
    try:
        with open(path, "xb") as file:
            file.write(bytes(4096))
        yield path
    finally:
        with contextlib.suppress(OSError):
            os.unlink(path)


def variables() -> Iterator[Finding]:
    unknown, (_, origins, problems) = given.unknown_variables(), given.read()
    found, ignored = settings_file.search()
    for bad in problems:
        if bad.origin in ignored:
            remedy = "If you trust it, use a copy of your own that only you can write."
            yield Finding("settings", WARNING, bad.message, remedy)
        elif bad.origin not in unknown:
            yield Finding("settings", FAULT, bad.message, f"Correct {bad.origin}.")
    for variable, meant in sorted(unknown.items()):
        remedy = f"Did you mean {config.PREFIX}{meant.upper()}?" if meant else "It has no effect."
        yield Finding("settings", WARNING, f"{variable} is not a setting", remedy)
    for name in ("disable", "recompile"):
        if getattr(config.settings(), name):
            origin = origins.get(name, name)
            undo = (
                f"Remove it from {origin}" if found and origin == found.path else f"Unset {origin}"
            )
            detail = f"{name} is on, so every process compiles"
            yield Finding("settings", WARNING, detail, f"{undo} to use the cache.")


def permissions() -> Iterator[Finding]:
    directory = _directory()
    path = directory.path
    if distrust := directory.distrust():
        yield Finding("permissions", FAULT, f"{path} is not used: {distrust}", _ELSEWHERE)
        return
    try:
        with contextlib.suppress(FileNotFoundError):
            os.scandir(path).close()
        with _trial_file():
            pass
    except OSError as error:
        detail = f"cannot write to {path} ({cause(error)}), so no new kernel is kept"
        yield Finding("permissions", FAULT, detail, _ELSEWHERE)
        return
    if not os.path.lexists(path):
        yield Finding("permissions", OK, f"{path} will be made by the first compile")
        return
    status = os.stat(path)
    inner = (f"{path}/{name}" for name in (*listing.folders(directory), LOCK))
    closed = [p for p in inner if os.path.exists(p) and not os.access(p, os.R_OK | os.W_OK)]
    if closed:
        remedy = f"Have its owner run: chmod -R g+rwX {shlex.quote(closed[0])}. {_ELSEWHERE}"
        yield Finding("permissions", FAULT, f"cannot write to {closed[0]}", remedy)
    elif status.st_mode & stat.S_IWOTH:
        detail = f"{path} is world-writable, so anyone can plant code in it"
        # Others may depend on a folder such as /tmp being open.
        is_ours = not status.st_mode & stat.S_ISVTX and status.st_uid == os.geteuid()
        remedy = f"Run: chmod o-w {shlex.quote(path)}" if is_ours else _ELSEWHERE
        yield Finding("permissions", WARNING, detail, remedy)
    else:
        detail = f"{path} is writable ({stat.filemode(status.st_mode)}, uid {status.st_uid})"
        yield Finding("permissions", OK, detail)


def _mount(path: str) -> tuple[str, set[str]]:
    """The type and options of the file system that holds a path."""
    path, longest = os.path.realpath(path), ""
    found: tuple[str, set[str]] = ("unknown", set())
    with contextlib.suppress(OSError), open("/proc/self/mounts", "rb") as mounts:
        for line in mounts:
            _, point, kind, options, *_ = map(os.fsdecode, line.split())
            point = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), point)
            if os.path.commonpath([os.path.abspath(point), path]) == point >= longest:
                longest, found = point, (kind, set(options.split(",")))
    return found


def file_system() -> Iterator[Finding]:
    kind, _ = _mount(_existing())
    space = os.statvfs(_existing())
    free = space.f_bavail * space.f_frsize
    detail = f"{kind}, {words.size(free)} free"
    make_room = "Make room with `kernelcache gc`, or set KERNELCACHE_DIR to another disk."
    if space.f_blocks and free < _LOW_BYTES:
        yield Finding("file system", WARNING, detail, make_room)
    elif space.f_files and space.f_favail < _LOW_FILES:
        yield Finding("file system", WARNING, f"{detail}, {space.f_favail} inodes free", make_room)
    elif kind in ("tmpfs", "ramfs", "overlay"):
        detail += f"; it is lost with the {'container' if kind == 'overlay' else 'next restart'}"
        yield Finding("file system", WARNING, detail, "Set KERNELCACHE_DIR to a lasting volume.")
    else:
        yield Finding("file system", OK, detail)


def locks() -> Iterator[Finding]:
    remedy = "Mount it with locks (NFS: without nolock; Lustre: flock), or use a local folder."
    with contextlib.ExitStack() as stack:
        try:
            path = stack.enter_context(_trial_file())
        except OSError:
            detail = "not tried, since the folder cannot be written"
            yield Finding("locks", WARNING, detail, _ELSEWHERE)
            return
        try:
            pair = [FileLock(lambda: os.open(path, os.O_RDWR), 0) for _ in range(2)]
            for lock in pair:
                stack.callback(lock.release)
            excludes = [lock.acquire(None) for lock in pair] == [Got.AT_ONCE, Got.NOTHING]
            problem = "" if excludes else "they exclude nobody"
        except OSError as error:
            problem = f"they are refused ({cause(error)})"
    if local := _LOCAL_LOCKS & _mount(_existing())[1]:
        problem = problem or f"other hosts do not see them (mounted {min(local)})"
    if problem:
        yield Finding("locks", WARNING, f"{problem}, so racing processes each compile", remedy)
    else:
        yield Finding("locks", OK, "they work")


def noexec() -> Iterator[Finding]:
    """As the CuTe adapter loads a library: from a file in memory, through /proc."""
    try:
        with open(memory_file(), "wb") as memory:
            memory.truncate(mmap.PAGESIZE)
            with open(f"/proc/self/fd/{memory.fileno()}", "rb") as file:
                mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_EXEC).close()
    except OSError as error:
        detail = f"cannot run code from memory ({cause(error)})"
        remedy = "Mount /proc, and allow memfd_create and executable mappings in the sandbox."
        yield Finding("noexec", FAULT, detail, remedy)
        return
    places = {"the cache folder": _existing()}
    with contextlib.suppress(OSError):
        places["the temporary folder"] = tempfile.gettempdir()
    mounted = [name for name, path in places.items() if os.statvfs(path).f_flag & os.ST_NOEXEC]
    detail = (
        f"set on {' and '.join(mounted)}, which does not harm the cache" if mounted else "not set"
    )
    yield Finding("noexec", OK, f"{detail}; kernels load from memory")


def linker() -> Iterator[Finding]:
    path = next(filter(None, map(shutil.which, LINKERS)), None)
    problem = f"none of {', '.join(LINKERS)} is on PATH"
    if path is not None:
        try:
            said = subprocess.run([path, "--version"], capture_output=True, check=True, timeout=30)
        except (OSError, subprocess.SubprocessError) as error:
            problem = f"{path} does not run ({cause(error)})"
        else:
            version = said.stdout.decode(errors="replace").partition("\n")[0]
            yield Finding("linker", OK, f"{path}: {version}")
            return
    detail = f"{problem}, so CuTe DSL kernels that are compiled here load more slowly"
    yield Finding("linker", WARNING, detail, "Install binutils or lld.")


def target() -> Iterator[Finding]:
    remedy = "Set KERNELCACHE_TARGET to the architecture that will run the kernels, such as sm_90a."
    variables = environment.snapshot()
    named = {config.origins()["target"]: config.settings().target}
    named |= {name: variables.get(name) for name in targets.VARIABLES}
    chosen = next((f"{value} from {name}" for name, value in named.items() if value), None)
    try:
        gpus = targets.gpus()
    except RuntimeError as error:
        yield Finding("target", WARNING if chosen else FAULT, str(error), remedy)
        return
    models = ", ".join(dict.fromkeys(f"{gpu.model} ({gpu.arch})" for gpu in gpus))
    if chosen:
        yield Finding("target", OK, f"{chosen}; this host has {models or 'no GPU'}")
    elif gpus:
        yield Finding("target", OK, f"{gpus[0].arch} from the GPU: {models}")
    else:
        yield Finding("target", WARNING, "no GPU and no target, so each DSL guesses", remedy)
