"""The hooks in torch's two graph caches.

They are on the local side, so they work with torch's remote caches off and wherever its folder
is. We are asked first, and then torch's own folder and remote cache.
"""

from __future__ import annotations

import contextlib
import dataclasses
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
from torch._inductor.virtualized import V

from kernelcache._adapters.inductor import dynamo
from kernelcache._adapters.inductor.beyond_key.sources import Sources
from kernelcache._adapters.inductor.graph import Graph
from kernelcache.adapter import Miss, Reason, is_on, rebind, require, setting, tolerated, wrap

_OFF = "torch's graph cache is off"
# torch traces again after the first, and vLLM skips a graph that it has by the second.
_STEERING = {"RestartAnalysis", "StopCompiling"}

_current: ContextVar[Graph | None] = ContextVar("graph", default=None)
# Why the AOTAutograd lookup around this graph missed.
_outer_reason: ContextVar[Reason | None] = ContextVar("outer_reason", default=None)
# The graph that torch is pickling, and its object.
_saving: ContextVar[tuple[Graph, Any] | None] = ContextVar("saving", default=None)
# A training graph is saved at its first backward pass, on any thread, or never. Two may have equal
# keys and other inputs, so they go by the id of the key, which torch hands on as it is.
_unsaved: dict[int, Graph] = {}
# Of a larger compile, whose one entry will hold all the graphs in it.
_gathered: ContextVar[Sources | None] = ContextVar("gathered", default=None)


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
    require(torch._ops, "OpOverload.__call__")
    require(torch._ops, "OpOverloadPacket.__call__")
    require(aot_autograd, "aot_module_simplified", ("mod", "args", "fw_compiler"))


def install() -> None:
    for cache in (FxGraphCache, AOTAutogradCache):
        # They are inherited class methods, so the original is bound to its class already.
        for name, hook in (("find_guarded_entry", _find), ("iterate_over_candidates", _candidates)):
            wrap(cache, name, functools.partial(hook, cache))
            setattr(cache, name, staticmethod(getattr(cache, name)))
        wrap(cache, "_write_to_local_cache", _write)
    wrap(FxGraphCache, "prepare_key", _prepare_key)
    wrap(FxGraphCache, "load_with_key", _load)
    wrap(FxGraphCache, "_save_graph", _save_graph)
    wrap(AOTAutogradCache, "try_load", _load_autograd)
    wrap(AOTAutogradCache, "save", _save_autograd)
    wrap(codecache.FxGraphHashDetails, "__init__", _note_details)
    wrap(compile_fx, "_compile_fx_inner", _graph)
    wrap(compile_fx, "fx_codegen_and_compile", _compile)
    wrap(GraphLowering, "run", _lower)
    original = aot_autograd.aot_module_simplified
    wrap(aot_autograd, "aot_module_simplified", _autograd)
    rebind({original: aot_autograd.aot_module_simplified}, "torch.")


def _open(cache: Any) -> Graph | None:
    graph = _current.get()
    return graph if graph is not None and graph.cache is cache else None


@contextlib.contextmanager
def _looking_up(graph: Graph) -> Iterator[None]:
    with graph.lookup, setting(_current, graph):
        try:
            yield
            graph.end()
        except BaseException as error:
            is_steering = _STEERING.intersection(kind.__name__ for kind in type(error).__mro__)
            if is_steering or isinstance(error, Miss):  # the graph is looked up again
                graph.lookup.frame.put_off()
            if (forbidden := dynamo.forbidden_in(error)) in (None, error):
                raise
            raise forbidden from None
        finally:
            graph.details = None
            with _noting(graph):
                graph.sources.end()


@contextlib.contextmanager
def _noting(graph: Graph) -> Iterator[None]:
    """An error of ours must not fail the compile, nor leave its result with too few inputs."""
    try:
        yield
    except Exception as error:
        graph.sources.fail(error)


@contextlib.contextmanager
def gathering(sources: Sources, module: Any) -> Iterator[None]:
    """Around the compile of `module`, for a caller that stores the result with these sources.

    Its graphs get no entries of their own, and none comes from torch's caches.
    """
    with setting(_gathered, sources):
        try:
            sources.note_graph(module)
            sources.begin_work()
        except Exception as error:
            sources.fail(error)
        try:
            yield
        finally:
            with tolerated("note what a compile has changed"):
                sources.end()


def _note_details(original: Any, details: Any, *args: Any, **kwargs: Any) -> None:
    original(details, *args, **kwargs)
    if graph := _current.get():
        graph.details = details
        # `aot_compile` gives each trace a random name. From 2.13, torch's key would hold it.
        options: Any = getattr(details, "aot_config", None)
        if getattr(options, "precompile_backend_id", None):
            details.aot_config = dataclasses.replace(options, precompile_backend_id=None)


def _find(cache: Any, original: Any, key: str, local: bool, remote: Any, *guards: Any) -> Any:
    if _gathered.get():
        return None, None, {"cache_status_detailed": "miss"}
    graph = _open(cache)
    if graph is None or not local:
        return original(key, local, remote, *guards)
    if ours := graph.find(key, *guards):
        return *ours, {"cache_status_detailed": "hit"}
    entry, content, _ = found = original(key, local, remote, *guards)
    if entry is not None:
        graph.found_by_torch(entry, content)
    return found


def _candidates(cache: Any, original: Any, local: bool, remote: Any, key: str) -> Any:
    graph = _open(cache)
    if graph is None or graph.torch_key != key:
        yield from original(local, remote, key)
    else:
        yield from graph.usable(original(local, None, key), is_remote=False)
        yield from graph.usable(original(False, remote, key), is_remote=True)


def _save(graph: Graph | None, original: Any, key: str, entry: Any, *args: Any, **more: Any) -> Any:
    if graph is None or graph.torch_key != key:
        return original(key, entry, *args, **more)
    graph.prove(entry)
    with setting(_saving, (graph, entry)):
        return original(key, entry, *args, **more)


def _write(original: Any, key: str, content: bytes) -> Any:
    if saving := _saving.get():
        saving[0].store(saving[1], content)
    return original(key, content)


def _graph(original: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_on("inductor") or _gathered.get():
        return original(*args, **kwargs)
    outer = _open(AOTAutogradCache)
    if outer and not torch._functorch.config.bundled_autograd_cache:
        with _noting(outer):
            outer.sources.stop_observing()
    graph = Graph(FxGraphCache, Sources(outer.sources if outer else None), **_side(kwargs))
    with setting(_outer_reason, outer.lookup.reason if outer else None), _looking_up(graph):
        return original(*args, **kwargs)


def _side(options: dict[str, Any]) -> dict[str, bool]:
    return {"is_backward": options.get("is_backward", False)}


def _prepare_key(original: Any, *args: Any, **kwargs: Any) -> Any:
    key, info = found = original(*args, **kwargs)
    if key is None and (graph := _open(FxGraphCache)):
        graph.lookup.compiling(f"torch cannot cache it ({info.get('cache_bypass_reason')})")
    return found


def _load(original: Any, *args: Any, **kwargs: Any) -> Any:
    if outer := _open(AOTAutogradCache):  # its entry names the graphs. If one is gone, it traces.
        with _looking_up(Graph(FxGraphCache, Sources(outer.sources), **_side(kwargs))):
            return original(*args, **kwargs)
    result, _ = found = original(*args, **kwargs)
    if result is None and (graph := _open(FxGraphCache)) and graph.torch_key:
        graph.refused()
        graph.lookup.compiling("torch refused the stored graph" if graph.is_found else "")
    return found


def _compile(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Where torch has looked in its cache, the compile has been announced already."""
    if graph := _open(FxGraphCache):
        reason = _outer_reason.get() if torch._functorch.config.bundled_autograd_cache else None
        off = "torch keeps no graph of AOTInductor's" if V.aot_compilation is True else _OFF
        graph.lookup.compiling(reason or off, kept=reason is not None)
        with _noting(graph):
            graph.sources.begin_work()
    return original(*args, **kwargs)


def _lower(original: Any, lowering: Any, *args: Any) -> Any:
    """By now the passes have run, and may have brought in other ops."""
    if graph := _open(FxGraphCache):
        with _noting(graph):
            graph.sources.note_graph(lowering.module, is_lowered=True)
    elif sources := _gathered.get():
        try:
            sources.note_graph(lowering.module, is_lowered=True)
        except Exception as error:
            sources.fail(error)
    return original(lowering, *args)


def _save_graph(original: Any, *args: Any, **kwargs: Any) -> Any:
    return _save(_open(FxGraphCache), original, *args, **kwargs)


def _autograd(original: Any, mod: Any, args: Any, *more: Any, **options: Any) -> Any:
    if not is_on("inductor") or _gathered.get():
        return original(mod, args, *more, **options)
    given = {f"AOTAutograd's {name}": one for name, one in (*enumerate(more), *options.items())}
    with _looking_up(Graph(AOTAutogradCache, Sources(compilers=given))):
        return original(mod, args, *more, **options)


@contextlib.contextmanager
def stored_autograd(torch_key: str, guards: str | None, of_graph: dict[str, str]) -> Iterator[Any]:
    """Our AOTAutograd entry with exactly these guards, whose graphs can be loaded in the block.

    Raises Miss. The caller vouches for the graph and for all that torch's key holds.
    """
    graph = Graph(AOTAutogradCache, Sources(compilers={}))
    graph.sources.of_graph = of_graph
    with _looking_up(graph):
        found = graph.find(torch_key, lambda stored, _: stored == guards, [])
        if found is None or (found[0].guards_expr or None) != (guards or None):
            raise Miss(graph.lookup.reason)
        yield found[0]


def _load_autograd(original: Any, *args: Any, **kwargs: Any) -> Any:
    """What follows a miss is a trace. Inductor's graphs in it decide whether anything compiles."""
    found = original(*args, **kwargs)
    function = found[0] if isinstance(found, tuple) else found
    if function is None and (graph := _open(AOTAutogradCache)):
        graph.refused()
        graph.lookup.tracing("one of its graphs missed" if graph.is_found else "")
        if graph.torch_key:
            _unsaved[id(graph.torch_key)] = graph
            with _noting(graph):
                graph.sources.begin_work()
    return found


def _save_autograd(original: Any, key: str, *args: Any, **kwargs: Any) -> Any:
    return _save(_unsaved.pop(id(key), None), original, key, *args, **kwargs)
