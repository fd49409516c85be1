"""Turns the cache on in a Python that may not have kernelcache installed.

`kernelcache run` puts this folder on PYTHONPATH. Any Python may therefore run this file, so it
keeps to the syntax of all of them, and never raises.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _import_kernelcache():  # type: () -> None
    """The environment's own copy, or else this one, which needs only the standard library."""
    import importlib.machinery

    specs = (finder.find_spec("kernelcache", None) for finder in sys.meta_path)
    found = next((spec for spec in specs if spec is not None), None)
    # A clone or a cache folder of that name is found too, as a namespace package with no origin.
    if found is None or found.origin is None:
        home = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))
        ours = importlib.machinery.PathFinder.find_spec("kernelcache", [home])
        import importlib.util

        assert ours and ours.loader
        module = sys.modules["kernelcache"] = importlib.util.module_from_spec(ours)
        ours.loader.exec_module(module)


def _start():  # type: () -> str
    """Returns why the cache cannot start, if it cannot."""
    if sys.version_info < (3, 10) or sys.platform != "linux":
        return "it needs Python 3.10 or newer on Linux, and this is " + sys.executable
    try:
        if "kernelcache" not in sys.modules:
            _import_kernelcache()
        from kernelcache._engine.activation import at_startup

        at_startup()
    except Exception as error:
        path = getattr(sys.modules.get("kernelcache"), "__file__", None) or "kernelcache"
        return path + " is damaged or of another version: " + repr(error)
    return ""


sys.path[:] = [entry for entry in sys.path if os.path.normpath(entry) != _HERE]
if not hasattr(sys, "_kernelcache_tried"):  # by kernelcache.pth
    _why = _start()
    if _why and sys.stderr:
        sys.stderr.write("kernelcache: the cache cannot start in this process (" + _why + ").\n")

# The sitecustomize that this one hides. If there is none, `site` expects the ImportError.
# Python 2 would empty a module that nothing refers to.
_this = sys.modules.pop("sitecustomize", None)
import sitecustomize  # type: ignore[import-not-found]  # noqa: E402, F401
