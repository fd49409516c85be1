"""Several hosts: one program, and a cache folder for each."""

import collections
import os
import signal
from pathlib import Path

import servers

# `main.py 1 2` reports its kernels and their events. A compile waits while the file `hold` exists,
# if it is the first to find it.
PROGRAM = """
    import contextlib, os, sys, time
    import kernelcache, probe

    @probe.during_compile
    def hold():
        with contextlib.suppress(FileNotFoundError):
            os.rename("hold", "holding")
            while os.path.exists("holding"):
                time.sleep(0.01)

    @kernelcache.jit_cache
    def kernel(n):
        probe.compiled()
        return b"kernel %d" % n

    def main(numbers):
        with kernelcache.capture() as events:
            kernels = [kernel(int(n)) for n in numbers]
        probe.report({"kernels": kernels, "events": [event.as_dict() for event in events]})

    if __name__ == "__main__":
        main(sys.argv[1:])
"""
# Reports what its kernel makes of 1, the outcome, and whether it was traced.
CUTE_PROGRAM = """
    import numpy, kernelcache, probe

    @kernelcache.jit_cache
    def build(factor):
        import cutlass, cutlass.cute as cute

        @cute.jit
        def scale(x: cute.Tensor):
            x[0] = x[0] * factor

        generic = cutlass.AddressSpace.generic
        x = cute.runtime.make_fake_compact_tensor(cutlass.Float32, (1,), memspace=generic)
        return cute.compile(scale, x, options="--enable-tvm-ffi")

    x = numpy.ones(1, numpy.float32)
    with kernelcache.capture() as events:
        build(3)(x)
    probe.report([x, events[0].outcome, events[0].trace_ms > 0])
"""


class Fleet:
    def __init__(self, project, variables=None):
        self.project = project
        project.env = servers.without_clouds(project.env) | (variables or {})
        project.write("kernels.py", PROGRAM)
        project.write("main.py", "import sys, kernels; kernels.main(sys.argv[1:])")

    def folder(self, host):
        return self.project.base / f"host-{host}"

    def entries(self, host):
        return sorted(self.folder(host).glob("entries-v1/*/*"))

    def variables(self, host, **settings):
        """Settings go by their names in lower case, and other variables in upper case."""
        named = {k if k.isupper() else f"KERNELCACHE_{k.upper()}": v for k, v in settings.items()}
        return {"KERNELCACHE_DIR": self.folder(host), "FLEET_HOST": self.folder(host), **named}

    def start(self, host, *numbers, script="main.py", **settings):
        return self.project.start(script, *numbers, env=self.variables(host, **settings))

    def run(self, host, *numbers, **settings):
        return checked(self.start(host, *numbers, **settings), *numbers)

    def cli(self, host, *args, check=True, **settings):
        return self.project.cli(*args, check=check, env=self.variables(host, **settings))

    def hold(self):
        self.project.write("hold", "")

    def is_holding(self):
        return (self.project.root / "holding").exists()

    def let_go(self):
        (self.project.root / "holding").unlink()

    def helpers(self, host):
        return helpers_of(self.folder(host))

    def kill_helpers(self, host):
        (helper,) = self.helpers(host)
        os.kill(helper, signal.SIGKILL)


def helpers_of(folder):
    """The remote helpers that a host's programs started, known by a variable of theirs."""
    found, mark = [], f"FLEET_HOST={folder}\0".encode()
    for process in Path("/proc").glob("[0-9]*"):
        try:
            is_helper = b"\0kernelcache-courier\0" in (process / "cmdline").read_bytes()
            if is_helper and mark in (process / "environ").read_bytes():
                found.append(int(process.name))
        except OSError:
            continue
    return found


def checked(started, *numbers):
    """Waits for the program, which must have got the right kernels."""
    run = started.finish()
    assert run.result["kernels"] == [f"kernel {n}" for n in numbers]
    assert "Traceback" not in run.stderr
    return run


def outcomes(*runs):
    return collections.Counter(event["outcome"] for run in runs for event in run.result["events"])


def reason(run):
    return run.result["events"][0]["reason"]
