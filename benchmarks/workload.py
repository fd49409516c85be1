"""The time to the first step of examples/transformer, with and without us. It needs a GPU."""

import argparse
import collections
import compileall
import importlib.util
import json
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import HAS_GPU, environment, heading, row

TRAIN = Path(__file__).parents[1] / "examples/transformer/train.py"
CACHES = (
    "KERNELCACHE_DIR",
    "QUACK_CACHE_DIR",
    "QUACK_HOME",
    "CUTE_DSL_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
)
OURS = (sys.executable, "-m", "kernelcache")

Job = collections.namedtuple("Job", "seconds imported built events")
losses = []


class Host:
    """Every cache in a folder of its own, empty at first."""

    def __init__(self, work, name, **variables):
        self.is_ours = not name.startswith("shipped")
        folders = {cache: work / name / cache for cache in CACHES}
        self.env = environment(path=[work / "site"], **folders, **variables)
        self.folder = folders["KERNELCACHE_DIR"]

    def cli(self, *args):
        subprocess.run([*OURS, *args], env=self.env, check=True, stdout=subprocess.DEVNULL)

    def train(self):
        """Times count from the start of the command."""
        command = [*((*OURS, "run", "--") if self.is_ours else ()), sys.executable, TRAIN]
        started = time.time()
        with subprocess.Popen(command, env=self.env, stdout=subprocess.PIPE, text=True) as process:
            lines = {line.strip(): time.time() - started for line in process.stdout}
        if process.returncode:
            sys.exit(f"the job failed with status {process.returncode}")
        steps = [line for line in lines if line.startswith("step ")]
        losses.append([float(line.split()[-1]) for line in steps])
        logged = (path.read_text().splitlines() for path in self.folder.glob("events-v1/*"))
        events = [json.loads(line) for file in logged for line in file if line.endswith("}")]
        recent = [event for event in events if event["time"] > started]
        return Job(lines[steps[0]], lines["imported"], lines["model built"], recent)


def at_once(*hosts):
    with ThreadPoolExecutor(len(hosts)) as pool:
        return list(pool.map(Host.train, hosts))


def compare(what, theirs, ours):
    compiled = [event for event in ours.events if event["compiled"]]
    row(what, theirs.seconds, ours.seconds, "s", f"{len(compiled)} compiles and tunings")


def break_down(what, job):
    ours = collections.Counter()
    for event in job.events:
        ours[event["dsl"]] += event["wall_ms"] / 1e3
    parts = {"imports": job.imported, "CUDA and the model": job.built - job.imported}
    parts |= {f"our {dsl} lookups": seconds for dsl, seconds in ours.items()}
    parts["the rest of the step"] = job.seconds - job.built - ours.total()
    print(f"  {what}:", ", ".join(f"{name} {s:.2f} s" for name, s in parts.items()), flush=True)


def one_process(work, remote):
    """Each pair runs side by side, so that both meet the same load."""
    theirs, ours = Host(work, "shipped"), Host(work, "ours")
    cold = at_once(theirs, ours)
    compare("Cold", *cold)
    ours.cli("bundle", work / "all.kcb")
    Host(work, "ours", KERNELCACHE_REMOTE=remote).cli("push")
    *restarted, bundled, fetched = at_once(
        theirs,
        ours,
        Host(work, "bundled", KERNELCACHE_READ_ONLY=work / "all.kcb"),
        Host(work, "fetched", KERNELCACHE_REMOTE=remote),
    )
    compare("Restarted", *restarted)
    break_down("shipped", restarted[0])
    break_down("ours", restarted[1])
    compare("A new host with a bundle, beside cold", cold[0], bundled)
    break_down("ours", bundled)
    compare("A new host with a remote, beside cold", cold[0], fetched)
    kernel = work / "site/quack/softmax.py"
    kernel.write_text("# A comment.\n" + kernel.read_text())
    compare("After a comment in quack/softmax.py", *at_once(theirs, ours))


def eight_processes(work, _remote):
    slowest = []
    for name in ("shipped-8", "ours-8"):
        jobs = at_once(*[Host(work, name)] * 8)
        slowest.append(max(jobs, key=lambda job: job.seconds))
    everything = max((job.events for job in jobs), key=len)
    compare("Eight cold processes", slowest[0], slowest[1]._replace(events=everything))


PARTS = {"one": one_process, "eight": eight_processes}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)}")
    parser.add_argument("--remote", help="an empty remote. By default, a file:// folder.")
    parser.add_argument("--keep", help="a folder for the caches, in place of a temporary one")
    options = parser.parse_args()
    if not HAS_GPU:
        print("It needs a GPU.")
        sys.exit()
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(options.keep or temporary)
        shutil.copytree(Path(importlib.util.find_spec("quack").origin).parent, work / "site/quack")
        compileall.compile_dir(work / "site", quiet=1, workers=0)
        (work / "remote").mkdir()
        heading("shipped")
        for part in options.parts or PARTS:
            PARTS[part](work, options.remote or f"file://{work}/remote")
    apart = max(abs(a - b) for other in losses for a, b in zip(losses[0], other, strict=True))
    print(f"Losses {losses[0]}; {len(losses)} jobs differ by {apart:.1e} at most")
    assert all(abs(a - b) < 1e-3 for other in losses for a, b in zip(losses[0], other, strict=True))
