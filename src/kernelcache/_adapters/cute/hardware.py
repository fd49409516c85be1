"""`cutlass.utils.HardwareInfo` compiles an empty kernel in every process, to ask about the GPU.

It gets the cubin by asking for a dump, which would otherwise always be a real compile.
"""

from __future__ import annotations

import tempfile
from types import SimpleNamespace
from typing import Any

from kernelcache import _cache
from kernelcache._adapters import hooks
from kernelcache._adapters.cute import toolchain
from kernelcache._core.key import Key
from kernelcache._lookup import Lookup, current

KIND = "cute_hardware_probe"
_CUBIN = "cubin"


def replay() -> None:
    from cutlass import cute, utils

    # Its constructor needs a GPU, and its kernel does not.
    function = object.__new__(utils.HardwareInfo)._host_function
    with tempfile.TemporaryDirectory() as folder:
        cute.compile(function, options=f"--dump-dir={folder} --keep-cubin")


def is_probe(function: Any) -> bool:
    return getattr(function, "__qualname__", "") == "HardwareInfo._host_function" and (
        function.__module__.startswith("cutlass.")
    )


def compile_probe(original: Any, compiler: Any, *args: Any, **kwargs: Any) -> Any:
    is_wanted = args and is_probe(args[0]) and "--keep-cubin" in str(kwargs.get("options"))
    if not is_wanted or not (current() or any(map(hooks.is_on, ("cute", "quack")))):
        return original(compiler, *args, **kwargs)
    try:
        key = Key("cutedsl HardwareInfo", toolchain.shortcut_parts(), toolchain.shown_variables())
    except Exception:  # the toolchain is unknown
        return original(compiler, *args, **kwargs)

    def build() -> tuple[bytes, _cache.Record]:
        cubin = original(compiler, *args, **kwargs).artifacts.CUBIN
        return cubin, _cache.Record(_CUBIN, {_CUBIN: cubin})

    with Lookup("cutlass.HardwareInfo", toolchain.NAME, str) as lookup:
        lookup.request = (KIND, dict)
        # The holder of this key's lock needs the DSL's lock, which our caller may hold.
        may_wait = not toolchain.holds_lock()
        cubin = _cache.fetch(
            lookup, key, lambda entry: entry.payload(_CUBIN), build, may_wait=may_wait
        )
    return SimpleNamespace(artifacts=SimpleNamespace(CUBIN=cubin))
