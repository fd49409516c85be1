"""`kernelcache run` puts this folder on PYTHONPATH, and so every Python below it comes here.

Any Python may, so this file keeps to the syntax of all of them, and never raises.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _enable():  # type: () -> None
    try:
        __import__("kernelcache")
    except ImportError:
        # Another environment. The cache itself needs only the standard library.
        import importlib.util

        folder = os.path.dirname(os.path.dirname(_HERE))
        spec = importlib.util.spec_from_file_location("kernelcache", folder + "/__init__.py")
        assert spec and spec.loader
        kernelcache = sys.modules["kernelcache"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(kernelcache)
    __import__("kernelcache._engine.activation", fromlist=["start"]).start()


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
if sys.version_info >= (3, 10) and sys.platform == "linux":
    try:  # noqa: SIM105
        _enable()
    except Exception:
        pass

# The sitecustomize that this one hides. If there is none, `site` expects the ImportError.
# Python 2 would empty a module that nothing refers to.
_this = sys.modules.pop("sitecustomize", None)
import sitecustomize  # type: ignore[import-not-found]  # noqa: E402, F401
