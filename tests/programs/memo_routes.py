"""Runs every Nth route of `tests/stale` in several forks that share a cache, with no DSL."""

import importlib
import os
import pickle
import sys
import time
from pathlib import Path

sys.path.insert(1, str(Path(__file__).parents[1] / "stale"))

import oracle
import probe
import routes
from generate import Dealer, Strand

import kernelcache
from kernelcache._inputs import files
from kernelcache._inputs.python import memo

# So that only the value that it ends up in can tell.
HIDDEN_VARIABLE = "int(os.environb[bytes.fromhex('4b4e4f42')])"


def in_fork(strand, number, script, *, cached, calls_first=False):
    """Its result, and whether a memo served."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            os.environ["KNOB"], files.STARTED, served = str(number), time.time_ns(), []
            for name in strand.modules:
                module = importlib.import_module(name)
            recall = memo.recall
            memo.recall = lambda *args: served.append(found := recall(*args)) or found

            def build():
                return repr(module.get())

            build.__qualname__ = strand.name
            build = kernelcache.jit_cache(build) if cached else build
            for _ in range(2 * calls_first):
                build()
            exec(script, {})
            result = build()
            os.write(writer, pickle.dumps((result, any(served))))
        except BaseException:
            sys.excepthook(*sys.exc_info())
        os._exit(0)
    os.close(writer)
    os.waitpid(child, 0)
    with open(reader, "rb") as pipe:
        return pickle.load(pipe)


def main():
    oracle.install()
    for name in ("_functions.function", "_inputs.python.plan", "_inputs.observe.observer"):
        importlib.import_module(f"kernelcache.{name}")  # once, for all forks
    sys.path.insert(0, os.getcwd())
    sys.dont_write_bytecode, dealer = True, Dealer(1)
    stale, no_memo, in_memory = [], [], []
    table = dict(list((routes.HOLDERS | routes.ENCODERS).items())[:: int(sys.argv[1])])
    for index, (name, route) in enumerate(table.items()):
        strand = Strand(f"strand{index}", dealer)
        strand.layers, strand.modules = [(name, route)], [f"{strand.name}.layer{n}" for n in (0, 1)]
        strand.imports = [dealer.deal(routes.IMPORTS, routes.LOCAL_IMPORTS)]
        strand.source, strand.number = ("", HIDDEN_VARIABLE), 2
        for path, text in strand.files().items():
            Path(path).parent.mkdir(exist_ok=True)
            Path(path).write_text(text)
        importlib.invalidate_caches()
        time.sleep(0.005)  # a file's time is coarse
        in_fork(strand, 2, "", cached=True)
        if not in_fork(strand, 2, "", cached=True)[1]:
            no_memo.append(name)
        for change in [(3, ""), *[(2, strand.change(dealer)[1])] * bool(route.change)]:
            if "reload" not in change[1] and (
                in_fork(strand, *change, cached=True)[0]
                != in_fork(strand, *change, cached=False)[0]
            ):
                stale.append(name)
        if route.change and "reload" not in (script := strand.change(dealer)[1]):
            ours, plain = (in_fork(strand, 2, script, cached=c, calls_first=True) for c in (1, 0))
            in_memory += (
                [name] if ours[0] != plain[0] and name not in routes.UNSEEN_IN_MEMORY else []
            )
    stale += [f"{name}, in memory" for name in in_memory]
    probe.report({"routes": len(table), "stale": stale, "no memo": no_memo})


main()
