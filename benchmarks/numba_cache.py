"""A warm start of a numba program: with numba's own `cache=True`, and below `kernelcache run`.

Times are the CPU time of all of a run's processes, and the least of five runs.
"""

import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from common import environment, heading, row

PROGRAM = Path(__file__).parent / "programs" / "numerics.py"
OURS = (sys.executable, "-m", "kernelcache")


def run(*command, **variables):
    """Its CPU time, and what it printed."""
    env = environment([Path(sys.prefix, "native")], NUMBA_NUM_THREADS=1, **variables)
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    said = subprocess.check_output([*map(str, command), sys.executable, PROGRAM], env=env)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, said


def main(work):
    own = {"OWN_CACHE": 1, "NUMBA_CACHE_DIR": work / "numba"}
    command, bundle = (*OURS, "run"), work / "job.bundle"
    cold, expected = run(**own)
    our_cold, _ = run(*command, "--bundle", bundle, "--", KERNELCACHE_DIR=work / "cache")
    strict = {"KERNELCACHE_ON_COMPILE": "error"}
    times = []
    for _ in range(5):
        shutil.rmtree(work / "new", ignore_errors=True)
        found = [
            run(**own),
            run(*command, "--", KERNELCACHE_DIR=work / "cache", **strict),
            run(
                *command, "--", KERNELCACHE_DIR=work / "new", KERNELCACHE_READ_ONLY=bundle, **strict
            ),
        ]
        assert {said for _, said in found} == {expected}
        times.append([time for time, _ in found])
    theirs, again, on_new_host = map(min, zip(*times, strict=True))
    heading("numba")
    row("cold start", cold, our_cold, "s")
    row("warm start", theirs, again, "s", "0.83x or more")
    row("warm start, ours on a new host with a bundle", theirs, on_new_host, "s", "0.83x or more")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
