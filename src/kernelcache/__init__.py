"""A compile cache for GPU kernels written in Python.

PYTEST_DONT_REWRITE: `kernelcache run` imports this before pytest starts, and pytest would warn.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kernelcache._boot import disable, enable
    from kernelcache._codec import Codec
    from kernelcache._config import configure, override
    from kernelcache._core.errors import CompileForbidden
    from kernelcache._core.event import CompileEvent
    from kernelcache._decorator import compile_and_cache, jit_cache
    from kernelcache._modes import compile_only_mode, is_compile_only, no_compile
    from kernelcache._precompile.replay import precompile
    from kernelcache._sinks.subscribers import capture, subscribe

__version__ = "0.1.0"

# Each name is imported when first used: `kernelcache run` loads this package into every process.
_HOMES = {
    "Codec": "_codec",
    "CompileEvent": "_core.event",
    "CompileForbidden": "_core.errors",
    "capture": "_sinks.subscribers",
    "compile_and_cache": "_decorator",
    "compile_only_mode": "_modes",
    "configure": "_config",
    "disable": "_boot",
    "enable": "_boot",
    "is_compile_only": "_modes",
    "jit_cache": "_decorator",
    "no_compile": "_modes",
    "override": "_config",
    "precompile": "_precompile.replay",
    "subscribe": "_sinks.subscribers",
}
__all__ = [
    "Codec",
    "CompileEvent",
    "CompileForbidden",
    "capture",
    "compile_and_cache",
    "compile_only_mode",
    "configure",
    "disable",
    "enable",
    "is_compile_only",
    "jit_cache",
    "no_compile",
    "override",
    "precompile",
    "subscribe",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("instrument", "testing"):
            return __import__(f"{__name__}.{name}", fromlist=["*"])
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(
            __import__(f"{__name__}.{_HOMES[name]}", fromlist=[name]), name
        )
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]

    # The libraries read their architecture when they are imported, which may come next.
    if __import__("os").environ.get("KERNELCACHE_TARGET"):
        __import__(f"{__name__}._config", fromlist=["settings"]).settings()
