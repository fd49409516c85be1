"""Lets a stored backward pass run with `retain_graph=True`.

torch compiles a backward pass when it first runs, and lets it overwrite the saved tensors unless
that run keeps the graph. A later job may keep it, so the pass then gets copies of those tensors.
"""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch._functorch._aot_autograd import autograd_cache
from torch._prims_common import clone_preserve_strides

from kernelcache.adapter import require, wrap


def _entry_class() -> Any:
    """It has had two names."""
    renamed = getattr(autograd_cache, "GenericAOTAutogradResult", None)
    return renamed or getattr(autograd_cache, "GenericAOTAutogradCacheEntry")  # noqa: B009


def check() -> None:
    require(_entry_class(), "wrap_post_compile")


def install() -> None:
    wrap(_entry_class(), "wrap_post_compile", _loaded)


def _loaded(original: Any, entry: Any, *args: Any, **kwargs: Any) -> Any:
    if entry.compiled_bw is not None and (donated := entry.runtime_metadata.bw_donated_idxs):
        entry = copy.copy(entry)  # the caller may pickle its own
        entry.runtime_metadata = copy.copy(entry.runtime_metadata)
        entry.runtime_metadata.bw_donated_idxs = []  # or torch refuses to keep the graph
        entry.compiled_bw = copy.copy(entry.compiled_bw)
        finish = entry.compiled_bw.post_compile
        entry.compiled_bw.post_compile = lambda *given: _with_copies(finish(*given), donated)
    return original(entry, *args, **kwargs)


def _with_copies(backward: Any, donated: list[int]) -> Any:
    def run(inputs: list[Any]) -> Any:
        if torch._C._autograd._get_current_graph_task_keep_graph():
            for index in donated:
                inputs[index] = clone_preserve_strides(inputs[index])
        return backward(inputs) if getattr(backward, "_boxed_call", False) else backward(*inputs)

    vars(run)["_boxed_call"] = True  # it takes one list, which it may empty
    return torch._dynamo.disable(run)
