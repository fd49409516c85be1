"""A compile cache for GPU kernels written in Python.

PYTEST_DONT_REWRITE: `kernelcache run` imports this before pytest starts, and pytest would warn.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kernelcache._engine.activation import disable, enable
    from kernelcache._engine.sinks import capture, subscribe
    from kernelcache._functions.declared import depends_on
    from kernelcache._functions.decorator import compile_and_cache, jit_cache
    from kernelcache._host.modes import compile_only_mode, is_compile_only, no_compile
    from kernelcache._host.settings.config import configure, override
    from kernelcache._jobs.replay import precompile
    from kernelcache._model.codec import Codec
    from kernelcache._model.errors import CompileForbidden
    from kernelcache._model.event import CompileEvent

__version__ = "0.2.0"

# Each name is imported when first used: `kernelcache run` loads this package into every process.
_HOMES = {
    "Codec": "_model.codec",
    "CompileEvent": "_model.event",
    "CompileForbidden": "_model.errors",
    "capture": "_engine.sinks",
    "compile_and_cache": "_functions.decorator",
    "compile_only_mode": "_host.modes",
    "configure": "_host.settings.config",
    "depends_on": "_functions.declared",
    "disable": "_engine.activation",
    "enable": "_engine.activation",
    "is_compile_only": "_host.modes",
    "jit_cache": "_functions.decorator",
    "no_compile": "_host.modes",
    "override": "_host.settings.config",
    "precompile": "_jobs.replay",
    "subscribe": "_engine.sinks",
}
__all__ = [
    "Codec",
    "CompileEvent",
    "CompileForbidden",
    "capture",
    "compile_and_cache",
    "compile_only_mode",
    "configure",
    "depends_on",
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
        if name in ("adapter", "instrument", "testing"):
            return __import__(f"{__name__}.{name}", fromlist=["*"])
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            home = __import__(f"{__name__}.{_HOMES[name]}", fromlist=[name])
        except (OSError, ImportError) as error:
            # This name is first used in the middle of a job, which may have no free descriptor.
            if name == "compile_and_cache" and "Too many open files" in str(error):
                return lambda key, compile_fn, **_: compile_fn()
            raise
        value = globals()[name] = getattr(home, name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]

    def _follow_variables() -> None:
        """These act on the import of libraries, which may come next."""
        import os

        if "_KERNELCACHE_DEVICE" in os.environ or "_KERNELCACHE_RECORD" in os.environ:
            from kernelcache._jobs import stand_in

            stand_in.install()
        if os.environ.get("KERNELCACHE_ENABLE"):
            from kernelcache._engine import activation

            activation.at_startup()
        if os.environ.get("KERNELCACHE_TARGET"):
            from kernelcache._host.settings import config

            config.settings()

    _follow_variables()
