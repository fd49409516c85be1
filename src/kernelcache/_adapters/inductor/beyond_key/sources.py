"""Gathers all that one graph depends on beyond torch's key, before and during its compile."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from torch._inductor.runtime.runtime_utils import cache_dir
from torch._inductor.utils import get_donated_idxs

from kernelcache._adapters.inductor.beyond_key import (
    calls,
    frameworks,
    host,
    metadata,
    ops,
    process,
    ranks,
    switches,
    traced,
)
from kernelcache._adapters.inductor.beyond_key.owners import is_collective, is_custom, op_name
from kernelcache._adapters.inductor.beyond_key.process import Process
from kernelcache.adapter import Inputs, Kind, Uncacheable, cause, digest, warn_once

_SHAPES = "the shape of a custom op's result"
_BESIDE_KEY = (
    *(_SHAPES, traced.RANGES, "the saved tensors that it may overwrite"),
    "the nodes' metadata",
)
# Those four, by torch's key for a graph. An AOTAutograd entry names its graphs by that key alone.
_beside_key: dict[str, str] = {}
# Inductor's options for each graph. AOTAutograd's key has only those of the forward one.
_options: dict[str, str] = {}


def _halves(entry: Any) -> list[Any]:
    return [getattr(entry, name, None) for name in ("compiled_fw", "compiled_bw")]


def generated_code(entry: Any) -> list[str]:
    """Of an entry of Inductor's, or of the graphs inside one of AOTAutograd's."""
    graphs = (entry, *(getattr(half, "result", None) for half in _halves(entry)))
    return [getattr(graph, "source_code", "") for graph in graphs]


class Sources:
    """`outer` is of the trace around this graph. A trace has the `compilers` that it was given."""

    def __init__(
        self, outer: Sources | None = None, compilers: Mapping[str, object] | None = None
    ) -> None:
        self.is_autograd, self._outer, self._compilers = compilers is not None, outer, compilers
        # The digest of our key, and why nothing may be stored under it, if there is a reason.
        self.digest = self.doubt = ""
        # Whether all in it is torch's own, and whether the compile may run outside code.
        self.is_plain = self.has_outside_code = False
        # torch's keys for the graphs that a trace has led to.
        self.graph_keys: list[str] = []
        # Their part of `_beside_key`, where another graph with the same key may replace it.
        self._beside_keys: dict[str, str] = {}
        # For a lookup with no graph at hand: what `traced.of_graph` gave for it.
        self.of_graph: Mapping[str, str] = {}
        self._process: Process | None = None
        self._is_own_look = self._has_worked = False
        self._code: dict[str, list[Any]] = {}
        self._states: dict[str, str] = {}
        # The state that each custom op had when it was first met.
        self._ops: dict[str, tuple[Kind, str]] = {}
        self._observed_ops: set[str] = set()
        self._groups: set[str] = set()
        self._read, self._observing = Inputs(), contextlib.ExitStack()
        self._talk: ranks.Talk | None = None

    def add_to_key(self, inputs: Inputs, torch_key: str, details: Any) -> None:
        """Raises Uncacheable. With no `details`, it is the key of a graph with no outside code."""
        self.doubt = "it has no key"
        if self._outer is not None:
            self._outer.graph_keys.append(torch_key)
        parts = self._of_process()
        if self.is_autograd and details is not None:
            self._code = self._not_counted(traced.outside_code(details, self._compilers or {}))
            self._states = {name: process.state_of(name, one) for name, one in self._code.items()}
            parts |= self._states
        if self.is_autograd:
            of_trace = traced.beside_key(details, self.of_graph)
            parts |= {name: one for name, one in of_trace.items() if not metadata.is_field(name)}
            if self._code or (self._process and self._process.code):
                parts |= metadata.read_by(process.words_in(parts.values()), of_trace)
        elif details is not None:
            is_backward = details.fx_kwargs.get("is_backward")
            ranges = "" if is_backward else traced.ranges_of(details.example_inputs)
            donated = (get_donated_idxs() or []) if is_backward else ""
            shapes = ops.shapes_of_custom_results(details.gm)
            read = self._metadata_read(details.gm, parts)
            _beside_key[torch_key] = f"{shapes};{ranges};{donated};{read}"
            _options[torch_key] = digest(str(details.inductor_config))
            if self._outer is not None:
                self._outer._beside_keys[torch_key] = _beside_key[torch_key]
        beside = zip(_BESIDE_KEY, _beside_key.get(torch_key, "").split(";"), strict=False)
        parts |= {name: one for name, one in beside if one}
        self.digest = digest(sorted(parts.items()))
        if details is not None:
            self.note_graph(details.gm)
        code = self._code or (self._process and self._process.code)
        self.is_plain = not (_SHAPES in parts or self._ops or code)
        # A trace runs its custom ops' fakes and formulas, and Inductor only their rules.
        rules = any(map(process.filed_under, self._ops))
        self.has_outside_code = bool(code or (self._ops if self.is_autograd else rules))
        self.doubt = process.unreadable_in(parts) or self._doubt_of_ops()
        if self.doubt and not self.is_autograd:
            warn_once(self.doubt, f"torch.compile's graphs are not stored: {self.doubt}.")
        if self.doubt:
            raise Uncacheable(self.doubt, quiet=True)
        inputs.values(parts)

    def _metadata_read(self, module: Any, states: Mapping[str, str]) -> str:
        """A digest of what Inductor's passes and lowerings from outside may read, or ""."""
        called = {op_name(op) for node in ops.nodes_of(module) for op in ops.called_by(node)}
        rules = [code for name in filter(is_custom, called) if (code := process.filed_under(name))]
        if not rules and not (self._process and self._process.code):
            return ""
        words = process.words_in([*states.values(), *(process.state_of("", one) for one in rules)])
        return digest(metadata.read_by(words, metadata.of_graph(module)))[:32]

    def _of_process(self) -> dict[str, str]:
        # Only outside code around our compile can have changed it since the trace began.
        outer = self._outer
        self._process = outer._process if outer and outer.digest and not outer._code else None
        if self._process is None:
            self._process, self._is_own_look = Process(), True
        states = self._process.states.items()
        return {n: one for n, one in states if self.is_autograd or not switches.is_of_trace(n)}

    def _not_counted(self, code: dict[str, list[Any]]) -> dict[str, list[Any]]:
        """AOTAutograd is also given copies of torch's tables and options."""
        held = [process.filed_under(), *(self._process.code.values() if self._process else ())]
        known = {id(one) for each in held for one in each}
        return {
            name: each
            for name, each in code.items()
            if any(type(one) is not str and id(one) not in known for one in each)
        }

    def note_graph(self, module: Any, *, is_lowered: bool = False) -> None:
        for node in ops.nodes_of(module):
            for op in ops.called_by(node):
                self._note_op(name := op_name(op), is_traced=self.is_autograd)
                if is_collective(name):
                    self._groups |= ranks.groups_named_by(node)
                elif is_lowered and name.startswith(("aten::", "prims::")):
                    self._read.add(ops.LOWERING, str(op), f"the lowering of {op}")
        if self._outer is not None and not self.digest:  # then the trace's entry holds this graph
            self._outer.note_graph(module, is_lowered=is_lowered)
        elif self._outer is not None:
            self._outer._groups |= self._groups

    def _note_op(self, name: str, *, is_traced: bool) -> None:
        """Inductor runs no more of an op in its graph than the rules. A pass may trace others."""
        if is_custom(name) and name not in self._ops:
            kind = ops.DEFINITION if is_traced else ops.RULES
            self._ops[name] = kind, self._read.add(kind, name, f"custom op {name}")

    def _doubt_of_ops(self) -> str:
        return process.unreadable_in({f"custom op {n}": one[1] for n, one in self._ops.items()})

    def use(self, graphs: Mapping[str, str]) -> None:
        """Prepares for the lookups of the graphs that a stored entry names."""
        _beside_key.update(graphs)

    def begin_work(self) -> None:
        """The trace or the compile starts. Dynamo has run all other outside code already."""
        self._has_worked, self._talk, self.graph_keys = True, ranks.Talk(), []
        if self._process is not None and (self._ops or self._code or self._process.code):
            code = [*self._code.values(), *self._process.code.values()]
            code += [ops.code_of(kind, name) for name, (kind, _) in self._ops.items()]
            self._observed_ops = set(self._ops)
            self._read.made(cache_dir())
            self._observing.enter_context(self._observe(code))
            self._observing.enter_context(calls.each_within(self._calling, self._ran))

    def _observe(self, code: list[Any]) -> contextlib.AbstractContextManager[None]:
        # The code may keep what it has read for an earlier graph.
        return self._read.observe(
            frameworks.without_theirs(code), memo=("torch.compile", self.is_autograd)
        )

    def _calling(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Outside code, such as a backward formula, may call an op that is not in the graph."""
        if name not in self._observed_ops:
            try:
                self._note_op(name, is_traced=True)
                return self._observe(ops.code_of(ops.DEFINITION, name))
            except Exception as error:
                self.fail(error)
        return contextlib.nullcontext()

    def _ran(self, name: str) -> None:
        """torch folds constants by running an op's kernel, which is otherwise no input."""
        self._read.unknown(f"the compile runs the kernel of {name}")

    def fail(self, error: Exception) -> None:
        warn_once(str(error), f"a graph of torch.compile is not stored ({cause(error)}).")
        self._read.unknown(f"gathering its inputs raised {cause(error)}")

    def stop_observing(self) -> None:
        self._observing.close()

    def end(self) -> None:
        self.stop_observing()
        self._excuse_ops()
        if self._talk is not None:
            self._talk.stop()
        for name, code in self._code.items() if self._has_worked else ():
            process.excuse(name, code, self._states[name])
        if self._process is not None and self._is_own_look:
            self._process.excuse_changes()
        self._has_worked, self._compilers, self._code, self._process = False, None, {}, None

    def _excuse_ops(self) -> None:
        for name, (kind, state) in self._ops.items() if self._has_worked else ():
            process.excuse(f"{kind} {name}", ops.code_of(kind, name), state)

    def of_result(self, entry: Any) -> tuple[dict[str, str], bytes]:
        """What names the entry's graphs, and its saved manifest. Raises Uncacheable."""
        self.stop_observing()
        self._excuse_ops()
        if self._talk is None or self._talk.has_happened(may_have=bool(self._groups)):
            raise Uncacheable(
                "ranks talked while compiling it, so all must do that again", quiet=True
            )
        halves = _halves(entry)
        for source in generated_code(entry):
            host.add(self._read, source)
        for name in self._groups:
            self._read.add(ranks.RANK, name, f"the rank in group {name}" if name else "the rank")
        if not self.doubt and (late := self._doubt_of_ops()):
            raise Uncacheable(late)
        if not self.is_plain and getattr(halves[1], "result", None) is not None:
            raise Uncacheable("it holds a backward graph whose compile was not observed")
        named = [getattr(half, "fx_graph_cache_info", None) for half in halves]
        if len({_options.get(one[0]) for one in named if one}) > 1:
            raise Uncacheable("Inductor's options changed between its forward and backward passes")
        beside = _beside_key | self._beside_keys
        return {one[0]: beside.get(one[0], "") for one in named if one}, self._read.saved()
