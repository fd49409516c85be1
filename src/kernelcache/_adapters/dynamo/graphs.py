"""The graphs that a stored trace calls. It names AOTAutograd's entries, and holds none itself."""

from __future__ import annotations

import contextlib
import pickle
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch._functorch._aot_autograd import autograd_cache
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch._inductor.cudagraph_utils import BoxedDeviceIndex
from torch._inductor.utils import BoxedBool
from torch.compiler._cache import CacheArtifactManager
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from kernelcache._adapters.dynamo import buckets
from kernelcache._adapters.dynamo.describer import name_of, refused
from kernelcache._adapters.inductor.beyond_key import ops, traced
from kernelcache._adapters.inductor.beyond_key.owners import home, is_custom, is_outside, op_name
from kernelcache._adapters.inductor.dynamo import is_in_a_bucket
from kernelcache._adapters.inductor.graph import proven_key
from kernelcache._adapters.inductor.graphs import stored_autograd
from kernelcache.adapter import Cause, CompileForbidden, Inputs, Miss, Reason, require, wrap

# Their arguments are numbers in tables that the trace fills.
_NEED_THE_TRACE = ("triton_kernel_wrapper", "flat_apply", "invoke_leaf_function")
# torch makes no key for a graph with one of these calls, unless an option tells it to. Those of
# `sdpa_kernel` depend on their arguments and on switches that we count. An `autograd.Function` is
# two nested graphs, whose nodes we check and torch does not.
_OF_SDPA_KERNEL = ("torch.nn.attention._backend_from_string", "torch.nn.attention._sdpa_kernel")
_OF_AUTOGRAD_FUNCTIONS = {
    *("higher_order::autograd_function_apply", "torch.autograd.function.FunctionCtx"),
}


class Ticket:
    """Names one entry. A training graph has none until its first backward pass has compiled."""

    def __init__(self) -> None:
        self.key = self.bypass = ""
        # Of the switches and the outside code that the graph was traced with.
        self.surroundings = ""
        self.guards: str | None = None
        self.of_graph: dict[str, str] = {}
        self.is_saved = False
        self.when_saved: Callable[[], None] = lambda: None

    def name(self, entry: Any) -> None:
        self.guards, self.surroundings = entry.guards_expr, proven_key(entry)

    def arguments(self) -> list[Any]:
        """For `load`."""
        return [self.key, self.guards, self.surroundings, self.of_graph]


class Compiled(NamedTuple):
    """What the back end has made of a graph of Dynamo's: one entry, or one for each bucket."""

    tickets: list[Ticket]
    split: buckets.Split | None


class _ThreadTickets(threading.local):
    tickets: list[Ticket] | None = None


_thread = _ThreadTickets()
# By key and by AOTAutograd's number for the graph.
_unsaved: dict[tuple[str, int], Ticket] = {}


def check() -> None:
    require(AOTAutogradCache, "try_load", ("aot_config",))
    require(AOTAutogradCache, "_lookup", ("key",))
    require(AOTAutogradCache, "save", ("key", "entry"))
    require(autograd_cache, "autograd_cache_key")
    require(CacheArtifactManager, "record_artifact")


def install() -> None:
    wrap(AOTAutogradCache, "try_load", _try_load)
    wrap(AOTAutogradCache, "_lookup", _lookup)
    wrap(AOTAutogradCache, "save", _save)
    wrap(autograd_cache, "autograd_cache_key", _key)


@contextlib.contextmanager
def tickets() -> Iterator[list[Ticket]]:
    """One for each time that the block asks AOTAutograd's cache."""
    earlier = _thread.tickets
    found = _thread.tickets = []
    try:
        yield found
    finally:
        _thread.tickets = earlier


def compiled(tickets: list[Ticket], result: Any) -> Compiled:
    """Raises Uncacheable."""
    split = buckets.split_of(result)
    if len(tickets) != (len(split.parts) if split else 1) or not all(one.key for one in tickets):
        why = next((one.bypass for one in tickets if one.bypass), "it is off, or was not asked")
        raise refused(f"AOTAutograd's cache does not hold its graph ({why})")
    return Compiled(tickets, split)


@contextlib.contextmanager
def _allowing_a_key(graph: Any) -> Iterator[None]:
    """torch's key holds these options, so it finds such an entry only where they are set."""
    targets = (node.target for node in ops.nodes_of(graph) if node.op == "call_function")
    called = {op_name(one) or name_of(one) for one in targets}
    with contextlib.ExitStack() as stack:
        if called & _OF_AUTOGRAD_FUNCTIONS:
            option = {"autograd_cache_allow_custom_autograd_functions": True}
            stack.enter_context(torch._functorch.config.patch(option))
        if called.intersection(_OF_SDPA_KERNEL):
            config = torch._inductor.config
            safe = dict.fromkeys(_OF_SDPA_KERNEL, "") | config.unsafe_marked_cacheable_functions
            stack.enter_context(config.patch(unsafe_marked_cacheable_functions=safe))
        yield


def _try_load(
    original: Any, graph: Any, inputs: Any, aot_config: Any, *args: Any, **more: Any
) -> Any:
    if _thread.tickets is None:
        return original(graph, inputs, aot_config, *args, **more)
    _thread.tickets.append(ticket := Ticket())
    ticket.of_graph = traced.of_graph(graph, inputs)
    with _allowing_a_key(graph):
        found = original(graph, inputs, aot_config, *args, **more)
    ticket.is_saved = (found[0] if isinstance(found, tuple) else found) is not None
    if ticket.key and not ticket.is_saved:
        _unsaved[ticket.key, aot_config.aot_id] = ticket
    return found


def _key(original: Any, *args: Any, **more: Any) -> Any:
    if not _thread.tickets:
        return original(*args, **more)
    try:
        return (
            _key_of_a_bucket(original, *args, **more)
            if is_in_a_bucket()
            else original(*args, **more)
        )
    except Exception as error:
        _thread.tickets[-1].bypass = re.sub(r" at 0x\w+|[.\n]\s.*", "", str(error), flags=re.S)
        raise


def _key_of_a_bucket(original: Any, *args: Any, **more: Any) -> Any:
    """torch makes none, since DDP cannot go on from a hit. Only a stored trace uses this entry."""
    context = torch._guards.TracingContext.get()
    context.fakify_first_call = False
    try:
        key, lines = original(*args, **more)
    finally:
        context.fakify_first_call = True
    return f"{key}bucket", lines


def _lookup(original: Any, key: str, *args: Any, **more: Any) -> Any:
    found = original(key, *args, **more)
    if _thread.tickets:
        _thread.tickets[-1].key = key
        if found:
            _thread.tickets[-1].name(found[0])
    return found


def _save(original: Any, key: str, entry: Any, *args: Any, **more: Any) -> Any:
    result = original(key, entry, *args, **more)
    if ticket := _unsaved.pop((key, entry.sanitized_aot_config.aot_id), None):
        ticket.name(entry)
        ticket.is_saved = True
        ticket.when_saved()
    return result


def why_not_stored(graph: Any, inputs: Inputs) -> str:
    """A hit makes no key for the graph, so the graph may hold nothing that facts do not cover.

    `inputs` gets the custom ops in it.
    """
    given = (node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder"))
    if traced.shared_storage(given):
        return "some of its graph's inputs share memory"
    for module in graph.modules():
        if getattr(module, "meta", {}).get("_checkpoint_context_fn"):
            return "a checkpoint in its graph has a context_fn"
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            is_subgraph = isinstance(getattr(module, str(node.target), None), torch.fx.GraphModule)
            if node.op == "call_module" or (node.op == "get_attr" and not is_subgraph):
                return f"its graph holds the object {node.target}"
            if node.op != "call_function":
                continue
            if operator := op_name(node.target):
                if any(name in operator for name in _NEED_THE_TRACE):
                    return f"its graph calls {operator}"
                if is_custom(operator):
                    inputs.add(ops.DEFINITION, operator, f"custom op {operator}")
            elif is_outside(home(node.target)) or "_numpy" in repr(node.target):
                return f"its graph calls {name_of(node.target)}"
    return ""


@contextlib.contextmanager
def as_for_a_compile(backend: Any) -> Iterator[None]:
    """The state in which Inductor asks AOTAutograd's cache."""
    context = torch._guards.TracingContext(torch._subclasses.FakeTensorMode(shape_env=ShapeEnv()))
    options = {"unlift_effect_tokens": True}
    with torch._inductor.config.patch(backend.config), torch._guards.tracing(context):
        options["selective_decompose"] = torch._inductor.config.selective_decompose
        with torch._functorch.config.patch(options):
            yield


def attention_order() -> list[int]:
    """On some GPUs, torch changes it the first time that it picks an attention kernel."""
    return list(torch._C._get_sdp_priority_order())


def pick_an_attention_kernel() -> None:
    """Does that in place of the trace, since the order counts for every graph."""
    with contextlib.suppress(RuntimeError), warnings.catch_warnings():  # no kernel may fit
        warnings.simplefilter("ignore")
        query = torch.empty(1, 1, 8, 64, dtype=torch.half, device="cuda")
        torch._fused_sdp_choice(query, query, query)


def load(backend: Any, key: str, guards: str | None, surroundings: str, of_graph: Any) -> Any:
    """Raises Miss."""
    with as_for_a_compile(backend), stored_autograd(key, guards, of_graph) as entry:
        if proven_key(entry) != surroundings:
            raise Miss("one of torch's switches, or outside code that it holds, has changed")
        # So that `torch.compiler.save_cache_artifacts` has it, as after a trace.
        CacheArtifactManager.record_artifact("aot_autograd", key, pickle.dumps(entry))
        entry.guards_expr = None  # the frame's shape guards include them
        options = {
            "cudagraphs": BoxedBool(torch._inductor.config.triton.cudagraphs),
            "boxed_forward_device_index": BoxedDeviceIndex(None),
        }
        if hasattr(backend, "name"):
            options["compile_region_name"] = backend.name
        try:
            function = entry.wrap_post_compile([], entry.sanitized_aot_config, options)
        except (autograd_cache.FXGraphCacheMiss, CompileForbidden):
            raise Miss(Reason(Cause.REJECTED, "one of its graphs missed")) from None

    def forward(*inputs: Any) -> Any:
        return function(list(inputs))

    return forward


def callable_of(split: buckets.Split | None, loaded: Iterator[Any]) -> Any:
    """What the frame's new bytecode calls. It takes as many of the loaded graphs as it needs."""
    function = buckets.join(split, [next(loaded) for _ in split.parts]) if split else next(loaded)
    return torch._dynamo.disable(function)
