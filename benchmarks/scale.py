"""The cache at scale: hits, explanations and the command line, on a large folder.

    python benchmarks/scale.py [--entries N] [--family N] [--events N]

It needs no GPU, and about 1 GB in the temporary folder.
"""

import argparse
import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import kernelcache
from kernelcache._engine import reasons
from kernelcache._functions.function import family_of
from kernelcache._model import entry
from kernelcache._model.key import Address, Key, to_json
from kernelcache._store.local import neighbours
from kernelcache._store.local.directory import EVENTS, Directory
from kernelcache._store.opening import open_store

SMALL = 100
FAMILY_SIZE = 90  # of the other functions
EVENTS_IN_A_FILE = 50_000
ONE_COMPILE_IN = 10


@kernelcache.jit_cache
def build(n):
    return bytes(2000)


FAMILY = family_of(build.__wrapped__)


def fill(path, entries, family):
    """Real compiles, then copies of one under other keys. Returns a compile and a hit."""
    kernelcache.configure(dir=path)
    with kernelcache.capture() as events:
        for n in (*range(SMALL), 0):
            build.cache_clear()
            build(n)
    directory = Directory(path)
    own = Key(FAMILY, {}).address.family
    header = directory.header(Address(own, events[0].entry))
    for n in range(SMALL, entries):
        header.parts["argument n"] = str(n)
        name = FAMILY if n < family else f"other:build{n // FAMILY_SIZE}"
        header = header._replace(address=Key(name, header.parts).address)
        file = f"{path}/{directory.relative(header.address)}"
        os.makedirs(os.path.dirname(file), exist_ok=True)
        with open(file, "wb") as stream:
            stream.write(entry.pack(header, {"data": bytes(2000)}))
    return events[1], events[-1]


def write_events(path, count, compiled, hit):
    for start in range(0, count, EVENTS_IN_A_FILE):
        host = f"node{start // EVENTS_IN_A_FILE}"
        # Encoding each would take longer than the commands do.
        compile_line, hit_line = (
            json.dumps(
                dataclasses.replace(event, op="@op", host=host, time=0.125, reason=why).as_dict(),
                separators=(",", ":"),
            ).replace('"time":0.125', '"time":@time')
            for event, why in ((compiled, "argument n was 1, now @n"), (hit, ""))
        )
        name = f"{path}/{EVENTS}/{time.strftime('%Y-%m-%d', time.gmtime())}-{host}-0.jsonl"
        with open(name, "w") as file:
            for n in range(start, min(start + EVENTS_IN_A_FILE, count)):
                line = hit_line if n % ONE_COMPILE_IN else compile_line.replace("@n", str(n))
                line = line.replace("@op", f"module.build{n % 997}")
                file.write(line.replace("@time", to_json(hit.time - (count - n) / 1e3)) + "\n")


def chill(path):
    """Puts the files on the disk and takes their content out of memory, as after a long while."""
    os.sync()
    for folder, _, names in os.walk(path):
        for name in names:
            with open(f"{folder}/{name}", "rb", buffering=0) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def timed(function, *args):
    wall, cpu = time.perf_counter(), time.process_time()
    function(*args)
    return time.perf_counter() - wall, time.process_time() - cpu


def row(what, wall, cpu, memory="", target=""):
    def shown(seconds):
        return f"{seconds:.2f} s" if seconds >= 0.1 else f"{seconds * 1e3:.3f} ms"

    times = [value if isinstance(value, str) else shown(value) for value in (wall, cpu)]
    print(f"{what:<44}{times[0]:>11}{times[1]:>11}{memory:>9}  {target}", flush=True)


def medians(samples):
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def hits(folders):
    """The folders take turns, so that a busy machine slows both alike."""
    samples = {path: [] for path in folders}
    for _ in range(5):
        for path in folders:
            kernelcache.configure(dir=path)
            build.cache_clear()
            samples[path] += [timed(build, n) for n in range(SMALL)]
            assert build.cache_info().misses == 0
    return [medians(found) for found in samples.values()]


def explanations(path):
    """As in a new process, which has used no entry of the family yet."""
    kernelcache.configure(dir=path)
    store, samples = open_store(kernelcache._host.settings.config.settings()), []
    family = Key(FAMILY, {}).address.family
    parts = store.directory.header(Address.parse(store.directory.family(family)[0])).parts

    def explain(facts):
        reason = reasons.why_missing(store, Key(FAMILY, facts).address, facts, {})
        assert reason.changes[0].name == "argument n", reason

    for n in range(1, 31):
        neighbours.last_used.clear()
        samples.append(timed(explain, parts | {"argument n": str(-n)}))
    return medians(samples)


def command(path, *args, note="", target=""):
    started = time.perf_counter()
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "kernelcache", *args],
            stdout=output,
            env=os.environ | {"KERNELCACHE_DIR": path},
        )
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = status
        wall, cpu = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
        assert status == 0, args
        row(" ".join(args) + note, wall, cpu, f"{usage.ru_maxrss * 1024 / 1e6:.0f} MB", target)
        output.seek(0)
        return output.read(1 << 20)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--entries", type=int, default=100_000)
    parser.add_argument("--family", type=int, default=10_000, help="entries of one function")
    parser.add_argument("--events", type=int, default=1_000_000)
    sizes = parser.parse_args()
    if not SMALL <= sizes.family <= sizes.entries:
        parser.error(f"--family must be between {SMALL} and --entries")
    with tempfile.TemporaryDirectory(prefix="kernelcache-scale-") as base:
        small, large = f"{base}/small", f"{base}/large"
        fill(small, SMALL, SMALL)
        write_events(large, sizes.events, *fill(large, sizes.entries, sizes.family))
        row(
            f"{sizes.entries:,} entries, {sizes.events:,} events", "wall", "CPU", "memory", "target"
        )
        few, many = hits([small, large])
        row(f"disk hit among {SMALL} entries", *few)
        row(f"disk hit among {sizes.entries:,} entries", *many, target="the same")
        what = f"explaining a miss in a family of {sizes.family:,}"
        row(what, *explanations(large), target="10 ms")
        limits = "10 s, 300 MB"
        chill(large)
        command(large, "stats", note=" (read from the disk)", target=limits)
        stats = json.loads(command(large, "stats", "--json", target=limits))
        assert stats["entries"] == sizes.entries
        assert stats["compiled"] + stats["disk_hits"] >= sizes.events
        for args in (["why"], ["ls"], ["verify"], ["report", "-o", "-"]):
            command(large, *args)
        command(large, "gc", target=limits)
        half = sizes.entries // 2
        left = json.loads(command(large, "gc", "--max-files", str(half), "--json", target=limits))
        assert left["files"] <= half


if __name__ == "__main__":
    main()
