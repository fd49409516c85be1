"""Looks for a stored trace of Dynamo's that gives a wrong result.

    python tests/stale/dynamo --edits 2000 --seed 1    # generated edits, compared with eager mode
    python tests/stale/dynamo --each                   # each route once, alone
    python tests/stale/dynamo --models                 # architectures of transformers

The last line of the output is a summary in JSON.
"""

import argparse
import collections
import functools
import itertools
import json
import random
import re
import shutil
import sys
import tempfile
from pathlib import Path

import forks
from programs import FRAMES, Program
from routes import MAY_TRACE, ON_NUMBERS, ON_TENSORS, PROCESS_WIDE, ROUTES

# The programs that share a process. Only the last may change the whole process.
_TOGETHER = 4
# The second is for a tensor subclass, the first time that a graph with a fallback runs.
_TORCHS_ERROR = re.compile(r"torch\._dynamo\.exc|_AnalyzeCustomOpInputOutputMode")


class Search:
    def __init__(self, base, is_verbose):
        self.base, self.is_verbose = base, is_verbose
        self.counts, self.problems = collections.Counter(), []

    def problem(self, kind, program, detail):
        self.problems.append(kind)
        print(f"{kind}: {program}\n    {detail}", flush=True)

    def run(self, programs):
        """Each run is in a new folder, as on a new host."""
        folders = [Path(tempfile.mkdtemp(dir=self.base)) for _ in programs]
        for folder, program in zip(folders, programs, strict=True):
            for name, text in program.files().items():
                (folder / name).write_text(text)
        works = [functools.partial(forks.run_main, folder) for folder in folders]
        runs = forks.all_in_a_fork(works, self.base / "cache")
        for program, work, run, folder in zip(programs, works, runs, folders, strict=True):
            self.judge(program, work, run)
            shutil.rmtree(folder)
        return runs

    def judge(self, program, work, run):
        if self.is_verbose:
            print(program.routes, program.values, run.events, flush=True)
        run.is_right = not run.error and run.result[0] == run.result[1]
        if not run.is_right:
            traced = forks.in_a_fork(work, self.base / "cache", adapters="-dynamo")
            detail = run.error.strip()[-300:] or f"{run.result} {run.events}"
            is_torchs = not run.error or all(_TORCHS_ERROR.search(r.error) for r in (run, traced))
            if traced.result == run.result and is_torchs:
                self.counts["runs in which torch's own trace differs from eager mode"] += 1
                print(f"torch itself: {program}\n    {detail}", flush=True)
            else:
                self.problem("failed" if run.error else "wrong", program, detail)
        if run.warnings:
            self.problem("warned", program, run.warnings)

    def try_edits(self, programs, edits):
        """`edits` has some for each program. They count only if its trace is skipped."""
        self.run(programs)
        for program, again in zip(programs, self.run(programs), strict=True):
            program.is_skipped, program.result = again.is_right and not again.traced, again.result
            if again.is_right and again.traced and not MAY_TRACE.keys() & program.routes:
                self.problem("traced again", program, again.events)
            self.counts["programs"] += 1
            self.counts["programs that skip their trace"] += program.is_skipped
        for turn in itertools.zip_longest(*edits):
            edited = list(itertools.compress(programs, turn))
            for program, (index, value) in zip(edited, filter(None, turn), strict=True):
                program.values[index] = value
            for program, run in zip(edited, self.run(edited), strict=True):
                self.count_edit(program, run)

    def count_edit(self, program, run):
        if program.is_skipped:
            self.counts["edits"] += 1
            self.counts["edits of programs with a graph"] += program.frame != "no graph"
            self.counts["edits that changed the result"] += run.result != program.result
            self.counts["edits back to a stored trace"] += not run.traced
        else:
            self.counts["edits of programs that always trace"] += 1
        program.result = run.result

    def each(self, names):
        for name in names or ROUTES:
            frame = "no graph" if name in ON_NUMBERS else "training"
            self.try_edits([Program(name, frame, [name], [0], [False])], [[(0, 1)]])

    def generated(self, count, seed):
        chance = random.Random(seed)
        local = [name for name in ON_NUMBERS if name not in PROCESS_WIDE]
        numbers, wide, tensors, others, frames = (
            _in_turns(chance, one) for one in (local, PROCESS_WIDE, ON_TENSORS, MAY_TRACE, FRAMES)
        )

        def program(slot, frame, routes):
            if "def backward" in ROUTES[routes[0]][0]:
                frame = "training"
            elif frame == "no graph" and routes[0] not in ON_NUMBERS:
                frame = "function"
            values = [chance.randrange(3) for _ in routes]
            apart = [chance.random() < 0.5 for _ in routes]
            return Program(f"seed {seed}", frame, routes, values, apart, slot)

        while self.counts["edits"] < count:
            programs = [
                program(slot, next(frames), [next(numbers) for _ in range(5)])
                for slot in range(1, _TOGETHER)
            ]
            if (draw := chance.random()) < 0.45:  # alone, since it could hide the others
                programs.append(program(0, next(frames), [next(others)]))
            elif draw < 0.8:
                programs.append(program(0, next(frames), [next(tensors), next(numbers)]))
            else:
                programs.append(program(0, next(frames), [next(wide), next(wide), next(numbers)]))
            self.try_edits(programs, [_edits(chance, one.values) for one in programs])
            print(f"{self.counts['edits']} edits", end="\r", file=sys.stderr)


def _in_turns(chance, routes):
    while True:
        yield from chance.sample(list(routes), len(routes))


def _edits(chance, values):
    """Three for each route. `values` is the program's own list, which each edit changes."""
    places = [*range(len(values))] * 3
    for index in chance.sample(places, len(places)):
        yield index, chance.choice([value for value in range(3) if value != values[index]])


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--edits", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--each", nargs="*", metavar="ROUTE")
    parser.add_argument("--models", nargs="*", metavar="MODEL_TYPE")
    parser.add_argument("--cuda", action="store_true", help="compile the models for a GPU")
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as base:
        search = Search(Path(base), options.verbose)
        if options.models is not None:
            import models

            models.compare(search, options.models, is_on_gpu=options.cuda)
        else:
            forks.warm_up(base)
        if options.each is not None:
            search.each(options.each)
        search.generated(options.edits, options.seed)
    print(json.dumps(search.counts | collections.Counter(search.problems)))
    return bool(search.problems)


if __name__ == "__main__":
    sys.exit(main())
