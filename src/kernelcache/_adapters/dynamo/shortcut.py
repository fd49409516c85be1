"""Answers a call of Dynamo's compiler from an entry, or lets it trace and stores the result."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._dynamo import utils

from kernelcache._adapters.dynamo import recording
from kernelcache._adapters.dynamo.call import FrameCall
from kernelcache._adapters.dynamo.loading import Loader
from kernelcache.adapter import (
    Artifact,
    Cause,
    Compile,
    Inputs,
    Miss,
    Output,
    Reason,
    SplitLookup,
    Uncacheable,
    collector_paused,
    settings,
    tolerated,
)

_COUNTERS = ("stats", "graph_break", "resumes")


class _Trace(Compile[Any]):
    """A key has an entry for each state of the facts that its traces have met."""

    dsl = "dynamo"

    def __init__(self, op: str, call: FrameCall) -> None:
        self.op = op
        self.call: Any = call
        self.entry: Any = None
        # Under KERNELCACHE_VERIFY, the entry that would have been used.
        self.to_verify: Artifact | None = None

    def key(self, inputs: Inputs) -> None:
        self.call.add_key(inputs)

    def describe(self) -> Mapping[str, str]:
        return dict(self.call.describe())

    def load(self, artifact: Artifact) -> Any:
        if self.to_verify is not None:
            raise Miss
        loader = Loader(self.call, artifact)
        loader.check_facts()
        with (
            utils.chromium_event_timed("dynamo", reset_event_log_on_exit=True),
            utils.get_metrics_context(),
            loader.installing(),
        ):
            manager = loader.build_guards()
            if settings().verify:
                self.to_verify = artifact
                raise Miss(Reason(Cause.VERIFIED))
            return loader.finish(manager, loader.load_graphs())

    def build(self, out: Output, inputs: Inputs) -> None:
        for name, data in self.entry.payloads.items():
            out.add(name, data, compress=True)
        graphs = [one.arguments() for one in self.entry.tickets]
        out.meta |= {"names": self.entry.names, "graphs": graphs, "bytecode": self.entry.bytecode}
        out.meta["picks_attention"] = self.entry.picks_attention
        inputs.value("variant", [self.entry.variant, [one[2] for one in graphs]])
        if inputs.restore(self.entry.custom_ops):
            out.discard()


def compile_frame(
    lookup: SplitLookup, given: inspect.BoundArguments, run: Callable[[], Any]
) -> Any:
    """`run` is the trace."""
    call = FrameCall(given.arguments)
    if (outer := recording.current()) is not None:
        outer.refuse("it compiles another frame while it is traced")
    if outer is not None or not call.is_for_inductor:
        lookup.tracing()
        return run()
    trace = _Trace(lookup.frame.op, call)
    with contextlib.suppress(Miss), collector_paused():
        return lookup.get(trace)
    lookup.tracing()
    if lookup.frame.why_not_stored() or lookup.frame.store is None:
        return run()
    recording.install()
    noted, before = recording.Recording(), {name: utils.counters[name].copy() for name in _COUNTERS}
    with noted.active(sys._getframe()):
        result = run()
    counts = {name: dict(utils.counters[name] - earlier) for name, earlier in before.items()}
    with tolerated(f"store the {trace.op}"):
        try:
            _store(lookup, trace, noted, result, counts)
        except Uncacheable as error:
            lookup.tracing(Reason(Cause.NO_SHORTCUT, str(error)))
    trace.call = None  # it holds the frame's tensors
    return result


def _store(lookup: SplitLookup, trace: _Trace, noted: Any, result: Any, counts: Any) -> None:
    from kernelcache._adapters.dynamo import saving

    if result.guarded_code is None:
        raise Uncacheable("Dynamo leaves this frame to Python")
    with torch._C.DisableTorchFunction(), collector_paused():
        trace.entry = saving.FinishedTrace(trace.call, noted, result.guarded_code.code, counts)
    if trace.to_verify is not None:
        _compare(lookup, trace, trace.to_verify)
    for ticket in trace.entry.tickets:
        ticket.when_saved = functools.partial(_put_if_complete, lookup, trace)
    _put_if_complete(lookup, trace)


def _put_if_complete(lookup: SplitLookup, trace: _Trace) -> None:
    if all(ticket.is_saved for ticket in trace.entry.tickets):
        with tolerated(f"store the {trace.op}"):  # this may be in the job's backward pass
            lookup.put(trace)


def _compare(lookup: SplitLookup, trace: _Trace, earlier: Artifact) -> None:
    keys = [ticket.key for ticket in trace.entry.tickets]
    same_graphs = [key for key, *_ in earlier.meta["graphs"]] == keys
    lookup.verified(
        earlier, agrees=same_graphs and earlier.meta["bytecode"] == trace.entry.bytecode
    )
