"""The soak test: python tests/soak --seed 1 --operations 100000

Processes and their threads get, compile and fork. Meanwhile some are killed or stopped, and `gc`,
`clear`, flipped bits and a full disk hit their folder. With --remotes, four hosts share MinIO and
Valkey, and whole hosts and servers are killed too. The first wrong result, exception, hang or leak
ends it with status 1. The seed fixes each thread's calls and the order of the faults, though not
how they interleave.
"""

import argparse
import collections
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import checks
import fleet
from crew import Crew, Failed
from faults import Faults
from worker import THREADS

ROUNDS = 5
OPERATIONS_PER_FAULT = 40


def soak(options, base, disk, hosts, servers):
    started = time.monotonic()
    mortal = [name for host in hosts for name in host.workers if name not in fleet.SURVIVORS]
    if options.cute:  # it takes a second to start, so it would die before its first kernel
        hosts[0].workers.extend(["cute1", "cute2"])
    crew = Crew(hosts, options.seed, options.hang_limit)
    faults = Faults(crew, mortal, random.Random(options.seed), servers, disk)
    first, growth, with_cute, temporaries = None, collections.Counter(), None, 0
    helpers = collections.Counter()
    try:
        for number in range(ROUNDS):
            crew.go()
            kills, start = crew.kills, crew.operations
            for count in range(0, options.operations // ROUNDS + 1, OPERATIONS_PER_FAULT):
                crew.listen(lambda goal=start + count: crew.operations > goal)
                faults.strike()
            faults.calm()
            figures = crew.rest()
            for host in hosts:
                most = (crew.kills - kills) * (THREADS + checks.HELPER_WRITERS * bool(servers))
                temporaries += checks.at_rest(host, base / "home", most, faults.collect)
                helpers |= checks.helper_figures(host)
            first = first or figures
            for name in fleet.SURVIVORS:
                growth |= checks.growth(first[name], figures[name])
            if options.cute:  # the DSL's own memory grows with each trace
                with_cute = checks.growth(first["cute1"], figures["cute1"], ["descriptors"])
            if number == ROUNDS - 2:
                for server in servers.values():
                    server.damage()
            print(
                f"round {number + 1}: {crew.operations} operations, {figures['a']}", file=sys.stderr
            )
    finally:
        faults.close()
        crew.close()
    return {
        "seed": options.seed,
        "seconds": round(time.monotonic() - started),
        "operations": crew.operations,
        "outcomes": dict(crew.outcomes.most_common()),
        "of them": dict(crew.tags.most_common()),
        "faults": dict(faults.counts.most_common()),
        "full disk": "tmpfs" if disk else "RLIMIT_FSIZE",
        "growth": {name: growth[name] for name in checks.MAX_GROWTH},
        "growth with CuTe": with_cute,
        "largest remote helper": helpers,
        "temporary files of killed writers": temporaries,
    }


def in_mount_namespace(base):
    """Runs this again with a small disk of its own, if that is allowed. Returns its status."""
    script = 'mount -t tmpfs -o size=16m tmpfs "$0" && exec "$@"'
    for flags in ("-m", "-rm"):
        command = ["unshare", flags, "sh", "-c", script, base / "disk"]
        try:
            subprocess.run([*command, "true"], capture_output=True, check=True)
        except (OSError, subprocess.CalledProcessError):
            continue
        return subprocess.call([*command, sys.executable, *sys.argv, f"--mounted={base}"])
    return None


def report(options, base, disk):
    try:
        with fleet.running(base, disk or base, options.remotes) as (hosts, servers):
            print(json.dumps(soak(options, base, disk, hosts, servers), indent=1))
    except Failed as failure:
        print(f"FAILED with seed {options.seed}: {failure}", file=sys.stderr)
        return 1
    return 0


def main():
    parser = argparse.ArgumentParser("python tests/soak", description=__doc__.partition("\n\n")[2])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--operations", type=int, default=100_000, help="at least so many calls")
    parser.add_argument("--cute", action="store_true", help="add workers with real CuTe kernels")
    parser.add_argument("--remotes", action="store_true", help="share through S3 and Redis")
    parser.add_argument("--no-mount", action="store_true", help="limit file sizes, with no tmpfs")
    parser.add_argument("--hang-limit", type=float, default=120, metavar="SECONDS")
    parser.add_argument("--mounted", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.mounted:
        return report(options, options.mounted, options.mounted / "disk")
    with tempfile.TemporaryDirectory(prefix="kernelcache-soak-") as name:
        base = Path(name)
        (base / "disk").mkdir()
        (base / "home").mkdir()
        status = None if options.no_mount else in_mount_namespace(base)
        return report(options, base, None) if status is None else status


sys.exit(main())
