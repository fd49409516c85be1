"""Imported by the programs: puts the process into a situation. Mounts are its own."""

import contextlib
import ctypes
import errno
import inspect
import os
import subprocess
import sys
import time
from pathlib import Path

_NEW_MOUNT_NAMESPACE = 0x20000


def wait_while(path):
    deadline = time.monotonic() + 300
    while os.path.exists(path) and time.monotonic() < deadline:
        time.sleep(0.01)


def without_caches():
    sys.modules["kernelcache"].disable()
    for module, switch in [
        ("quack.cache", "CACHE_ENABLED"),
        ("flash_attn.cute.cache_utils", "CUTE_DSL_CACHE_ENABLED"),
    ]:
        if module in sys.modules:
            setattr(sys.modules[module], switch, False)


def mount(*args):
    assert ctypes.CDLL(None).unshare(_NEW_MOUNT_NAMESPACE) == 0
    for command in (["--make-rprivate", "/"], args):
        subprocess.run(["mount", *map(str, command)], check=True)


def become(uid, groups=(), umask=0o022):
    """Python may lie where only root can go, so each such folder is covered by an open one."""
    needed = {Path(path).resolve() for path in (sys.base_prefix, sys.prefix, *sys.path)}
    for path in filter(Path.is_dir, sorted(needed)):
        closed = [above for above in path.parents if not above.stat().st_mode & 1]
        if closed:
            _open_up(closed[-1], sorted(one for one in needed if closed[-1] in one.parents))
    os.umask(umask)
    os.setgroups(groups)
    os.setgid(uid)
    os.setuid(uid)
    ctypes.CDLL(None).prctl(4, 1)  # PR_SET_DUMPABLE, or /proc/self would stay root's


def _open_up(closed, paths):
    cover = f"{os.getcwd()}/../cover"
    os.makedirs(cover, exist_ok=True)
    mount("-t", "tmpfs", "-o", "mode=755", "tmpfs", cover)
    for path in filter(Path.is_dir, paths):
        os.makedirs(f"{cover}/{path.relative_to(closed)}", exist_ok=True)
        mount("--bind", path, f"{cover}/{path.relative_to(closed)}")
    mount("--rbind", cover, closed)


def fail(module, name, error):
    """No file system here refuses locks or goes stale, so calls on the cache are made to."""
    original, folder = getattr(module, name), os.environ["KERNELCACHE_DIR"]

    def call(file, *args, **kwargs):
        path = os.path.realpath(f"/proc/self/fd/{file}") if isinstance(file, int) else str(file)
        if path.startswith(folder):
            raise OSError(getattr(errno, error), error)
        return original(file, *args, **kwargs)

    setattr(module, name, call)


def enable_below_wrappers():
    """Before the cache starts, a profiler wraps all that we hook, with no `functools.wraps`."""
    import kernelcache
    from kernelcache._host import signatures

    def wrapped(original):
        def wrapper(*args, **kwargs):
            return original(*args, **kwargs)

        return wrapper

    names = os.environ["KERNELCACHE_ADAPTERS"].replace("none", "cute").split(",")
    wanted = map(signatures.recorded().get, names)
    for place in sorted({place for table in wanted for place in table or ()}):
        module, _, path = place.partition(":")
        if path == "jit_cache":  # quack's modules have imported it by name
            continue
        with contextlib.suppress(ImportError):
            __import__(module)
        owner, _, name = path.rpartition(".")
        owner = signatures.find(f"{module}:{owner}") if owner else sys.modules.get(module)
        if inspect.isfunction(original := getattr(owner, "__dict__", {}).get(name)):
            setattr(owner, name, wrapped(original))
    kernelcache.enable()
