"""A stored backward pass loads with its forward pass, but torch compiles one when it first runs.

Two things are known only then. A job may keep the graph, so that the pass must not overwrite the
saved tensors. And it may have changed Inductor since the forward pass, and expect another kernel.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._functorch._aot_autograd import autograd_cache
from torch._inductor import compile_fx, config
from torch._inductor.utils import BoxedBool
from torch._prims_common import clone_preserve_strides

from kernelcache._adapters.inductor.beyond_key import switches
from kernelcache._adapters.inductor.beyond_key.process import Process
from kernelcache.adapter import require, tolerated, wrap

_Pass = Callable[[list[Any]], Any]


def _entry_class() -> Any:
    """It has had two names."""
    renamed = getattr(autograd_cache, "GenericAOTAutogradResult", None)
    return renamed or getattr(autograd_cache, "GenericAOTAutogradCacheEntry")  # noqa: B009


def check() -> None:
    require(_entry_class(), "wrap_post_compile")
    require(compile_fx, "compile_fx_inner")


def install() -> None:
    wrap(_entry_class(), "wrap_post_compile", _loaded)


def _loaded(original: Any, entry: Any, *args: Any, **kwargs: Any) -> Any:
    if entry.compiled_bw is None:
        return original(entry, *args, **kwargs)
    entry = copy.copy(entry)  # the caller may pickle its own
    entry.compiled_fw, entry.compiled_bw = map(copy.copy, (entry.compiled_fw, entry.compiled_bw))
    # torch compiles a pass that takes saved sizes at once.
    if entry.serialized_bw_module and not entry.compiled_bw.num_symints_saved_for_bw_:
        changes = _Changes(entry.serialized_bw_module.deserialize)
        _around(entry.compiled_fw, changes.forward)
        _around(entry.compiled_bw, changes.backward)
    if donated := entry.runtime_metadata.bw_donated_idxs:
        entry.runtime_metadata = copy.copy(entry.runtime_metadata)
        entry.runtime_metadata.bw_donated_idxs = []  # or torch refuses to keep the graph
        _around(entry.compiled_bw, functools.partial(_with_copies, donated))
    return original(entry, *args, **kwargs)


def _around(half: Any, call: Callable[[_Pass, list[Any]], Any]) -> None:
    """Has `call` run the pass that an entry's forward or backward half will load."""
    finish = half.post_compile

    def post_compile(*given: Any) -> _Pass:
        loaded = finish(*given)
        boxed = loaded if getattr(loaded, "_boxed_call", False) else lambda args: loaded(*args)
        run = torch._dynamo.disable(lambda inputs: call(boxed, inputs))
        run._boxed_call = True  # it takes one list, which it may empty
        return run  # type: ignore[no-any-return]

    half.post_compile = post_compile


def _with_copies(donated: list[int], backward: _Pass, inputs: list[Any]) -> Any:
    if torch._C._autograd._get_current_graph_task_keep_graph():
        for index in donated:
            inputs[index] = clone_preserve_strides(inputs[index])
    return backward(inputs)


class _Changes:
    """Compares the process at the first backward pass with how the first forward pass left it."""

    def __init__(self, graph: Callable[[], Any]) -> None:
        self._graph = graph
        # With those of `torch.compile(options=...)`, which hold only while torch compiles.
        self._options = switches.inductors_options()
        self._before: dict[str, str] | None = None
        self._is_changed: bool | None = None
        self._compiled: dict[str, _Pass] = {}

    def forward(self, stored: _Pass, inputs: list[Any]) -> Any:
        outputs = stored(inputs)  # first, since torch may settle a switch as it runs
        if self._before is None:
            self._before = _state()
            for name, value in switches.inductors_options().items():
                inside = self._options.setdefault(name, config._config[name].default)
                if repr(inside) == repr(value):
                    del self._options[name]
        return outputs

    def backward(self, stored: _Pass, inputs: list[Any]) -> Any:
        if self._is_changed is None:
            self._is_changed = _state() != self._before
        if not self._is_changed:
            return stored(inputs)
        # It is compiled for real tensors, and so for their sizes alone.
        sizes = repr([(x.shape, x.stride()) if torch.is_tensor(x) else x for x in inputs])
        if sizes not in self._compiled:
            with config.patch(self._options), torch._dynamo.convert_frame.compile_lock:
                self._compiled[sizes] = compile_fx.compile_fx_inner(
                    self._graph(), inputs, cudagraphs=BoxedBool(False), is_backward=True
                )
        return self._compiled[sizes](inputs)


def _state() -> dict[str, str]:
    """What counts for a graph of Inductor's, apart from the graph."""
    found = {name: repr(value) for name, value in switches.inductors_options().items()}
    with tolerated("look for changes to Inductor"):
        found |= {n: one for n, one in Process().states.items() if not switches.is_of_trace(n)}
    return found
