"""A compile that starts a Python puts this folder on its PYTHONPATH, to learn what it reads.

Any Python may come here, so this file keeps to the syntax of all of them, and never raises.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
try:
    # The compile's own copy of kernelcache, which this Python may not have installed.
    sys.path.insert(0, _HERE.rsplit("/", 4)[0])
    try:
        __import__("kernelcache")
    finally:
        del sys.path[0]
    __import__("kernelcache._inputs.observe.observer", fromlist=["*"]).observe_this_process()
except Exception:  # it then sends no report, so its parent stores nothing and warns
    pass

# The sitecustomize that this one hides. If there is none, `site` expects the ImportError.
_this = sys.modules.pop("sitecustomize", None)
import sitecustomize  # type: ignore[import-not-found]  # noqa: E402, F401
