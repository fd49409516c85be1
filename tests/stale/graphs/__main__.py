"""Looks for stale graphs: edits torch.compile programs, and runs them with and without the cache.

    python tests/stale/graphs --seed 1 --programs 30

It exits with 1 if a result differs, or if a program that ran before compiles again.
"""

import argparse
import collections
import json
import random
import shutil
import sys
import tempfile
from pathlib import Path

TESTS = Path(__file__).absolute().parents[2]
sys.path[1:1] = [str(TESTS), str(TESTS / "field")]

from field_harness import Field, start_server  # noqa: E402
from graph_routes import RANK_ROUTES, ROUTES, SOURCES, program  # noqa: E402


def findings(field, route, source, edits, dice, counts):
    expected, torchs_folder = {}, 0
    for step in range(edits + 1):
        number = dice.choice((3, 4, 5, 6))
        files, variables = program(route, source, number)
        if dice.random() < 0.3:  # another checkout, while the first stays as it was
            field.root = Path(shutil.copytree(field.root, field.base / f"checkout {step}"))
            if source == "file beside the code":  # the file at its old path must match too
                expected.clear()
        for name, text in files.items():
            field.write(name, text)
        torchs_folder += dice.random() < 0.5
        is_known = number in expected
        if not is_known:
            empty = {"TORCHINDUCTOR_CACHE_DIR": field.base / f"empty-{step}"}
            plain = field.job("import job", before="without_caches()", **empty, **variables)
            expected[number] = plain.result[0]
        host = {"TORCHINDUCTOR_CACHE_DIR": field.base / f"torch-{torchs_folder}"}
        run = field.job("import job", **host, **variables)
        found, work = run.result
        counts.update({"edits": step > 0, "runs with no trace": not work})
        if found != expected[number]:
            yield "differences", f"{found} instead of {expected[number]}"
        elif is_known and "graphs" in work:
            yield "needless compiles", field.reasons()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--programs", type=int, default=10)
    parser.add_argument("--edits", type=int, default=5, help="for each program")
    options = parser.parse_args()
    dice, routes = random.Random(options.seed), []
    counts = collections.Counter({"differences": 0, "needless compiles": 0})
    with tempfile.TemporaryDirectory() as name:
        server = start_server(Path(name), "inductor")
        try:
            for index in range(options.programs):
                every = [*ROUTES, *RANK_ROUTES]
                routes = routes or dice.sample(every, len(every))
                route, source = routes.pop(), dice.choice(list(SOURCES))
                (base := Path(name, str(index))).mkdir()
                field = Field(base, "inductor", server)
                for kind, detail in findings(field, route, source, options.edits, dice, counts):
                    counts[kind] += 1
                    print(f"{kind}: {route}, from a {source}: {detail}", flush=True)
                shutil.rmtree(base)
        finally:
            server.stop()
    print(json.dumps(counts))
    return bool(counts["differences"] or counts["needless compiles"])


if __name__ == "__main__":
    sys.exit(main())
