"""Whole jobs on a GPU, with `kernelcache run` in front and with each library's own cache.

    python benchmarks/jobs.py [JOB ...] --results results.json
    python benchmarks/jobs.py --results results.json --chart jobs.svg

A time is that of the whole process, imports included. A new host has an empty HOME and TMPDIR.
Modules have their .pyc files, except in the runs that say otherwise. Compiles are counted at the
compilers, in every process of a job: see site/sitecustomize.py.

The jobs need fla-core and liger-kernel, besides torch, torchvision, transformers, CuPy, JAX, quack
and nvcc.
"""

import argparse
import ast
import collections
import functools
import importlib.util
import json
import operator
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
    "generate": ([PROGRAMS / "generate.py"], {"LAYERS": 8}),
    "generate-36": ([PROGRAMS / "generate.py"], {"LAYERS": 36}),
    "exported": ([PROGRAMS / "exported.py"], {}),
    "llama": ([PROGRAMS / "llama.py"], {}),
    "max-autotune": ([PROGRAMS / "llama.py"], {"MODE": "max-autotune-no-cudagraphs"}),
    "extension": ([PROGRAMS / "extension.py"], {}),
    "arrays": ([PROGRAMS / "arrays.py"], {}),
    "xla": ([PROGRAMS / "xla.py"], {}),
    "mixed": ([*TWO_RANKS, PROGRAMS / "mixed.py"], {}),
}
ON_A_CPU = ("generate", "generate-36")
WITH_MEGA_CACHE = ("generate", "generate-36", "llama", "max-autotune")
WITH_EAGER = ("generate", "generate-36", "llama", "exported")
# With --together, the steps of one group run side by side.
STEPS = (("own-cold", "cold"), ("mega", "bytecode"), ("warm",), ("ahead",), ("ranks",))
_WARNINGS = ("kernelcache:", "Exception ignored")
NO_PYC = "bundle, no .pyc"
WARM = ("own restart", "bundle", "eager", NO_PYC, "own new host", "restart", "remote", "rank")
# A job, one of its runs, the peer, and the most that their ratio should be.
TARGETS = [
    ("generate-36", "bundle", "own restart", 0.6),
    *((job, "bundle", "own restart", 0.75) for job in ("generate", "llama")),
    *((job, "bundle", "eager", 1.3) for job in ("generate", "generate-36")),
    *((job, NO_PYC, "bundle", 1.1) for job in WITH_EAGER),
    *((job, "cold", "own cold", 1.05) for job in WITH_EAGER),
    ("exported", "bundle", "eager", 2),
]


class Job:
    """A host whose name starts with "own" is without us."""

    def __init__(self, name, work, results, options):
        self.name, self.folder, self.results, self.options = name, work / name, results, options
        self.bundle, self.recording = self.folder / "job.kcb", self.folder / "job.jsonl"
        self.remote, self.mega_file = self.folder / "remote", self.folder / "mega.bin"
        self.pyc, self.with_bytecode = work / "pyc", self.folder / "with-bytecode.kcb"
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
        else:
            variables["KERNELCACHE_ADAPTERS"] = self.options.adapters
        places = {"HOME": home, "XDG_CACHE_HOME": home / ".cache", "TMPDIR": home / "tmp"}
        variables.setdefault("PYTHONPYCACHEPREFIX", self.pyc)
        return environment(**places, **JOBS[self.name][1], **variables)

    def _without_pyc(self):
        """An empty prefix also hides the standard library's, so it is only the second choice."""
        source = Path(importlib.util.find_spec("torch").origin)
        prefix = self.folder / "no-pyc" if (source.parent / "__pycache__").exists() else ""
        return {"PYTHONDONTWRITEBYTECODE": 1, "PYTHONPYCACHEPREFIX": prefix}

    def write_pyc(self):
        """For what the program imports, and for the compilers that it would import later."""
        tree = ast.parse(JOBS[self.name][0][-1].read_text())
        lines = [ast.unparse(n) for n in tree.body if isinstance(n, ast.Import | ast.ImportFrom)]
        if "import torch" in lines:
            lines += ["import torch._inductor.compile_fx, torch._inductor.cudagraph_trees"]
        command = [*OURS, "run", "--", sys.executable, "-c", "\n".join(lines)]
        subprocess.run(command, env=self._environment("imports"), check=True)

    def run(self, what, host, *flags, **variables):
        front = () if host.startswith("own") else (*OURS, "run", *flags, "--")
        command = [*front, sys.executable, *JOBS[self.name][0]]
        with tempfile.NamedTemporaryFile("r", dir=self.folder) as log:
            env = self._environment(host, **variables, COUNT_COMPILES=log.name)
            started = time.time()
            done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
            ended, counts = time.time(), collections.Counter(log.read().split())
        said, lines = re.search(r"RESULT (\S+) (.*)", done.stdout), done.stderr.splitlines()
        counts += {"CuTe": done.stderr.count("@compile\n")}
        if done.returncode or not said:
            tail = "\n".join([line for line in lines if line and line[0] != "@"][-30:])
            sys.exit(f"{self.name}, {what or host}: exit status {done.returncode}\n{tail}")
        found = {"seconds": ended - started, "imports": float(said[1]) - started}
        found |= {"result": said[2], "traces": counts.pop("Dynamo", 0), "compiles": counts}
        for warning in {line for line in lines if line.startswith(_WARNINGS)}:
            print(f"{self.name:13}{host}: {warning}", flush=True)
        if what:
            self.results.add(self.name, what, found)
        return found

    def own_cold(self):
        self._cold_runs("own cold", "own")

    def _cold_runs(self, what, host, *flags):
        """Jobs with a target for it are repeated. The last run leaves its host warm."""
        others = range(1, self.options.repeat if self.name in WITH_EAGER else 1)
        runs = [self.run("", name, *flags) for name in (*(f"{host}-{n}" for n in others), host)]
        self.results.add(self.name, what, median(runs))

    def cold(self):
        flags = ("--record", self.recording) * (self.name == "fla")
        self._cold_runs("cold", "ours", *flags, "--bundle", self.bundle)
        if "remote" in self.options.runs:
            env = self._environment("ours", KERNELCACHE_REMOTE=f"file://{self.remote}")
            subprocess.run([*OURS, "push"], env=env, check=True, stdout=subprocess.DEVNULL)

    def mega(self):
        if self.name in WITH_MEGA_CACHE and (self.folder / "own").exists():
            self.run("", "own", MEGA_SAVE=self.mega_file)

    def bytecode(self):
        """The bundle as a host with no .pyc files would have made it."""
        variables = self._without_pyc() | {"KERNELCACHE_READ_ONLY": self.bundle}
        self.run("", f"bytecode-{time.time_ns()}", "--bundle", self.with_bytecode, **variables)

    def warm(self):
        """Each round updates the results, so a run that is cut short still has its medians."""
        rounds = []
        for _ in range(self.options.repeat):
            rounds.append(self._warm_round())
            for what in rounds[0]:
                self.results.add(self.name, what, median([found[what] for found in rounds]))

    def _warm_round(self):
        """In turns, so that all meet the same load."""
        new, layer = f"-{time.time_ns()}", {"KERNELCACHE_READ_ONLY": self.bundle}
        runs = {
            "restart": ("ours", {}),
            "bundle": (f"bundle{new}", layer),
            "remote": (f"remote{new}", {"KERNELCACHE_REMOTE": f"file://{self.remote}"}),
        }
        if (self.folder / "own").exists():
            runs["own restart"] = "own", {}
        if self.mega_file.exists():
            runs["own new host"] = f"own{new}", {"MEGA_LOAD": self.mega_file}
        if self.name in WITH_EAGER:
            runs["eager"] = f"own-eager{new}", {"EAGER": 1}
        if self.with_bytecode.exists():
            variables = self._without_pyc() | {"KERNELCACHE_READ_ONLY": self.with_bytecode}
            runs[NO_PYC] = f"no-pyc{new}", variables
        if self.name == "fla":
            runs["rank"] = f"rank{new}", layer | {"RANK": 0, "WORLD_SIZE": 8}
        wanted = [what for what in self.options.runs if what in runs]
        return {what: self.run("", runs[what][0], **runs[what][1]) for what in wanted}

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


def median(runs):
    """With the most compiles and traces that any of the runs had."""
    middle = sorted(runs, key=lambda run: run["seconds"])[len(runs) // 2]
    compiles = functools.reduce(operator.or_, (run["compiles"] for run in runs))
    every = {"runs": [round(run["seconds"], 2) for run in runs], "compiles": compiles}
    return middle | every | {"traces": max(run["traces"] for run in runs)}


def writing_pyc_of_compilers(prefix):
    """Only a compile imports much of these. Use the result as a context manager."""
    specs = filter(None, map(importlib.util.find_spec, ("kernelcache", "triton")))
    folders = [spec.submodule_search_locations[0] for spec in specs]
    folders.append(Path(importlib.util.find_spec("torch").origin).parent / "_inductor")
    command = [sys.executable, "-m", "compileall", "-qq", "-j4", *folders]
    return subprocess.Popen(command, env=environment(PYTHONPYCACHEPREFIX=prefix))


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
        seconds = f"{found['seconds']:6.1f} s ({found['imports']:4.1f} of imports)"
        compiles = dict(found["compiles"]) or "no compile"
        rest = f"result {found['result']}, {found['traces']} traced, {compiles}"
        with self._lock:
            print(f"{job:13}{what:20}{seconds}  {rest}", found.get("GiB", ""), flush=True)
            self.data["jobs"].setdefault(job, {})[what] = found
            self.path.write_text(json.dumps(self.data, indent=1) + "\n")

    def print_ratios(self):
        for job, what, peer, most in TARGETS:
            runs = self.data["jobs"].get(job, {})
            if what in runs and peer in runs:
                ratio = runs[what]["seconds"] / runs[peer]["seconds"]
                verdict = "met" if ratio <= most else "MISSED"
                print(f"{job:13}{f'{what} / {peer}':32}{ratio:5.2f}  target {most}: {verdict}")

    def problems(self):
        for job, runs in self.data["jobs"].items():
            # Eager mode rounds differently, which may choose other tokens.
            values = [float(run["result"]) for what, run in runs.items() if what != "eager"]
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
    axes.set_xlabel(f"Seconds for the whole process, on an {data['card']}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=f"some of {', '.join(JOBS)}")
    names = [step for group in STEPS for step in group]
    parser.add_argument("--steps", nargs="+", choices=names, default=names)
    parser.add_argument("--runs", nargs="+", choices=WARM, default=WARM, help="of the warm step")
    parser.add_argument("--adapters", default="all", help="as KERNELCACHE_ADAPTERS: all,-dynamo")
    parser.add_argument("--together", action="store_true", help="run the jobs side by side")
    parser.add_argument("--repeat", type=int, default=3, help="take the median of N runs")
    parser.add_argument("--keep", type=Path, help="a folder for the hosts, to go on from later")
    parser.add_argument("--results", type=Path, help="a JSON file to add the figures to")
    parser.add_argument("--chart", help="draw the results into this file, and run nothing")
    options = parser.parse_args()
    if options.chart:
        return draw(Results(options.results).data, options.chart)
    if not HAS_GPU and (others := set(options.jobs) - set(ON_A_CPU)):
        return print(f"{', '.join(sorted(others))}: no GPU was found. Try {' or '.join(ON_A_CPU)}.")
    with tempfile.TemporaryDirectory() as temporary:
        work = (options.keep or Path(temporary)).absolute()
        results = Results(options.results or Path(temporary, "results.json"))
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        cards = subprocess.check_output(query, text=True) if HAS_GPU else "x86-64 CPU"
        results.data["card"] = cards.partition("\n")[0]
        print(results.data["card"], flush=True)
        jobs = [Job(name, work, results, options) for name in options.jobs]
        if not (work / "pyc").exists():
            with writing_pyc_of_compilers(work / "pyc"):
                at_once(Job.write_pyc, jobs)
        for group in STEPS:
            steps = [step.replace("-", "_") for step in group if step in options.steps]
            due = [getattr(job, step) for job in jobs for step in steps]
            list((at_once if options.together and due else map)(lambda step: step(), due))
        results.print_ratios()
    return "\n".join(results.problems()) or None


if __name__ == "__main__":
    sys.exit(main())
