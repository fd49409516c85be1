"""Times all that `kernelcache run` makes a process do while it imports its libraries.

That is our own imports, the import hooks, the stubs and what they install, the import timer, the
bytecode adapter and the wrappers around torch's registrations. What we save there is left out.
"""

import collections
import os
import sys
import time
import timeit

seconds = collections.Counter()
_now = [None, 0.0]


def _switch(label):
    now, (earlier, since) = time.perf_counter(), _now
    if earlier:
        seconds[earlier] += now - since
    _now[:] = label, time.perf_counter()
    return earlier


def _as(label, function):
    """Its time counts under that label, or not at all with None."""

    def timed(*args, **kwargs):
        earlier = _switch(label)
        try:
            return function(*args, **kwargs)
        finally:
            _switch(earlier)

    return timed


def _time(label, owner, *names):
    for name in names:
        setattr(owner, name, _as(label, getattr(owner, name)))


def _time_import_hooks(imports):
    run_hooks = imports._Loader.exec_module

    def exec_module(loader, module):
        loader._loader.exec_module = _as(None, loader._loader.exec_module)
        _as(f"hooks of {loader._spec.name}", run_hooks)(loader, module)

    imports._Loader.exec_module = exec_module


def _time_registrations(hooks):
    wrap = hooks.wrap

    def timed_wrap(owner, name, wrapper, **options):
        def timed(original, *args, **kwargs):
            return wrapper(_as(None, original), *args, **kwargs)

        is_registration = getattr(owner, "__name__", "") == "Library"
        chosen = _as("torch's registrations", timed) if is_registration else wrapper
        wrap(owner, name, chosen, **options)

    hooks.wrap = timed_wrap


def _start():
    from kernelcache._adapters import bytecode
    from kernelcache._engine import activation, hooks
    from kernelcache._host import copies, imports

    _time_import_hooks(imports)
    _time_registrations(hooks)
    _time("copies", copies.Watch, "_collect")
    _time("first uses", hooks.FirstUse, "install")
    _time("bytecode", bytecode, "_code")
    activation.at_startup()


def start():
    """As `kernelcache run` does."""
    assert "kernelcache" not in sys.modules
    os.environ["_KERNELCACHE_ADAPTERS"] = "[]"  # `run` has read the entry points
    _as("start", _start)()


def _added_to_each_import():
    """By our finder and our timer. A clock around each call would take longer than they do."""
    finder = sys.modules["kernelcache._host.imports"]._finder
    timed = sys.modules["_frozen_importlib"]._ModuleLockManager

    def locking(manager):
        with manager("no such module"):
            pass

    def ours():
        finder.find_spec("no such module")
        locking(timed)

    with timed("an outer import"):
        usual = timeit.timeit(lambda: locking(timed.__base__), number=1000)
        return (timeit.timeit(ours, number=1000) - usual) / 1000


def so_far():
    """Seconds, by what they were spent on."""
    if not seconds:
        return {}
    return {**seconds, "finder and timer": len(sys.modules) * _added_to_each_import()}
