"""Lets a forked child import what another thread of its parent was importing.

Python leaves such a module locked for a thread that the child does not have. We import much on
first use, so the child's first cached call would hang. Without this hook it does, at two of the
four points at which tests/test_soak.py forks. No public function releases such a lock.
"""

from __future__ import annotations

import _thread
import os
import sys

# What we import. The program's own modules are not ours to run twice.
_OURS = ("kernelcache", "cryptography")


def _forget_unfinished_imports() -> None:
    locks = getattr(sys.modules.get("_frozen_importlib"), "_module_locks", {})
    for name, reference in list(locks.items()):
        top = name.partition(".")[0]
        is_ours = top in _OURS or top in sys.stdlib_module_names
        if is_ours and getattr(reference(), "owner", None) != _thread.get_ident():
            locks.pop(name, None)
            if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
                del sys.modules[name]


os.register_at_fork(after_in_child=_forget_unfinished_imports)
