"""Runs programs in forks of a process that has made their imports, which saves seconds a run."""

import gc
import importlib
import multiprocessing
import os
import pkgutil
import runpy
import signal
import sys
import tempfile
import time
import traceback

import oracle
from cute_programs import HOST
from harness import Run

_TIMEOUT = 300


def warm_up(folder):
    """The DSL's first compile loads much that a fork can inherit."""
    sys.modules.update(torch=None, jax=None)
    import probe  # noqa: F401

    path = folder / "warm_up.py"
    kernel = "@cute.jit\ndef f(x: cute.Tensor): x[0] = 1.0\n"
    calls = "cute.compile(f, vector(), options=FFI)\nf(dynamic(numpy.ones(1, 'float32')))"
    path.write_text(f"import numpy\n{HOST}{kernel}{calls}")
    with tempfile.TemporaryFile() as quiet:
        loud = os.dup(2)
        os.dup2(quiet.fileno(), 2)
        try:
            runpy.run_path(str(path))
        finally:
            os.dup2(loud, 2)


# What a miss imports, and what the routes do.
_OURS = ("_engine", "_functions", "_host", "_inputs", "_model", "_store.local")
_THEIRS = (
    "numpy.random probe argparse decimal fractions inspect logging subprocess tempfile sqlite3"
)


def _load_cache(has_dsl):
    """Only what does not depend on the program: our modules, and digests of the DSL."""
    for name in _OURS:
        package = importlib.import_module(f"kernelcache.{name}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if not any(word in module.name for word in ("workers", "site", "sinks.torch")):
                importlib.import_module(module.name)
    oracle.install()
    if has_dsl:
        from kernelcache._adapters import cute
        from kernelcache._adapters.cute import bare, state  # noqa: F401

        cute.key_parts()
        cute.patches()


def servers(*, has_dsl):
    for name in _THEIRS.split():
        importlib.import_module(name)
    return Server(False, has_dsl), Server(True, has_dsl)


class Server:
    """One that is not `cached` never imports kernelcache."""

    def __init__(self, cached, has_dsl):
        self._pipe, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("fork")
        arguments = theirs, self._pipe, cached, has_dsl
        context.Process(target=_serve, args=arguments, daemon=True).start()
        theirs.close()

    def run(self, folder, env, args):
        self._pipe.send((str(folder), env, args))
        return Run(*self._pipe.recv())


def _serve(pipe, other_end, cached, has_dsl):
    other_end.close()
    if cached:
        _load_cache(has_dsl)
    elif has_dsl:  # the DSL's own file cache would answer for direct calls
        options = sys.modules["cutlass"].cutlass_dsl.CuTeDSL._get_dsl().envar
        options.no_cache = options.disable_file_caching = True
    gc.freeze()
    while True:
        try:
            request = pipe.recv()
        except EOFError:
            return
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
            child = os.fork()
            if not child:
                os.dup2(out.fileno(), 1)
                os.dup2(err.fileno(), 2)
                os._exit(_child(*request))
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            out.seek(0), err.seek(0)
            pipe.send((status, out.read(), err.read()))


def _child(folder, env, args):
    try:
        signal.alarm(_TIMEOUT)
        os.chdir(folder)
        os.environ.update(env)
        sys.path[0], sys.argv, sys.dont_write_bytecode = folder, args, True
        # No file of the program was imported before now, as in a new process.
        if files := sys.modules.get("kernelcache._inputs.files"):
            files.STARTED = time.time_ns()
        runpy.run_path(f"{folder}/{args[0]}", run_name="__main__")
    except BaseException:
        traceback.print_exc()
        return 1
    return 0
