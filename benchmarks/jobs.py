"""Whole jobs on a GPU, with `kernelcache run` in front and with each library's own cache.

    python benchmarks/jobs.py [JOB ...] --results results.json
    python benchmarks/jobs.py --results results.json --chart docs/jobs.svg

A time runs from the end of a job's imports to its exit. A new host has an empty HOME and TMPDIR.
The jobs need fla-core and liger-kernel, besides torch, transformers, CuPy, JAX, quack and nvcc.
"""

import argparse
import collections
import json
import re
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import HAS_GPU, environment

PROGRAMS = Path(__file__).parent / "programs"
OURS = (sys.executable, "-m", "kernelcache")
TWO_RANKS = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")
# For each job: what comes after `python`, and its variables.
JOBS = {
    "fla": ([PROGRAMS / "linear_attention.py"], {}),
    "llama": ([PROGRAMS / "llama.py"], {}),
    "max-autotune": ([PROGRAMS / "llama.py"], {"MODE": "max-autotune-no-cudagraphs"}),
    "extension": ([PROGRAMS / "extension.py"], {}),
    "arrays": ([PROGRAMS / "arrays.py"], {}),
    "xla": ([PROGRAMS / "xla.py"], {}),
    "mixed": ([*TWO_RANKS, PROGRAMS / "mixed.py"], {}),
}
STEPS = ("own-cold", "cold", "warm", "ahead", "ranks")


class Job:
    """A run whose name starts with "own" is without us."""

    def __init__(self, name, work, results, options):
        self.name, self.folder, self.results, self.options = name, work / name, results, options
        self.bundle, self.recording = self.folder / "job.kcb", self.folder / "job.jsonl"
        self.remote, self.mega = self.folder / "remote", self.folder / "mega.bin"
        self.remote.mkdir(parents=True, exist_ok=True)

    def _environment(self, host, **variables):
        home = self.folder / host
        (home / "tmp").mkdir(parents=True, exist_ok=True)
        if host.startswith("own"):  # caches that are off unless asked for
            variables |= {
                "JAX_COMPILATION_CACHE_DIR": home / "jax",
                "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
                "TRITON_CACHE_AUTOTUNING": 1,
            }
        places = {"HOME": home, "XDG_CACHE_HOME": home / ".cache", "TMPDIR": home / "tmp"}
        variables["TORCHINDUCTOR_WORKER_SUPPRESS_LOGGING"] = 0  # or their counts would be lost
        return environment(**places, **JOBS[self.name][1], **variables, COUNT_COMPILES=1)

    def run(self, what, host, *flags, **variables):
        front = () if host.startswith("own") else (*OURS, "run", *flags, "--")
        command = [*front, sys.executable, *JOBS[self.name][0]]
        env, started = self._environment(host, **variables), time.time()
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
        ended, said = time.time(), re.search(r"RESULT (\S+) (.*)", done.stdout)
        lines = done.stderr.splitlines()
        counts = collections.Counter(re.findall(r"^@count (\w+)", done.stderr, re.MULTILINE))
        counts += {"CuTe": done.stderr.count("@compile\n")}
        if done.returncode or not said:
            tail = "\n".join([line for line in lines if line and line[0] != "@"][-30:])
            sys.exit(f"{self.name}, {what or host}: exit status {done.returncode}\n{tail}")
        found = {"seconds": ended - float(said[1]), "with imports": ended - started}
        found |= {"result": said[2], "compiles": counts}
        for warning in {line for line in lines if line.startswith("kernelcache:")}:
            print(f"{self.name:13}{warning}", flush=True)
        if what:
            self.results.add(self.name, what, found)
        return found

    def own_cold(self):
        self.run("own cold", "own")
        if self.name in ("llama", "max-autotune"):
            self.run("", "own", MEGA_SAVE=self.mega)

    def cold(self):
        self.run("cold", "ours", "--record", self.recording, "--bundle", self.bundle)
        env = self._environment("ours", KERNELCACHE_REMOTE=f"file://{self.remote}")
        subprocess.run([*OURS, "push"], env=env, check=True, stdout=subprocess.DEVNULL)

    def warm(self):
        rounds = [self._warm_round() for _ in range(self.options.repeat)]
        for what in rounds[0]:
            runs = sorted((found[what] for found in rounds), key=lambda run: run["seconds"])
            compiles = sum((run["compiles"] for run in runs), collections.Counter())
            self.results.add(self.name, what, runs[len(runs) // 2] | {"compiles": compiles})

    def _warm_round(self):
        """Side by side or in turns, so that all meet the same load."""
        new, layer = f"-{time.time_ns()}", {"KERNELCACHE_READ_ONLY": self.bundle}
        runs = [
            ("restart", "ours", {}),
            ("bundle", f"bundle{new}", layer),
            ("remote", f"remote{new}", {"KERNELCACHE_REMOTE": f"file://{self.remote}"}),
        ]
        if (self.folder / "own").exists():
            runs.append(("own restart", "own", {}))
        if self.mega.exists():
            runs.append(("own new host", f"own{new}", {"MEGA_LOAD": self.mega}))
        if self.name == "fla":
            runs.append(("bundle, rank 0 of 8", f"rank{new}", layer | {"RANK": 0, "WORLD_SIZE": 8}))
        each = at_once if self.options.together else map
        return dict(each(lambda run: (run[0], self.run("", run[1], **run[2])), runs))

    def ahead(self):
        if self.name == "fla":
            self.run("ahead", f"ahead-{time.time_ns()}", "--ahead", self.recording)

    def ranks(self):
        if self.name != "fla":
            return
        host, sizes = f"ranks-{time.time_ns()}", {"WORLD_SIZE": 8, "LOCAL_WORLD_SIZE": 8}
        with ThreadPoolExecutor(8) as pool:
            runs = [
                pool.submit(self.run, "", host, RANK=n, LOCAL_RANK=n, **sizes) for n in range(8)
            ]
            peak = peak_memory(lambda: all(run.done() for run in runs))
        ranks = [run.result() for run in runs]
        slowest = max(ranks, key=lambda rank: rank["seconds"])
        compiles = sum((rank["compiles"] for rank in ranks), collections.Counter())
        found = slowest | {"compiles": compiles, "GiB": round(peak / 2**30, 1)}
        self.results.add(self.name, "cold, 8 ranks", found)


def peak_memory(is_over):
    """Of all our descendants, with shared pages counted once."""
    import psutil

    def size(process):
        try:
            return process.memory_full_info().pss
        except psutil.Error:
            return 0

    peak = 0
    while not is_over():
        peak = max(peak, sum(map(size, psutil.Process().children(recursive=True))))
        time.sleep(2)
    return peak


def at_once(function, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


class Results:
    def __init__(self, path):
        self.path, self._lock = path, threading.Lock()
        self.data = json.loads(path.read_text()) if path.exists() else {"jobs": {}}

    def add(self, job, what, found):
        seconds = f"{found['seconds']:6.1f} s ({found['with imports']:5.1f} with imports)"
        rest = f"result {found['result']}, {dict(found['compiles']) or 'no compile'}"
        with self._lock:
            print(f"{job:13}{what:20}{seconds}  {rest}", found.get("GiB", ""), flush=True)
            self.data["jobs"].setdefault(job, {})[what] = found
            self.path.write_text(json.dumps(self.data, indent=1) + "\n")

    def problems(self):
        for job, runs in self.data["jobs"].items():
            values = [float(run["result"]) for run in runs.values()]
            if max(values) - min(values) > 0.002 * abs(values[0]):
                yield f"{job}: the results differ: {values}"
            if "cold" in runs and not runs["cold"]["compiles"]:
                yield f"{job}: no compile was counted in the cold run"


def draw(data, path):
    from matplotlib import pyplot

    jobs = {name: data["jobs"][name] for name in JOBS if name in data["jobs"]}
    bars = {
        "own cold": ("A new host, without kernelcache", "#b8b8b8"),
        "cold": ("The very first run, with it", "#8fb8de"),
        "bundle": ("Each new host after that, with its bundle", "#1b5e9e"),
    }
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "jobs"})
    figure, axes = pyplot.subplots(figsize=(8, 0.62 * len(jobs) + 1), layout="constrained")
    for offset, (what, (label, colour)) in enumerate(bars.items(), -1):
        places = [index + 0.28 * offset for index in range(len(jobs))]
        seconds = [runs[what]["seconds"] for runs in jobs.values()]
        drawn = axes.barh(places, seconds, 0.28, label=label, color=colour)
        axes.bar_label(drawn, fmt="%.1f", padding=3, fontsize=8)
    axes.set_yticks(range(len(jobs)), jobs)
    axes.invert_yaxis()
    axes.set_xlabel(f"Seconds after the imports, on an {data['card']}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=f"some of {', '.join(JOBS)}")
    parser.add_argument("--steps", default=",".join(STEPS), help="some of %(default)s")
    parser.add_argument("--together", action="store_true", help="run jobs and their runs at once")
    parser.add_argument("--repeat", type=int, default=1, help="take the median of N warm runs")
    parser.add_argument("--keep", type=Path, help="a folder for the hosts, to go on from later")
    parser.add_argument("--results", type=Path, help="a JSON file to add the figures to")
    parser.add_argument("--chart", help="draw the results into this file, and run nothing")
    options = parser.parse_args()
    if options.chart:
        return draw(Results(options.results).data, options.chart)
    if not HAS_GPU:
        return print("It needs a GPU.")
    steps = [step.replace("-", "_") for step in STEPS if step in options.steps.split(",")]
    first = [step for step in steps if "cold" in step and options.together]

    def run(name):
        job = Job(name, work, results, options)
        if first:
            at_once(lambda step: getattr(job, step)(), first)
        for step in steps[len(first) :]:
            getattr(job, step)()

    with tempfile.TemporaryDirectory() as temporary:
        work = (options.keep or Path(temporary)).absolute()
        results = Results(options.results or Path(temporary, "results.json"))
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        results.data["card"] = subprocess.check_output(query, text=True).partition("\n")[0]
        print(results.data["card"], flush=True)
        at_once(run, options.jobs) if options.together else list(map(run, options.jobs))
    return "\n".join(results.problems()) or None


if __name__ == "__main__":
    sys.exit(main())
