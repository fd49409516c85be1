"""Checks an entry against the live frame, and does what its trace would have done."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch._dynamo import convert_frame, guards, output_graph, pgo, utils
from torch._dynamo.bytecode_transformation import unique_id
from torch._dynamo.resume_execution import ContinueExecutionCache
from torch._dynamo.types import GuardedCode, wrap_guarded_code

from kernelcache._adapters.dynamo import facts, graphs, pickles, stored
from kernelcache._adapters.dynamo.call import FrameCall
from kernelcache._adapters.dynamo.describer import TUPLE_SCOPE, tuple_scope
from kernelcache._adapters.dynamo.facts import Fact, LiveFrame
from kernelcache.adapter import Artifact, Miss, Reason

# The states of something that has changed, in the form that a reason words so.
_BEFORE, _AFTER = "0" * 32, "1" * 32


class Loader:
    """Each step raises Miss, and leaves nothing behind that a trace would mind."""

    def __init__(self, call: FrameCall, artifact: Artifact) -> None:
        self._call, self._artifact = call, artifact
        self._names = [unique_id(start) for start in artifact.meta["names"]]
        self._resumed: list[types.CodeType] = []
        self._conditions: stored.Conditions = self._read(stored.CONDITIONS)
        self._added = {n: pickles.imported(m) for n, m in self._conditions.modules.items()}
        scope_of = functools.cache(tuple_scope)  # each of Dynamo's attempts names it anew
        for name, module in self._conditions.scopes.items():
            if module is None:
                self._added[name] = output_graph.get_builtins_dict(call.scope)
            elif module.startswith(TUPLE_SCOPE):
                self._added[name] = scope_of(module)
            else:
                self._added[name] = vars(pickles.imported(module))
        self._live = LiveFrame(call.variables, call.scope, self._added, self._conditions.words)

    def _read(self, payload: str) -> Any:
        return pickles.load(self._artifact[payload], self._resolve)

    def _resolve(self, token: tuple[str, Any]) -> Any:
        if token[0] == stored.CODE:
            return self._live.describer.codes[token[1]]
        if token[0] == stored.SCOPE:
            return vars(pickles.imported(token[1])) if token[1] else self._call.scope
        return (self._names if token[0] == stored.NAME else self._resumed)[token[1]]

    def check_facts(self) -> None:
        state = self._live.state
        with torch._C.DisableTorchFunction():
            for fact, then in zip(self._conditions.facts, self._conditions.states, strict=True):
                try:
                    now = state(fact)
                except Exception:  # its place is gone, or holds another kind of thing
                    now = None
                if now != then:
                    raise Miss(self._reason(fact, then, now))

    def _reason(self, fact: Fact, then: Any, now: Any) -> Reason | None:
        """A function or a class member that differs says more than the place that led to it."""
        earlier, parts = self._conditions.parts, self._live.describer.parts
        for name, states in parts.items():
            if name in earlier and (new := states - earlier[name]):
                return Reason.between(
                    {name: min(earlier[name] - states or earlier[name])}, {name: min(new)}
                )
        for name in sorted(parts.keys() - earlier.keys()):
            if f"{name.rpartition('.')[0]}.__module__" in earlier:
                return Reason.between({}, {name: _AFTER})
        label = fact.label()
        if now is None:
            return Reason.between({label: _BEFORE}, {label: _AFTER})
        return Reason.between(_named(label, then), _named(label, now))

    @contextlib.contextmanager
    def installing(self) -> Iterator[None]:
        """The globals that the block has not handed over to new bytecode are removed again."""
        scope, self._cleanups = self._call.scope, list[Any]()
        try:
            for name, value in self._added.items():
                if name in self._names:
                    self._install(name, value)
                elif scope.setdefault(name, value) is not value:
                    raise Miss(f"{value.__name__} was imported again")
            yield
        finally:
            for cleanup in self._cleanups:
                cleanup()

    def _install(self, name: str, value: Any) -> None:
        self._cleanups.append(utils.CleanupHook.create(self._call.scope, name, value))

    def build_guards(self) -> Any:
        """Dynamo's usual guards, from the live objects. None is dropped."""
        call, recorded = self._call, self._conditions.guards
        each = torch._guards.GuardsSet()
        for name, source, options in recorded.each:
            make = getattr(guards.GuardBuilder, name)
            make = functools.partial(make, **options) if options else make
            each.inner.add(torch._guards.Guard(source, make))
        state = output_graph.OutputGraphGuardsState(
            local_scope=call.variables,
            global_scope=call.scope,
            torch_function_mode_stack=torch.overrides._get_current_function_mode_stack(),
            guard_on_key_order=set(recorded.key_order),
            input_source_to_sizes_strides=recorded.sizes,
            dual_level=torch.autograd.forward_ad._current_level,
            functorch_layers=[],
            current_device=torch.utils._device.CURRENT_DEVICE,
            global_state_guard=torch._C._dynamo.guards.GlobalStateGuard(),
            _guards=each,
            _aotautograd_guards=recorded.of_autograd,
            name_of_builtins_dict_key_in_fglobals=recorded.builtins_name,
            skip_guards_check=True,
        )
        graph = output_graph.OutputGraphCommon(state)
        built = guards.CheckFunctionManager(
            call.code, graph, call.earlier, shape_code_parts=recorded.shapes
        )
        if not built.guard_manager.check(call.variables):
            raise Miss("its dynamic sizes, or which inputs are the same tensor, need other code")
        return built.guard_manager

    def load_graphs(self) -> list[Any]:
        if self._artifact.meta["picks_attention"]:
            graphs.pick_an_attention_kernel()
        backend = self._call.backend
        return [graphs.load(backend, *named) for named in self._artifact.meta["graphs"]]

    def finish(self, manager: Any, functions: list[Any]) -> Any:
        """Returns what Dynamo's compiler does."""
        call, original = self._call, self._call.code
        # Made again, since a later trace of this code needs Dynamo's own records of it.
        for line, arguments in self._conditions.resumes:
            line += original.co_firstlineno
            self._resumed.append(ContinueExecutionCache.lookup(original, line, *arguments))
        self._live.describer.code(original)
        result: stored.TraceResult = self._read(stored.RESULT)
        loaded = iter(functions)
        for name, split in result.graphs.items():
            self._install(name, graphs.callable_of(split, loaded))
        for name, (form, index) in result.resumes.items():
            self._install(name, _resume(form, self._resumed[index], call.scope, name))
        place = ("co_filename", "co_firstlineno", "co_name", "co_qualname")
        code = result.code.replace(
            **{n: getattr(original, n) for n in place if hasattr(original, n)}
        )
        utils.orig_code_map[code] = original
        convert_frame.output_codes.add(code)
        utils.CleanupManager.instance[code], self._cleanups = self._cleanups, []
        self._mark_static()
        call.seen_sizes().update(result.seen_sizes)
        pgo.put_code_state()
        for group, counts in result.counters.items():
            utils.counters[group].update(counts)
        number = call.arguments["compile_id"]
        return wrap_guarded_code(
            GuardedCode(code, manager, number, f"Torch-Compiled Region: {number}")
        )

    def _mark_static(self) -> None:
        waiting, done = list(map(self._live.get, self._conditions.static)), set()
        while waiting:
            if id(thing := waiting.pop()) in done or thing is None:
                continue
            done.add(id(thing))
            if issubclass(type(thing), torch.nn.Module):
                waiting += [*facts.own_tensors(thing), *vars(thing).get("_modules", {}).values()]
            else:
                vars(thing).setdefault(facts.STATIC_MARK, "unguarded")


def _named(label: str, state: Any) -> Mapping[str, str]:
    parts = state if type(state) is dict else {"": state}
    return {f"{label} {name}".strip(): str(value) for name, value in parts.items()}


def _resume(form: str, code: types.CodeType, scope: dict[str, Any], name: str) -> Any:
    make = functools.partial(types.FunctionType, code, scope, name, None)
    return code if form == "code" else make if form == "maker" else make(None)
