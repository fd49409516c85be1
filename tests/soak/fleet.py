"""The hosts of a soak: one, or four that share their kernels through MinIO and Valkey."""

import contextlib
import os
import sys
from pathlib import Path
from typing import NamedTuple

sys.path.append(str(Path(__file__).parents[1]))

# Less than all the kernels need, so that writers trim too.
MAX_SIZE, MAX_FILES = 3 << 20, 200
# Growth shows only in workers that are never killed.
SURVIVORS = ["a", "b"]
_FLEET = [("minio", "ac"), ("minio", "d"), ("valkey", "b"), ("valkey", "ef")]


class Host(NamedTuple):
    cache: Path
    env: dict
    workers: list
    remote: str = ""

    def helpers(self):
        """The remote helpers that its workers started."""
        if not self.remote:
            return []
        from hosts import helpers_of

        return helpers_of(self.cache)


def _environment(base, cache):
    kept = {name: value for name, value in os.environ.items() if "KERNELCACHE_" not in name}
    return kept | {
        "KERNELCACHE_DIR": str(cache),
        "KERNELCACHE_MAX_SIZE": str(MAX_SIZE),
        "KERNELCACHE_MAX_FILES": str(MAX_FILES),
        "KERNELCACHE_LOCK_TIMEOUT": "0.25",
        "PYTHONDONTWRITEBYTECODE": "1",  # a limit on file sizes would cut it short
        "CUTE_DSL_ARCH": "sm_90a",
        "CUTE_DSL_CACHE_DIR": str(base / "cute"),
        "FLEET_HOST": str(cache),
        **dict.fromkeys(["HOME", "TMPDIR", "XDG_CACHE_HOME"], str(base / "home")),
    }


@contextlib.contextmanager
def running(base, disk, with_remotes):
    """Yields the hosts, and the servers by their kinds."""
    if not with_remotes:
        yield [Host(disk / "cache", _environment(base, disk / "cache"), list("abcde"))], {}
        return
    import servers

    with contextlib.ExitStack() as stack:
        started, hosts = {}, []
        for kind, workers in _FLEET:
            if kind not in started:
                (base / kind).mkdir()
                started[kind] = stack.enter_context(servers.running(kind, base / kind))
            cache = disk / f"cache-{workers}"
            env = servers.without_clouds(_environment(base, cache)) | started[kind].variables()
            hosts.append(Host(cache, env, list(workers), kind))
        yield hosts, started
