"""Takes the place of TileLang's kernel cache, where `compile`, `jit` and `par_compile` meet."""

from __future__ import annotations

from typing import Any

from tilelang import tvm
from tilelang.cache.kernel_cache import KernelCache
from tilelang.transform.pass_config import normalize_pass_configs

from kernelcache._adapters.tilelang import cubins, first_launch, key, packing, switches, toolchain
from kernelcache._adapters.tilelang.request import BackEnd, Request, back_end_for
from kernelcache.adapter import (
    Artifact,
    Inputs,
    Output,
    Reason,
    cause,
    is_compile_only,
    is_on,
    wrap,
)


def install() -> None:
    wrap(KernelCache, "cached", _cached)
    packing.install()


def _cached(
    original: Any, cache: Any, func: Any = None, out_idx: Any = None, *args: Any, **given: Any
) -> Any:
    if is_on("tilelang") and isinstance(func, tvm.tirx.PrimFunc):
        context = given.get("backend_context")
        back_end = BackEnd.of(cache, context) if context else back_end_for(given)[0]
        if back_end.is_supported:
            configs = normalize_pass_configs(given.get("pass_configs"))
            options = configs, given.get("compile_flags"), bool(given.get("verbose"))
            return kernel_for(Request(back_end._replace(cache=cache), func, out_idx, *options))
    return original(cache, func, out_idx, *args, **given)


def kernel_for(request: Request) -> Any:
    """Every kernel comes through here."""
    recorded = ("tilelang", lambda: _described(request))
    kernel = switches.cached(TileLangKernel(request), request.text, request=recorded)
    if request.back_end.name == "cutedsl" and is_compile_only():
        first_launch.rehearse(kernel)
    return kernel


def _described(request: Request) -> dict[str, Any]:
    from kernelcache._adapters.tilelang.description import describe

    return describe(request)


class TileLangKernel(switches.TileLangCompile[Any]):
    def __init__(self, request: Request) -> None:
        self._request, self.op, self.family = request, request.op, key.family_of(request)
        # TileLang's own, since programs clear it.
        self.memory = request.back_end.cache._memory_cache

    def key(self, inputs: Inputs) -> None:
        switches.refuse_if_off()
        key.add(inputs, self._request)
        self._before = inputs

    def load(self, artifact: Artifact) -> Any:
        return self._ready(packing.unpack(self._request, artifact))

    def build(self, out: Output, inputs: Inputs) -> Any:
        with cubins.observed(inputs):
            with toolchain.patches.running(inputs):
                kernel = self._request.compile()
            try:
                if out.is_wanted:
                    packing.pack(self._request, kernel, out)  # which links it
                    toolchain.on_disk()
                    # A callback's constants may have changed meanwhile.
                    before, now = self._before.as_key(self.family), key.key_of(self._request)
                    if changes := Reason.between(before.readable(), now.readable()):
                        out.discard(f"during the compile, {changes}")
            except Exception as error:
                out.discard(cause(error))
        return self._ready(kernel)

    def _ready(self, kernel: Any) -> Any:
        if self._request.back_end.name == "cutedsl":
            first_launch.attach(kernel, self.op, self._request.text)
        return kernel
