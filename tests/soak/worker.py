"""A process whose threads get, compile and fork: `worker.py NAME SEED [cute]`.

Each line on stdin starts the threads, or stops them. It reports on stdout:

    @op THREAD OUTCOME [TAG...]     a call returned the right result
    @rest NAME FIGURES              the threads have stopped

Any other output is a failure.
"""

import faulthandler
import gc
import json
import logging
import os
import random
import signal
import sys
import threading
import time
import traceback
import warnings

import kernels

from kernelcache._functions import memory_table
from kernelcache._inputs.python import kept

THREADS = 3
# Most calls want a few kernels, so they race. The rest overflow the cache.
HOT, COLD = 4, 100
# These are equal, or nearly, and must all be told apart.
SPELLINGS = (int, float, str, lambda n: (n, n == 1), lambda n: (n, int(n == 1)))
TAGS = ("damaged", "evicted", "could not be read")
# The warnings that the faults explain.
EXPECTED = ("is damaged", "no space left", "file too large", "gave up waiting")
EXPECTED += ("from the remote", "to the remote", "on the remote", "its helper process failed")


def say(text):
    os.write(1, f"{text}\n".encode())


class Listener(logging.Handler):
    """Not a subscriber, since one would switch off the memory tier's fast path."""

    last = threading.local()

    def emit(self, record):
        event = self.last.event = getattr(record, "event", None)
        if event is None and not any(words in record.getMessage() for words in EXPECTED):
            say(f"unexpected warning: {record.getMessage()}")
        elif event and (event.outcome == "uncacheable" or "did not load" in event.reason):
            say(f"unexpected event: {event}")


def operate(name, rng, module, *tags):
    ((_, call, expected),) = rng.choices(module.CALLS, [weight for weight, *_ in module.CALLS])
    argument = rng.choice(SPELLINGS)(rng.randrange(HOT if rng.random() < 0.85 else COLD))
    if rng.random() < 0.5:  # or nearly all would be memory hits
        for function in module.CACHED:
            function.cache_clear()
    Listener.last.event = None
    try:
        if call(argument) != expected(argument):
            say(f"wrong result: {call.__name__}({argument!r}), {Listener.last.event}")
    except Exception:
        say(f"exception: {call.__name__}({argument!r})\n{traceback.format_exc()}")
    event = Listener.last.event
    tags += tuple(tag.replace(" ", "-") for tag in TAGS if event and tag in event.reason)
    say(f"@op {name} {event.outcome if event else 'memory_hit'} {' '.join(tags)}")


def fork(name, rng):
    """The child goes on using the cache, whatever the other threads were doing."""
    seed, child = rng.random(), os.fork()
    if not child:
        rng = random.Random(seed)
        for _ in range(5):
            operate(name, rng, kernels, "forked")
        if not gc.isenabled():
            say("the garbage collector is off in a forked child")
        os._exit(0)
    if status := os.waitpid(child, 0)[1]:
        say(f"a forked child ended with the wait status {status}")


def work(name, rng, stop, cute):
    if name.endswith(".0"):  # while the others make their first calls, and so import modules
        time.sleep(rng.random() * 0.02)
        fork(name, rng)
    while not stop.is_set():
        draw = rng.random()
        if draw < 0.01:
            fork(name, rng)
        elif cute and draw < 0.2:
            operate(name, rng, cute, "cute")
        else:
            operate(name, rng, kernels)


def figures():
    # A thread that waited in vain ends when the lock's holder lets go.
    while any(thread.name == "kernelcache-lock" for thread in threading.enumerate()):
        time.sleep(0.01)
    # These two fill slowly up to their bounds, which would hide a small leak.
    memory_table.clear_all()
    assert len(kept.kept) <= kept.MAX_KEPT + THREADS
    kept.kept.clear()
    assert gc.isenabled()
    gc.collect()
    with open("/proc/self/statm") as file:
        resident = int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": threading.active_count(),
        "blocks": sys.getallocatedblocks(),
        "KiB": resident >> 10,
    }


def main(name, seed, with_cute=""):
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    warnings.filterwarnings("ignore", ".*multi-threaded.*fork", DeprecationWarning)
    sys.setswitchinterval(1e-3)
    logging.getLogger("kernelcache").addHandler(Listener())
    logging.getLogger("kernelcache").setLevel(logging.INFO)
    sys.modules.update(torch=None, jax=None)  # the DSL would import them, which takes seconds
    cute = with_cute and __import__("cute_kernels")
    rngs = [random.Random(f"{seed} {index}") for index in range(THREADS)]
    while sys.stdin.readline():
        stop = threading.Event()
        threads = [
            threading.Thread(target=work, args=(f"{name}.{index}", rng, stop, cute))
            for index, rng in enumerate(rngs)
        ]
        for thread in threads:
            thread.start()
        sys.stdin.readline()
        stop.set()
        for thread in threads:
            thread.join()
        say(f"@rest {name} {json.dumps(figures())}")


if __name__ == "__main__":
    main(*sys.argv[1:])
