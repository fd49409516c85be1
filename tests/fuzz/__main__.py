"""Fuzzes the readers of stored formats: python tests/fuzz [TARGET...] --seconds 120

Any exception but the documented one, any input that takes too long and any that takes too much
memory ends a target. The input is then saved as TARGET-crash-..., the status is 1, and
`python tests/fuzz TARGET --replay FILE` shows the fault again.
"""

import argparse
import importlib
import logging
import os
import resource
import sys
import tempfile
from pathlib import Path

import atheris
from mutation import mutate

TARGETS = ("entry", "bundle", "recording", "events")
MAX_MIB, MAX_INPUT = 512, 16384
_FORBIDDEN = ("subprocess.", "os.system", "os.exec", "os.posix_spawn", "socket.connect", "pickle.")


def _audit(event, args):
    if event.startswith(_FORBIDDEN):
        os.write(2, f"an input led to {event}{args}\n".encode())
        os.abort()


def fuzz(name, target, options, scratch):
    """In a process of its own, since libFuzzer never returns."""
    os.environ["KERNELCACHE_DIR"] = str(scratch / "cache")
    corpus = scratch / "corpus"
    corpus.mkdir(parents=True)
    for number, seed in enumerate(target.seeds()):
        (corpus / str(number)).write_bytes(seed)
    flags = {
        "seed": options.seed,
        "runs": options.runs,
        "max_total_time": 0 if options.runs > 0 else options.seconds,
        "max_len": MAX_INPUT,
        "len_control": 0,
        "rss_limit_mb": MAX_MIB,
        "timeout": options.timeout,
        "artifact_prefix": f"{name}-",
        "print_final_stats": 1,
        "verbosity": 0,
    }
    # libFuzzer looks at the memory once a second, which is too late for a sudden allocation.
    resource.setrlimit(resource.RLIMIT_DATA, (4 * MAX_MIB << 20,) * 2)
    sys.addaudithook(_audit)
    print(f"== {name}", file=sys.stderr, flush=True)
    arguments = [name, *(f"-{flag}={value}" for flag, value in flags.items())]
    atheris.Setup([*arguments, options.replay or str(corpus)], target.check, custom_mutator=mutate)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser("python tests/fuzz", description=__doc__.partition("\n\n")[2])
    parser.add_argument("targets", nargs="*", default=TARGETS, help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=int, default=120, help="for each target")
    parser.add_argument("--runs", type=int, default=-1, help="so many inputs, however long")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--timeout", type=int, default=10, help="seconds for one input")
    parser.add_argument("--replay", metavar="FILE")
    options = parser.parse_args()
    for variable in [name for name in os.environ if "KERNELCACHE_" in name]:
        del os.environ[variable]
    os.environ |= {"KERNELCACHE_TARGET": "sm_90a", "OPENBLAS_NUM_THREADS": "1"}
    logging.getLogger("kernelcache").addHandler(logging.NullHandler())
    # An entry is code, and none of these must run: no adapter may load one.
    sys.modules["kernelcache._adapters.cute"] = None
    with atheris.instrument_imports(
        include=["kernelcache"], exclude=["kernelcache._inputs.python"]
    ):
        modules = {name: importlib.import_module(f"{name}_target") for name in options.targets}
    failed = []
    in_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="kernelcache-fuzz-", dir=in_memory) as scratch:
        for name, target in modules.items():
            if not (child := os.fork()):
                try:
                    fuzz(name, target, options, Path(scratch, name))
                except SystemExit as end:
                    os._exit(bool(end.code))
                except BaseException:
                    sys.excepthook(*sys.exc_info())
                os._exit(1)
            failed += [name] if os.waitpid(child, 0)[1] else []
    return f"FAILED: {', '.join(failed)}" if failed else 0


sys.exit(main())
