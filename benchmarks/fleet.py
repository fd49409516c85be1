"""A new host beside a compile, a dead remote, a large bundle, and the load on the store."""

import argparse
import collections
import contextlib
import functools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import heading, measure, row

sys.path.append(str(Path(__file__).parents[1] / "tests"))

ADDED_LATENCY = 0.02
LARGE_BUNDLE = 50_000
SLOW_COMPILE = 5
SMALL = """
import sys, time, probe
import kernelcache

@kernelcache.jit_cache
def kernel(n, seconds):
    probe.compiled()
    time.sleep(seconds)
    return b"%d" % n

imported = time.perf_counter()
with kernelcache.capture() as events:
    for n in range(int(sys.argv[1])):
        kernel(n, int(sys.argv[2]))
now = time.perf_counter()
probe.report({"calls": now - imported, "outcomes": [event.outcome for event in events]})
"""


def softmaxes(cache, count):
    """The clock starts once quack is imported, and before we are."""
    import cutlass
    import probe
    from quack.softmax import Softmax

    started, events = time.perf_counter(), []
    build = Softmax.compile.__wrapped__
    if cache == "ours":
        import kernelcache

        build = kernelcache.jit_cache(build)
        kernelcache.subscribe(events.append)
    for index in range(int(count)):
        build(cutlass.BFloat16, cutlass.BFloat16, 64 * (index + 1))
    ready = time.perf_counter() - started
    compiles, traces = sum(e.compiled for e in events), sum(e.trace_ms > 0 for e in events)
    probe.report({"ready": ready, "compiles": compiles, "traces": traces})


def traffic(what, relay):
    def kind(verb, name):
        if "list-type" in name:
            return "LIST"
        return (
            "DELETE lease"
            if verb == "POST"
            else f"{verb} {'lease' if 'leases' in name else 'entry'}"
        )

    counts = collections.Counter(kind(*request) for request in relay.requests())
    up, down = sum(map(len, relay.sent)), sum(relay.received)
    listed = ", ".join(f"{count} {name}" for name, count in sorted(counts.items()))
    print(
        f"{what}: {counts.total()} requests ({listed}); {up:,} bytes up, {down:,} down", flush=True
    )


def command(*args, **variables):
    env = os.environ | {name: str(value) for name, value in variables.items()}
    subprocess.run(
        [sys.executable, "-m", "kernelcache", *args], env=env, check=True, stdout=subprocess.DEVNULL
    )


def new_host(base, servers, started, count, rounds, ranks):
    def host(folder=None, **variables):
        folder = folder or tempfile.mkdtemp(dir=base)
        return measure(__file__, "--child", "ours", count, KERNELCACHE_DIR=folder, **variables)

    def warm(**variables):
        runs = [host(**variables) for _ in range(rounds)]
        assert not any(run["compiles"] or run["traces"] for run in runs), runs
        return statistics.median(run["ready"] for run in runs)

    minio, first = started["minio"], base / "first"
    compiling = measure(__file__, "--child", "none", count)["ready"]
    with servers.Relay(minio.port) as cold:
        assert host(first, **minio.variables(cold.port))["compiles"] == count
    for kind in ("valkey", "mount"):
        command("push", KERNELCACHE_DIR=first, **started[kind].variables())
    command("bundle", base / "softmax.bundle", KERNELCACHE_DIR=first)

    heading("compile")
    what = f"{count} CuTe kernels on a new host"
    row(f"{what}, bundle", compiling, warm(KERNELCACHE_READ_ONLY=base / "softmax.bundle"), "s")
    for kind, server in started.items():
        row(f"{what}, {kind}", compiling, warm(**server.variables()), "s", "50x")
    for kind in ("minio", "valkey"):
        with servers.Relay(started[kind].port, ADDED_LATENCY) as relay:
            took = warm(**started[kind].variables(relay.port))
        row(f"{what}, {kind} + 20 ms", compiling, took, "s", "20x")

    print()
    traffic(f"The host that compiles {count} kernels", cold)
    with servers.Relay(minio.port, ADDED_LATENCY) as relay, ThreadPoolExecutor(ranks) as pool:
        rank = functools.partial(host, base / "ranks", **minio.variables(relay.port))
        assert not any(
            run.result()["compiles"] for run in [pool.submit(rank) for _ in range(ranks)]
        )
    traffic(f"A new host of {ranks} ranks that fetches them", relay)


def waiting_host(base, servers, minio, small):
    minio.fresh()
    with servers.Relay(minio.port) as relay, ThreadPoolExecutor(9) as pool:
        holder = pool.submit(small, 1, SLOW_COMPILE, **minio.variables())
        while not minio.count("leases"):
            assert not holder.done()
        variables = {"KERNELCACHE_DIR": base / "waiter", **minio.variables(relay.port)}
        ranks = [pool.submit(small, 1, SLOW_COMPILE, **variables) for _ in range(8)]
        assert "compiled" not in [rank.result()["outcomes"][0] for rank in ranks]
    traffic(f"A host of 8 ranks that waits for one {SLOW_COMPILE} s compile", relay)


def dead_remote(servers, started, small, rounds):
    def whole_process(**variables):
        def once():
            begun = time.perf_counter()
            small(20, 0, **variables)
            return time.perf_counter() - begun

        return statistics.median(once() for _ in range(rounds))

    print()
    alone = whole_process()
    for kind in ("minio", "valkey"):
        server = started[kind]
        server.fresh()
        with server.frozen():
            hung = whole_process(**server.variables()) - alone
        down = whole_process(**server.variables(servers.free_port())) - alone
        print(
            f"Added to a process by a dead {kind}: {hung:.2f} s hung, {down:.2f} s down (under 3 s)"
        )


def large_bundle(base, small, rounds):
    from kernelcache._model import entry as entries
    from kernelcache._model.key import Address, Key
    from kernelcache._store import bundle

    small(1, 0, KERNELCACHE_DIR=base / "one")
    contents = {
        Address.parse(p.name): p.read_bytes() for p in (base / "one").glob("entries-v1/*/*")
    }
    for index in range(LARGE_BUNDLE - len(contents)):
        address = Key(f"function {index % 500}", {"argument n": str(index)}).address
        contents[address] = entries.pack(entries.Header(address), {"data": bytes(2000)})
    bundle.write(str(base / "large"), sorted(contents.items()))
    runs = [small(1, 0, KERNELCACHE_READ_ONLY=base / "large") for _ in range(rounds)]
    assert all(run["outcomes"] == ["disk_hit"] for run in runs)
    took = statistics.median(run["calls"] for run in runs) * 1e3
    print(f"First hit in a bundle of {LARGE_BUNDLE:,} entries: {took:.1f} ms (under 100 ms)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", type=int, default=100, help="0 leaves CuTe DSL out")
    parser.add_argument("--rounds", type=int, default=3, help="each figure is their median")
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        softmaxes(*options.child)
        return
    import servers

    for name in os.environ.keys() - servers.without_clouds(os.environ).keys():
        del os.environ[name]
    with contextlib.ExitStack() as stack:
        base = Path(tempfile.mkdtemp(prefix="kernelcache-fleet-"))
        stack.callback(shutil.rmtree, base, ignore_errors=True)
        (base / "small.py").write_text(SMALL)
        started = {
            kind: stack.enter_context(servers.running(kind, tempfile.mkdtemp(dir=base)))
            for kind in ("minio", "valkey", "mount")
        }

        def small(*args, **variables):
            variables.setdefault("KERNELCACHE_DIR", tempfile.mkdtemp(dir=base))
            return measure(base / "small.py", *args, **variables)

        if options.kernels:
            new_host(base, servers, started, options.kernels, options.rounds, options.ranks)
        waiting_host(base, servers, started["minio"], small)
        dead_remote(servers, started, small, options.rounds)
        large_bundle(base, small, options.rounds)


if __name__ == "__main__":
    main()
