"""The hooks in torch's two graph caches.

They are on the local side, so they work with torch's remote caches off and wherever its folder
is. Our entry is the first candidate, and torch's own follow.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch._functorch import aot_autograd
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch._inductor import codecache, compile_fx
from torch._inductor.codecache import FxGraphCache
from torch._inductor.graph import GraphLowering
from torch._library.simple_registry import SimpleLibraryRegistry

from kernelcache._adapters.inductor import dynamo, stamps
from kernelcache._adapters.inductor.graph import Graph
from kernelcache._engine.hooks import rebind
from kernelcache._host.settings.config import setting
from kernelcache.adapter import has_several_ranks, is_on, require, wrap

_current: ContextVar[Graph | None] = ContextVar("graph", default=None)
# Why the AOTAutograd lookup around this graph missed.
_outer_reason: ContextVar[str] = ContextVar("outer_reason", default="")
# The graph that torch is pickling, and its object.
_saving: ContextVar[tuple[Graph, Any] | None] = ContextVar("saving", default=None)
# By key. A training graph is saved at its first backward pass, on any thread, or never.
_unsaved: dict[str, Graph] = {}


def check() -> None:
    for cache in (FxGraphCache, AOTAutogradCache):
        require(cache, "find_guarded_entry", ("key", "local", "evaluate_guards", "hints"))
        require(cache, "iterate_over_candidates", ("local", "key"))
        require(cache, "_write_to_local_cache", ("key", "content"))
    require(FxGraphCache, "load_with_key", ("is_backward",))
    require(FxGraphCache, "prepare_key")
    require(FxGraphCache, "_save_graph", ("key", "compiled_graph"))
    require(AOTAutogradCache, "save", ("key", "entry"))
    require(AOTAutogradCache, "try_load")
    require(codecache, "FxGraphHashDetails", ("gm", "example_inputs"))
    require(compile_fx, "_compile_fx_inner")
    require(compile_fx, "fx_codegen_and_compile")
    require(GraphLowering, "run")
    require(aot_autograd, "aot_module_simplified")


def install() -> None:
    for cache in (FxGraphCache, AOTAutogradCache):
        _wrap_static(cache, "find_guarded_entry", functools.partial(_find, cache))
        _wrap_static(cache, "iterate_over_candidates", functools.partial(_candidates, cache))
        _wrap_static(cache, "_write_to_local_cache", _write)
    _wrap_static(FxGraphCache, "prepare_key", _prepare_key)
    _wrap_static(FxGraphCache, "load_with_key", _load)
    _wrap_static(FxGraphCache, "_save_graph", _save_graph)
    _wrap_static(AOTAutogradCache, "try_load", _load_autograd)
    _wrap_static(AOTAutogradCache, "save", _save_autograd)
    wrap(codecache.FxGraphHashDetails, "__init__", _note_details)
    wrap(SimpleLibraryRegistry, "find", _note_op)
    wrap(compile_fx, "_compile_fx_inner", _graph)
    wrap(compile_fx, "fx_codegen_and_compile", _compile)
    wrap(GraphLowering, "run", _lower)
    original = aot_autograd.aot_module_simplified
    wrap(aot_autograd, "aot_module_simplified", _autograd)
    rebind({original: aot_autograd.aot_module_simplified}, "torch.")


def _wrap_static(owner: type, name: str, hook: Any) -> None:
    wrap(owner, name, hook)
    setattr(owner, name, staticmethod(getattr(owner, name)))


def _open(cache: Any) -> Graph | None:
    graph = _current.get()
    return graph if graph is not None and graph.cache is cache else None


@contextlib.contextmanager
def _looking_up(graph: Graph) -> Iterator[Graph]:
    try:
        with graph.lookup, setting(_current, graph):
            try:
                yield graph
                graph.keep_theirs()
            except Exception as error:
                if (forbidden := dynamo.forbidden_in(error)) in (None, error):
                    raise
                raise forbidden from None
    finally:
        graph.end_trace()
        graph.details = None


def _note_details(original: Any, details: Any, *args: Any, **kwargs: Any) -> None:
    original(details, *args, **kwargs)
    if graph := _current.get():
        graph.details = details


def _note_op(original: Any, registry: Any, qualname: str) -> Any:
    """A tracing mode asks this registry about each op that it meets."""
    if stamps.is_custom(qualname) and (graph := _open(AOTAutogradCache)):
        graph.traced_ops.add(qualname.partition(".")[0])
    return original(registry, qualname)


def _find(cache: Any, original: Any, key: str, local: bool, remote: Any, *guards: Any) -> Any:
    graph = _open(cache)
    if graph is None or not local:
        return original(key, local, remote, *guards)
    # Ranks may talk to each other while they compile, so none may wait for another.
    lock = graph.details is not None and not graph.is_autograd and not has_several_ranks()
    graph.find(key, *guards, lock=lock)
    if ours := graph.ours():
        entry, content, _ = found = (*ours, {"cache_status_detailed": "hit"})
    else:
        entry, content, _ = found = original(key, local, remote, *guards)
    if entry is not None:
        graph.found(entry, content)
    return found


def _candidates(cache: Any, original: Any, local: bool, remote: Any, key: str) -> Any:
    graph = _open(cache)
    if graph is None or graph.torch_key != key:
        yield from original(local, remote, key)
    else:
        yield from graph.usable(original(local, None, key), is_in_folder=True)
        yield from graph.usable(original(False, remote, key), is_in_folder=False)


def _save(graph: Graph | None, original: Any, key: str, entry: Any, *args: Any, **more: Any) -> Any:
    if graph is None or graph.torch_key != key:
        return original(key, entry, *args, **more)
    graph.stamp(entry)
    with setting(_saving, (graph, entry)):
        return original(key, entry, *args, **more)


def _write(original: Any, key: str, content: bytes) -> Any:
    if saving := _saving.get():
        saving[0].store(saving[1], content)
    return original(key, content)


def _graph(original: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_on("inductor"):
        return original(*args, **kwargs)
    if outer := _open(AOTAutogradCache):
        outer.end_trace()
    graph = Graph(FxGraphCache, is_backward=kwargs.get("is_backward", False))
    with (
        setting(_outer_reason, str(outer.lookup.reason or "") if outer else ""),
        _looking_up(graph),
    ):
        return original(*args, **kwargs)


def _prepare_key(original: Any, *args: Any, **kwargs: Any) -> Any:
    key, info = found = original(*args, **kwargs)
    if key is None and (graph := _open(FxGraphCache)):
        graph.lookup.compiling(f"torch cannot cache it ({info.get('cache_bypass_reason')})")
    return found


def _load(original: Any, *args: Any, **kwargs: Any) -> Any:
    if _open(AOTAutogradCache):  # its entry names the graphs. If one is gone, it traces again.
        with _looking_up(Graph(FxGraphCache, is_backward=kwargs.get("is_backward", False))):
            return original(*args, **kwargs)
    result, _ = found = original(*args, **kwargs)
    if result is None and (graph := _open(FxGraphCache)) and graph.torch_key:
        graph.refused()
        graph.lookup.compiling("torch refused the stored graph" if graph.is_found else "")
    return found


def _compile(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Where torch has looked in its cache, the compile has been announced already."""
    if graph := _open(FxGraphCache):
        is_bundled = torch._functorch.config.bundled_autograd_cache and _outer_reason.get()
        graph.lookup.compiling(is_bundled or "torch's graph cache is off", kept=bool(is_bundled))
    return original(*args, **kwargs)


def _lower(original: Any, *args: Any) -> Any:
    with stamps.lowering() if _open(FxGraphCache) else contextlib.nullcontext():
        return original(*args)


def _save_graph(original: Any, *args: Any, **kwargs: Any) -> Any:
    return _save(_open(FxGraphCache), original, *args, **kwargs)


def _autograd(original: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_on("inductor"):
        return original(*args, **kwargs)
    with _looking_up(Graph(AOTAutogradCache)):
        return original(*args, **kwargs)


def _load_autograd(original: Any, *args: Any, **kwargs: Any) -> Any:
    """What follows a miss is a trace. Inductor's graphs in it decide whether anything compiles."""
    found = original(*args, **kwargs)
    function = found[0] if isinstance(found, tuple) else found
    if function is None and (graph := _open(AOTAutogradCache)):
        graph.refused()
        graph.lookup.tracing("one of its graphs is gone" if graph.is_found else "")
        if graph.torch_key:
            _unsaved[graph.torch_key] = graph
            graph.begin_trace()
    return found


def _save_autograd(original: Any, key: str, *args: Any, **kwargs: Any) -> Any:
    return _save(_unsaved.get(key), original, key, *args, **kwargs)
