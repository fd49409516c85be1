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


def in_fork(strand, number, script, *, cached):
    """Its result, and whether a memo served."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            os.environ["KNOB"], files.STARTED, served = str(number), time.time_ns(), []
            for name in strand.modules:
                module = importlib.import_module(name)
            exec(script, {})
            recall = memo.recall
            memo.recall = lambda *args: served.append(found := recall(*args)) or found

            def build():
                return repr(module.get())

            build.__qualname__ = strand.name
            result = (kernelcache.jit_cache(build) if cached else build)()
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
    stale, no_memo = [], []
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
    probe.report({"routes": len(table), "stale": stale, "no memo": no_memo})


main()
