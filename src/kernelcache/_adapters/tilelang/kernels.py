"""Takes the place of TileLang's kernel cache, where `compile`, `jit` and `par_compile` meet."""

from __future__ import annotations

from typing import Any

from tilelang import tvm
from tilelang.cache.kernel_cache import KernelCache
from tilelang.transform.pass_config import normalize_pass_configs

from kernelcache._adapters.tilelang import cubins, first_launch, key, packing, switches, toolchain
from kernelcache._adapters.tilelang.description import describe
from kernelcache._adapters.tilelang.request import Request, is_supported, resolve
from kernelcache._engine import hooks
from kernelcache._host.modes import is_compile_only
from kernelcache._model import explain
from kernelcache._model.errors import cause
from kernelcache.adapter import (
    Artifact,
    Inputs,
    Output,
)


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
    recorded = ("tilelang", lambda: describe(request))
    kernel = switches.cached(Kernel(request), request.text, request=recorded)
    if request.backend == "cutedsl" and is_compile_only():
        first_launch.rehearse(kernel)
    return kernel


class Kernel(switches.Compiled[Any]):
    def __init__(self, request: Request) -> None:
        self._request, self.op, self.family = request, request.op, key.family_of(request)
        self.memory = request.cache._memory_cache  # TileLang's own, since programs clear it

    def key(self, inputs: Inputs) -> None:
        switches.refuse_if_off()
        key.add(inputs, self._request)
        self._before = inputs

    def load(self, artifact: Artifact) -> Any:
        return self._ready(packing.unpack(self._request, artifact))

    def build(self, out: Output, inputs: Inputs) -> Any:
        with cubins.observed(inputs):
            kernel = self._request.compile()
            try:
                if out.is_wanted:
                    packing.pack(self._request, kernel, out)  # which links it
                    toolchain.on_disk()
                    # A callback's constants may have changed meanwhile.
                    before, now = self._before.as_key(self.family), key.key_of(self._request)
                    if changes := explain.explain(before.readable(), now.readable()):
                        out.discard(f"during the compile, {changes}")
            except Exception as error:
                out.discard(cause(error))
        return self._ready(kernel)

    def _ready(self, kernel: Any) -> Any:
        if self._request.backend == "cutedsl":
            first_launch.attach(kernel, self.op, self._request.text)
        return kernel
