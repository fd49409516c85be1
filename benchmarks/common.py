"""What the benchmarks share: fresh processes, and a table of ratios."""

import json
import os
import subprocess
import sys
from pathlib import Path

HAS_GPU = os.path.exists("/dev/nvidiactl")
PROGRAMS = Path(__file__).parents[1] / "tests" / "programs"
_NO_GPU = {
    "CUTE_DSL_ARCH": "sm_90a",
    "QUACK_ARCH": "90",
    "FLASH_ATTENTION_ARCH": "sm_90",
    "FLASH_ATTENTION_NUM_SMS": "132",
}


def environment(path=(), **variables):
    env = {name: value for name, value in os.environ.items() if not name.startswith("KERNELCACHE_")}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    # Our sitecustomize comes first, since that of the tests would tune the garbage collector.
    folders = [*map(str, (*path, Path(__file__).parent / "site", PROGRAMS.parent))]
    folders += [*filter(None, [env.get("PYTHONPATH")])]
    env |= ({} if HAS_GPU else _NO_GPU) | {"PYTHONPATH": os.pathsep.join(folders)}
    return env | {name: str(value) for name, value in variables.items()}


def measure(*args, **options):
    """Runs Python in a new process, and returns what it passed to `probe.report`."""
    env = environment(**options)
    done = subprocess.run(
        [sys.executable, *map(str, args)], env=env, capture_output=True, text=True, check=False
    )
    if done.returncode or "adapter does not fit" in done.stderr:  # or a compile would be timed
        sys.exit(f"{args} failed:\n{done.stderr[-4000:]}")
    return json.loads(done.stdout.rpartition("@result ")[2].partition("\n")[0])


def row(what, theirs, ours, unit, target=""):
    """Times are in seconds. The ratio is how many times faster we are."""
    scale = {"s": 1, "ms": 1e3, "µs": 1e6}[unit]
    times = f"{theirs * scale:10.3f} {ours * scale:10.3f} {unit:2}"
    print(f"{what:52}{times} {theirs / ours:8.2f}x  {target}", flush=True)


def heading(peer):
    print(f"{'':52}{peer:>10} {'ours':>10}    {'ratio':>9}  target", flush=True)
