"""How many compiles this process may run at once."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator

from kernelcache._host import environment
from kernelcache._host.settings.config import settings

PROC, CGROUPS = "/proc", "/sys/fs/cgroup"
# One compile of a large Triton kernel, with its ptxas, peaks near 400 MiB.
THREAD_BYTES = 512 << 20
# A process that has imported torch and a DSL, and compiles.
PROCESS_BYTES = 1 << 30

# How many ranks share this host. All but torchrun may give each rank cores of its own.
_TORCHRUN = "LOCAL_WORLD_SIZE"
_LOCAL_RANKS = (
    *(_TORCHRUN, "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"),
    *("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE"),
)


def jobs(bytes_each: int = THREAD_BYTES) -> int:
    """The `jobs` setting, or else this rank's share of the cores and of the free memory."""
    if chosen := settings().jobs:
        return chosen
    cores, (variable, ranks) = len(os.sched_getaffinity(0)), _local_ranks()
    has_own_cores = variable != _TORCHRUN and cores * ranks <= (os.cpu_count() or 1)
    shared = [*_quotas(), *(free / bytes_each for free in _free_memory())]
    share = min([cores * ranks if has_own_cores else cores, *shared]) / ranks
    return max(int(share), 1)


def process_count() -> int:
    """`jobs`, for a library's pool of processes that each import the compiler."""
    return jobs(PROCESS_BYTES)


def resident_bytes() -> int:
    """The memory that is this process's own, and that a fork must map again."""
    return _field(_read(f"{PROC}/self/status"), "RssAnon:") << 10


def _local_ranks() -> tuple[str, int]:
    variables = environment.snapshot()
    for name in _LOCAL_RANKS:
        # Slurm writes "8(x2),4". It also tells the one process of a batch script, which is no rank.
        if name == "SLURM_TASKS_PER_NODE" and "SLURM_STEP_ID" not in variables:
            continue
        if count := re.match(r"\s*0*([1-9]\d{0,5})", variables.get(name, "")):
            return name, int(count[1])
    return "", 1


def _read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read()).strip()
    except OSError:
        return ""


def _field(text: str, name: str) -> int:
    found = re.search(rf"^{name}\s+(\d+)", text, re.MULTILINE)
    return int(found[1]) if found else 0


def _cgroups(controller: str) -> Iterator[str]:
    """The folders of this process's cgroup and of those above it, in versions 1 and 2."""
    listed = _read(f"{PROC}/self/cgroup")
    for names, path in re.findall(r"^\d+:([^:]*):(.*)$", listed, re.MULTILINE):
        if not names or controller in names.split(","):
            steps = [controller if names else "", *filter(None, path.split("/"))]
            yield from (os.path.join(CGROUPS, *steps[: end + 1]) for end in range(len(steps)))


def _quotas() -> Iterator[int]:
    for folder in _cgroups("cpu"):
        names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        text = " ".join(_read(f"{folder}/{name}") for name in names)
        if limit := re.match(r"\s*(\d+)\s+([1-9]\d*)", text):
            yield math.ceil(int(limit[1]) / int(limit[2]))


def _free_memory() -> Iterator[int]:
    if available := _field(_read(f"{PROC}/meminfo"), "MemAvailable:"):
        yield available << 10
    for folder in _cgroups("memory"):
        limit = _read(f"{folder}/memory.max") or _read(f"{folder}/memory.limit_in_bytes")
        used = _read(f"{folder}/memory.current") or _read(f"{folder}/memory.usage_in_bytes")
        if limit.isdecimal():
            # The page cache counts as used, but is given up on demand.
            files = _field(_read(f"{folder}/memory.stat"), "(?:file|total_cache)")
            yield int(limit) - (int(used) if used.isdecimal() else 0) + files
