"""Looks for stale kernels: runs generated programs with and without the cache, on the CPU.

    python tests/stale --seed 1 --programs 100

It exits with 1 if a result differs, if a harmless edit compiles, or if a program is broken.
"""

import argparse
import collections
import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(1, str(Path(__file__).absolute().parents[1]))

import forks
import oracle
from generate import Dealer, Program
from harness import Project


class Trial:
    """One program, on a cache folder of its own. With `is_fresh`, cached runs are not forks."""

    def __init__(self, base, program, servers, is_fresh):
        base.mkdir()
        self.project, self.program = Project(base), program
        self.plain, self.cached = servers[program.has_dsl]
        self.is_fresh = is_fresh
        self.counts = collections.Counter(programs=1, edits=len(program.steps) - 1)

    def _write(self, step):
        project = self.project
        if project.root.name != step.folder:
            project.root = project.root.rename(project.base / step.folder)
        for name, text in step.files.items():
            path = project.root / name
            if not path.exists() or path.read_text() != text:
                project.write(name, text)

    def _run(self, step, *, cached):
        self._write(step)
        project, is_bare = self.project, "cache" not in self.program.way
        arguments = step.between_calls, "again" if step.repeats else "once"
        if cached and self.is_fresh:
            run = project.run_cached if is_bare else project.run
            return run("main.py", "cached", *arguments, env=step.variables, check=False)
        server = self.cached if cached else self.plain
        mode = "plain" if not cached else "enable" if is_bare else "cached"
        env = {"KERNELCACHE_DIR": str(project.cache), **step.variables}
        return server.run(project.root, env, ["main.py", mode, *arguments])

    def findings(self):
        counts, before, seen, refused = self.counts, None, 0, False
        for step in self.program.steps:
            plain, cached = (self._run(step, cached=cached) for cached in (False, True))
            events = self.project.events()
            hits = [e for e in events[seen:] if e["outcome"] == "disk_hit" and not e["trace_ms"]]
            numbers = plain.results[-1][:-1] if plain.results else None
            was_stored = self.program.has_dsl or not (cached.warnings or refused)
            seen, before = len(events), before or numbers
            refused |= bool(cached.warnings)
            has_hit = bool(hits) and self.program.way != "direct call"
            counts.update(
                {
                    "runs": 1,
                    "fresh processes": self.is_fresh,
                    "runs with a shortcut hit": has_hit,
                    "runs served by a memo": oracle.RECALLED in cached.stderr,
                    "edits that changed the result": numbers != before,
                    "edits before a memory hit": step.repeats,
                    "runs with a refusal": bool(cached.warnings),
                    "harmless edits": step.is_harmless,
                    "harmless edits with a shortcut hit": step.is_harmless and has_hit,
                }
            )
            before = before if step.between_calls not in ("", "pass") else numbers
            if plain.status or not plain.compiles:
                said = f"uncached: status {plain.status}, {plain.compiles} compiles\n"
                yield "broken programs", step, said + plain.stderr[-1500:]
                return
            if (cached.status, cached.results) != (0, plain.results):
                said = f"{cached.results} instead of {plain.results}"
                yield "differences", step, said + cached.stderr[-1500:] * bool(cached.status)
            elif step.is_harmless and cached.compiles and was_stored:
                # A string that is evaluated can reach `sys.path` and `__file__`, which have moved.
                has_eval = any(re.search(r"\beval\(", text) for text in step.files.values())
                reason = self.project.reason()
                if has_eval and re.search("sys.path|the place of the project", reason):
                    self.counts["moves that eval could see"] += 1
                else:
                    yield "needless compiles", step, reason


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--programs", type=int, default=20)
    parser.add_argument("--first", type=int, default=0, help="skip the programs before this one")
    parser.add_argument("--fresh", type=int, default=40, help="use real processes for 1 in N")
    parser.add_argument("--dsl", type=int, default=10, help="use CuTe DSL for 1 in N, 0 for none")
    parser.add_argument("--keep", type=Path, help="copy each program that fails to this folder")
    options = parser.parse_args()
    failures = ["differences", "needless compiles", "broken programs"]
    counts = collections.Counter(dict.fromkeys(failures, 0))
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        env = Project(work).env
        os.environ.clear()
        os.environ.update(env)
        servers = {False: forks.servers(has_dsl=False)}  # while this process is small
        if options.dsl:
            forks.warm_up(work)
            servers[True] = forks.servers(has_dsl=True)
        dealer = Dealer(options.seed)
        programs = [
            Program(dealer, bool(options.dsl) and index % options.dsl == 0)
            for index in range(options.programs)
        ]
        for index, program in list(enumerate(programs))[options.first :]:
            base = work / str(index)
            trial = Trial(base, program, servers, (index + 1) % options.fresh == 0)
            for kind, step, detail in trial.findings():
                counts[kind] += 1
                print(f"{kind}: program {index} ({program.way}), {step.edit}: {detail}")
                print(*(f"  {strand}" for strand in program.strands), sep="\n", flush=True)
                if options.keep:
                    kept = options.keep / f"{options.seed}-{index}"
                    shutil.copytree(trial.project.root, kept, dirs_exist_ok=True)
            counts.update(trial.counts)
            shutil.rmtree(base)
    print(json.dumps(counts))
    return any(counts[kind] for kind in failures)


if __name__ == "__main__":
    sys.exit(main())
