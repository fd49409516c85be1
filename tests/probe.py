"""Imported by the tests' programs: counts compiles at the compiler, and reports a result."""

import json
import os
import sys
import types
from importlib import machinery


def compiled():
    """A compiler has run. Also the stand-in compiler of programs that return bytes."""
    os.write(2, b"@compile\n")
    sys.audit("probe.compiled")


def during_compile(action):
    """By way of an audit hook, so that the action is no part of what a kernel depends on."""
    sys.addaudithook(lambda event, _: event == "probe.compiled" and action())


def report(value):
    os.write(1, b"@result " + json.dumps(value, default=_plain).encode() + b"\n")


def _plain(value):
    return value.decode() if isinstance(value, bytes) else value.tolist()


def _count_cute(module):
    original, audit = module.Compiler.compile, sys.audit

    def compile(*args, **kwargs):
        os.write(2, b"@compile\n")
        audit("probe.compiled")
        return original(*args, **kwargs)

    # With the DSL's own globals, so that counting is no part of what a kernel depends on.
    counting = types.FunctionType(compile.__code__, vars(module), closure=compile.__closure__)
    counting.__module__ = module.__name__
    counting._kernelcache_hook = counting.__wrapped__ = original
    module.Compiler.compile = counting


# Module -> what to do once it has run.
COUNTERS = {"cutlass.base_dsl.compiler": _count_cute}


class _Finder:
    def __init__(self):
        # An unknown import hook would take every test off the usual path.
        self.__module__ = machinery.__name__

    def find_spec(self, name, path=None, target=None):
        if name not in COUNTERS:
            return None
        spec = machinery.PathFinder.find_spec(name, path)
        if spec is not None:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), COUNTERS[name](module))
        return spec


for _name, _count in COUNTERS.items():
    if _name in sys.modules:
        _count(sys.modules[_name])
# Behind other import hooks, since it does not ask them.
sys.meta_path.insert(sys.meta_path.index(machinery.PathFinder), _Finder())
