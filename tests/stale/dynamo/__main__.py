"""Looks for a stored trace of Dynamo's that gives a wrong result.

    python tests/stale/dynamo --edits 2000 --seed 1    # generated edits, compared with eager mode
    python tests/stale/dynamo --each                   # each route once, alone
    python tests/stale/dynamo --models                 # architectures of transformers

The last line of the output is a summary in JSON.
"""

import argparse
import collections
import functools
import json
import random
import shutil
import sys
import tempfile
from pathlib import Path

import forks
from programs import FRAMES, Program
from routes import MAY_TRACE, ON_NUMBERS, ON_TENSORS, ROUTES


class Search:
    def __init__(self, base, is_verbose):
        self.base, self.is_verbose = base, is_verbose
        self.counts, self.problems = collections.Counter(), []

    def problem(self, kind, program, detail):
        self.problems.append(kind)
        print(f"{kind}: {program}\n    {detail}", flush=True)

    def run(self, program):
        """Each run is in a new folder, as on a new host."""
        folder = Path(tempfile.mkdtemp(dir=self.base))
        for name, text in program.files().items():
            (folder / name).write_text(text)
        work = functools.partial(forks.run_main, folder)
        run = forks.in_a_fork(work, self.base / "cache")
        if self.is_verbose:
            print(program.routes, program.values, run.events, flush=True)
        run.is_right = not run.error and run.result[0] == run.result[1]
        if not run.is_right:
            traced = forks.in_a_fork(work, self.base / "cache", adapters="-dynamo")
            detail = run.error.strip()[-300:] or f"{run.result} {run.events}"
            is_torchs = not run.error or all("torch._dynamo.exc" in r.error for r in (run, traced))
            if traced.result == run.result and is_torchs:
                self.counts["runs in which torch's own trace differs from eager mode"] += 1
                print(f"torch itself: {program}\n    {detail}", flush=True)
            else:
                self.problem("failed" if run.error else "wrong", program, detail)
        shutil.rmtree(folder)
        if run.warnings:
            self.problem("warned", program, run.warnings)
        return run

    def try_edits(self, program, edits):
        """An edit counts only if the program is one whose trace is skipped."""
        self.run(program)
        again = self.run(program)
        is_skipped = again.is_right and not again.traced
        if again.is_right and not is_skipped and not MAY_TRACE.keys() & program.routes:
            self.problem("traced again", program, again.events)
        self.counts["programs"] += 1
        self.counts["programs that skip their trace"] += is_skipped
        earlier = again.result
        for index, value in edits:
            program.values[index] = value
            run = self.run(program)
            self.counts["edits"] += is_skipped
            self.counts["edits of programs that always trace"] += not is_skipped
            self.counts["edits that changed the result"] += is_skipped and run.result != earlier
            self.counts["edits back to a stored trace"] += is_skipped and not run.traced
            earlier = run.result

    def each(self, names):
        for name in names or ROUTES:
            frame = "no graph" if name in ON_NUMBERS else "function"
            self.try_edits(Program(name, frame, [name], [0], [False]), [(0, 1)])

    def generated(self, count, seed):
        chance = random.Random(seed)
        numbers, tensors, others = (
            _in_turns(chance, one) for one in (ON_NUMBERS, ON_TENSORS, MAY_TRACE)
        )
        while self.counts["edits"] < count:
            frame, routes = chance.choice(list(FRAMES)[1:]), []
            if (draw := chance.random()) < 0.15:  # alone, since it could hide the others
                routes = [next(others)]
            elif draw < 0.27:
                routes = [next(tensors), next(numbers), next(numbers)]
            else:
                frame, routes = "no graph", [next(numbers) for _ in range(5)]
            values = [chance.randrange(3) for _ in routes]
            apart = [chance.random() < 0.5 for _ in routes]
            program = Program(f"seed {seed}", frame, routes, values, apart)
            self.try_edits(program, _edits(chance, values))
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
