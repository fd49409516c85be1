"""Takes the place of TileLang's kernel cache, where `compile`, `jit` and `par_compile` meet."""

from __future__ import annotations

from typing import Any

from tilelang import tvm
from tilelang.cache.kernel_cache import KernelCache
from tilelang.transform.pass_config import normalize_pass_configs

from kernelcache import _cache
from kernelcache._adapters import hooks
from kernelcache._adapters import tilelang as tilelang_adapter
from kernelcache._adapters.tilelang import callbacks, cubins, first_launch, packing, switches
from kernelcache._adapters.tilelang.inputs import Inputs
from kernelcache._adapters.tilelang.reads import Read
from kernelcache._adapters.tilelang.request import Request, is_supported, resolve
from kernelcache._config import setting
from kernelcache._core.entry import Entry
from kernelcache._lookup import Lookup
from kernelcache._modes import is_compile_only
from kernelcache._runtime.messages import cause

# On a kernel: the inputs that showed only in its compile.
_LATE = "_kernelcache_late"


def install() -> None:
    hooks.wrap(KernelCache, "cached", _cached)


def _cached(
    original: Any, cache: Any, func: Any = None, out_idx: Any = None, *args: Any, **given: Any
) -> Any:
    if hooks.is_on("tilelang") and isinstance(func, tvm.tirx.PrimFunc):
        context = given.get("backend_context") or resolve(given)[1]
        if is_supported(context):
            configs = normalize_pass_configs(given.get("pass_configs"))
            options = configs, given.get("compile_flags"), bool(given.get("verbose"))
            return kernel_for(Request(cache, context, func, out_idx, *options))
    return original(cache, func, out_idx, *args, **given)


def kernel_for(request: Request) -> Any:
    """Every kernel comes through here."""
    with switches.looking_up(request.op, request.text) as lookup:
        lookup.request = ("tilelang", lambda: tilelang_adapter.describe(request))
        kernel = _through_memory(lookup, request)
    if request.backend == "cutedsl" and is_compile_only():
        first_launch.rehearse(kernel)
    return kernel


def _through_memory(lookup: Lookup, request: Request) -> Any:
    inputs = switches.unless_uncached(lookup, lambda: Inputs(request))
    if inputs is None:
        with lookup.compiling(), cubins.bypassed():
            return request.compile()
    # TileLang's own dictionary, since programs clear it.
    memory = request.cache._memory_cache
    name = (inputs.key.address.digest, switches.assigned_folder(), lookup.settings.recompile)
    if (kernel := memory.get(name)) is not None:
        try:
            inputs.verify(vars(kernel)[_LATE])
        except _cache.Miss:
            memory.pop(name, None)
        else:
            return kernel
    kernel = _fetch(lookup, request, inputs)
    if request.backend == "cutedsl":
        first_launch.attach(kernel, lookup.op, request.text)
    return memory.setdefault(name, kernel) if _LATE in vars(kernel) else kernel


def _fetch(lookup: Lookup, request: Request, inputs: Inputs) -> Any:
    def load(entry: Entry) -> Any:
        inputs.verify(entry.header.meta)
        kernel = packing.unpack(request, entry)
        vars(kernel)[_LATE] = entry.header.meta
        return kernel

    def build() -> tuple[Any, _cache.Record | None]:
        read: Read = {}
        with setting(callbacks.reading, read), cubins.bypassed():
            kernel = request.compile()
        try:
            source = f"{kernel.get_kernel_source(kernel_only=True)}\n{kernel.get_host_source()}"
            payloads = None if lookup.store is None else packing.pack(request, kernel)
            late = vars(kernel)[_LATE] = inputs.discovered(source, read)
        except _cache.Miss as change:
            lookup.uncacheable = f"not stored: during the compile, {change}"
        except Exception as error:
            _cache.cannot_store(lookup, cause(error))
        else:
            if payloads is not None:
                return kernel, _cache.Record(packing.CODEC, payloads, late)
        return kernel, None

    return _cache.fetch(lookup, inputs.key, load, build)
