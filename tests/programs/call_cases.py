"""Runs the cases in cases.json, each in several forks that share a cache.

Its arguments are the modules to import first. For each case it reports the result, the number of
compiles and the reason of a cold run, a warm one and one after the change. Then comes the uncached
result after the change.
"""

import importlib
import json
import marshal
import os
import sys
import time
from pathlib import Path

import probe

import kernelcache
from kernelcache._inputs import files


def in_fork(name, change, *, cached=True):
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            files.STARTED, reasons = time.time_ns(), []
            exec(change, {"os": os, "sys": sys})
            module = importlib.import_module(name)
            value, given = module.value, getattr(module, "GIVEN", ())
            kernelcache.subscribe(lambda event: reasons.append(event.reason))

            def build(*given):
                return repr(value(*given))

            build.__qualname__ = name
            build = kernelcache.jit_cache(build) if cached else build
            found = [build(*given), build.cache_info().misses if cached else 1, "".join(reasons)]
            os.write(writer, marshal.dumps(found))
        except BaseException:
            sys.excepthook(*sys.exc_info())
        os._exit(0)
    os.close(writer)
    os.waitpid(child, 0)
    with open(reader, "rb") as pipe:  # a case may have patched `json`
        return marshal.loads(data) if (data := pipe.read()) else ["failed", 0, ""]


def main():
    ours = ("_functions.function", "_inputs.python.plan", "_inputs.python.calls")
    for name in (*sys.argv[1:], *(f"kernelcache.{name}" for name in ours)):
        importlib.import_module(name)  # once, for all forks
    cases, results = json.loads(Path("cases.json").read_text()), {}
    for index, (source, *_) in enumerate(cases.values()):
        Path(f"case{index}.py").write_text(source)
    time.sleep(0.02)  # a file's time is coarse
    sys.path.insert(0, os.getcwd())
    importlib.invalidate_caches()
    for index, (title, (_, before, change)) in enumerate(cases.items()):
        name, after = f"case{index}", f"{before}\n{change}"
        cold, warm = in_fork(name, before), in_fork(name, before)
        changed = in_fork(name, after) if change else warm
        results[title] = [cold, warm, changed, in_fork(name, after, cached=False)[0]]
    probe.report(results)


main()
