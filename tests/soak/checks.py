"""What must hold whenever the workers rest."""

import collections
import contextlib
import fcntl
import os
import re
import time
from pathlib import Path

from crew import Failed
from fleet import MAX_FILES, MAX_SIZE

# From the first rest to any later one. A worker that leaks one object a call gains 20,000 blocks
# in the long form. A module that is imported late takes 1,500, and full memos 5 MiB.
MAX_GROWTH = {"descriptors": 0, "threads": 0, "blocks": 3000, "KiB": 12288}
# A remote helper has a thread and a connection for each request, and keeps some connections.
MAX_HELPER = {"descriptors": 100, "threads": 50, "KiB": 200 << 10}
HELPER_WRITERS = 16
# It may still be fetching ahead, or waiting for a server, when the workers rest.
HELPER_SETTLES_IN = 45
_OURS = re.compile(
    r"lock|evicted-v1|hashes-v1/[0-9a-f]{64}|events-v1/[\w.-]+\.jsonl"
    r"|entries-v1/([0-9a-f]{2})/\1[0-9a-f]{14}-[0-9a-f]{64}"
)
_TEMPORARY = ".kernelcache-tmp-*"


def growth(first, now, limited=MAX_GROWTH):
    grown = {name: now[name] - first[name] for name in MAX_GROWTH}
    for name in limited:
        if grown[name] > MAX_GROWTH[name]:
            raise Failed(f"growth: {name} went from {first[name]} to {now[name]}")
    return grown


def helper_figures(host):
    largest = collections.Counter()
    for pid in host.helpers():
        with contextlib.suppress(OSError, IndexError):
            status = Path(f"/proc/{pid}/status").read_text()
            largest |= {
                "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
                "threads": len(os.listdir(f"/proc/{pid}/task")),
                "KiB": int(status.partition("VmRSS:")[2].split()[0]),
            }
    if any(largest[name] > most for name, most in MAX_HELPER.items()):
        raise Failed(f"growth: a remote helper has {dict(largest)}")
    return largest


def at_rest(host, home, killed_threads, collect):
    """Checks a host's folder before and after `collect`. Returns the count of temporary files."""
    deadline = time.monotonic() + HELPER_SETTLES_IN * bool(host.remote)
    while True:
        try:
            no_lock_is_held(host.cache)
            count = age_temporaries(host.cache, killed_threads)
            collect(host)
            no_stray_files(host.cache, home, MAX_SIZE, MAX_FILES)
            return count
        except (Failed, FileNotFoundError):
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.2)


def no_lock_is_held(cache):
    if not (cache / "lock").exists():  # a new host that has made no call yet
        return
    with open(cache / "lock", "r+b") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            raise Failed("a lock is held, though no call is running") from None


def age_temporaries(cache, most):
    """Only a killed writer may leave one, and `gc` takes it an hour later. Returns their count."""
    left = list(cache.rglob(_TEMPORARY))
    if len(left) > most:
        raise Failed(f"stray files: {len(left)} temporary ones, and {most} killed threads")
    for path in left:
        os.utime(path, (time.time() - 3700,) * 2)
    return len(left)


def no_stray_files(cache, home, max_size, max_files):
    files = [path for path in cache.rglob("*") if not path.is_dir()]
    stray = [path for path in files if not _OURS.fullmatch(str(path.relative_to(cache)))]
    stray += [path for path in home.rglob("*") if not path.is_dir()]
    if stray:
        raise Failed(f"stray files: {stray[:10]}")
    size = sum(path.stat().st_size for path in files)
    if size > max_size or len(files) > max_files:
        raise Failed(f"after gc the folder holds {len(files)} files and {size} bytes")
