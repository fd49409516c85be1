"""Turns a recording into an entry, or says why it cannot be one."""

from __future__ import annotations

import enum
import os
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo.output_graph import get_builtins_dict

from kernelcache._adapters.dynamo import facts, graphs, known, pickles, stored
from kernelcache._adapters.dynamo.call import FrameCall
from kernelcache._adapters.dynamo.describer import (
    CONTAINERS,
    PLAIN,
    Describer,
    is_at_its_path,
    is_module_scope,
    is_tuple_scope,
    refused,
    short,
)
from kernelcache._adapters.dynamo.facts import Fact, LiveFrame
from kernelcache._adapters.dynamo.graphs import Ticket
from kernelcache._adapters.dynamo.recording import Recording
from kernelcache._adapters.inductor.beyond_key.owners import home, is_outside
from kernelcache.adapter import Uncacheable

_SECRET = re.compile("KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH", re.IGNORECASE)
_NUMBER = re.compile(r"_\d+(_c[\d/_]+|_[0-9a-f_]{36})?$")


class FinishedTrace:
    """Raises Uncacheable. It keeps no live object, since it may wait for a backward pass."""

    def __init__(
        self, call: FrameCall, recording: Recording, code: types.CodeType, counts: Any
    ) -> None:
        maker = _Maker(call, recording, code)
        self.payloads = maker.payloads(counts)
        self.tickets: list[Ticket] = [t for one in recording.graphs.values() for t in one.tickets]
        self.names = [_NUMBER.sub("", name) for name in maker.names]
        self.picks_attention = graphs.attention_order() != recording.earlier_attention_order
        # Tells this entry from the others of its key.
        self.variant = [maker.variant(), self.picks_attention]
        self.bytecode = maker.bytecode()
        # A saved manifest. Their fake kernels gave the trace the shapes of their results.
        self.custom_ops = recording.inputs.saved()


class _Maker:
    def __init__(self, call: FrameCall, recording: Recording, code: types.CodeType) -> None:
        if recording.refusal or recording.guards is None:
            raise refused(recording.refusal or "Dynamo built no guards")
        self._call, self._recording, self._code = call, recording, code
        self._guards = recording.guards
        self._inlined = [(call.code, call.scope), *recording.inlined.values()]
        self._words = self._all_words()
        self._modules, self._scopes = dict(recording.imports), dict[str, str | None]()
        self._resumes: dict[str, tuple[str, int]] = {}
        self._resumed: list[types.CodeType] = []
        self._graphs = {name: one.split for name, one in recording.graphs.items()}
        self.names = list(recording.installed)
        for name, value in recording.installed.items():
            self._add_global(name, value)
        added = {name: sys.modules[module] for name, module in recording.imports.items()}
        self._live = LiveFrame(call.variables, call.scope, added | recording.installed, self._words)
        self._states: dict[Fact, Any] = {}
        self._places: dict[Any, Any] = {}
        self._static: list[Any] = []

    def _all_words(self) -> frozenset[Any]:
        words = self._recording.words.union(*(code.co_names for code, _ in self._inlined))
        for word in words & known.UNSAFE_WORDS:
            raise refused(f"it reads {word}")
        if any(type(word) is str and known.UNSAFE_TEXT.search(word) for word in words):
            raise refused("it makes text from an address, or from an attribute in a format")
        for code, scope in self._inlined:
            # Dynamo takes a constant from there with no source, and so with no guard.
            given = get_builtins_dict(scope) if "__builtins__" in scope else {}
            for name in (given.keys() & code.co_names) - scope.keys() - known.BUILTIN_CONSTANTS:
                if not callable(given[name]):
                    raise refused(f"it reads {name}, which the program has put into builtins")
            for name in self._recording.unsafe.intersection(code.co_names):
                if is_outside(str(scope.get("__name__"))):
                    raise refused(f"{code.co_name} calls {name}()")
        for name in words & sys.modules.keys() - self._recording.earlier_modules:
            if is_outside(name):
                raise refused(f"it imports {name}, which runs that module's code")
        for name, value in os.environ.items():
            if _SECRET.search(name) and len(value) > 7 and value in words:
                raise refused(f"it reads the variable {name}, which may be a secret")
        return frozenset(words)

    def _add_global(self, name: str, value: Any) -> None:
        kind = type(value)
        if name in self._graphs:
            return
        if value is get_builtins_dict(self._call.scope):
            self._scopes[name] = None
        elif kind is dict and (is_module_scope(value) or is_tuple_scope(value)):
            self._scopes[name] = value["__name__"]
        elif issubclass(kind, types.ModuleType) and is_module_scope(vars(value)):
            self._modules[name] = value.__name__
        elif resume := self._as_resume(value):
            self._resumes[name] = resume[0], len(self._resumed)
            self._resumed.append(resume[1])
        else:
            raise refused(f"its trace needs the global {_NUMBER.sub('', name)}")

    def _as_resume(self, value: Any) -> tuple[str, types.CodeType] | None:
        forms = [("code", value)]
        if type(value) is types.FunctionType:
            forms = [("function", value.__code__)]
            forms += [("maker", cell.cell_contents) for cell in value.__closure__ or ()]
        for form, code in forms:
            made = self._recording.resumes.get(id(code))
            if made is not None and made[1][0] is self._call.code:
                return form, code
        return None

    def _add(self, fact: Fact) -> None:
        fact = fact._replace(place=self._places.setdefault(fact.place, fact.place))
        if fact not in self._states:
            try:
                self._states[fact] = self._live.state(fact)
            except Uncacheable as error:
                raise refused(f"{fact.label()}: {error}") from None
            except Exception:  # Dynamo has sources for objects that only its trace holds
                raise refused(f"{fact.label()} cannot be found before a trace") from None

    def _holds(self, source: Any, value: Any) -> bool:
        """Dynamo's source for an object that it does not guard is not always right."""
        try:
            found = self._live.get(self._places.setdefault(source, source))
        except Exception:
            return False
        if found is value or type(found) is not type(value):
            return found is value
        # Each access makes these anew.
        is_made = type(value) in PLAIN or type(value) in _MADE_ON_ACCESS
        return is_made and (repr(found) == repr(value) or found == value)

    def _add_facts(self) -> None:
        recording, unplaced = self._recording, dict(self._recording.without_source)
        placed = {}
        for source, value, is_constant in recording.reads:
            if self._holds(source, value):
                placed[id(value)] = source
                for fact in facts.of_read(source, value, self._words, is_constant=is_constant):
                    self._add(fact)
                if _is_marked_static(value):
                    self._static.append(self._places[source])
            elif type(value) not in PLAIN:
                unplaced[id(value)] = value
        for name, source, options in self._guards.each:
            for fact in facts.of_guard(name, source, options, self._guards.sizes):
                self._add(fact)
        for source, function, arguments in recording.questions:
            if source is None or not self._holds(source, function):
                raise refused(f"Dynamo answered a call of {function.__name__} with no guard")
            self._add(Fact("answer", source, arguments))
        for owner, name, function in recording.running.attributes.values():
            if id(owner) not in placed:
                raise refused(f"Dynamo ran {function}, and what that read is unknown")
            self._add(Fact("attribute", placed[id(owner)], name))
        for source, module, name in recording.lookups.values():
            is_placed = source is not None and self._holds(source, module)
            if not is_placed and not is_module_scope(vars(module)):
                raise refused(f"Dynamo took {module.__name__} from a place that it does not name")
            self._add(Fact("has", source if is_placed else (module.__name__, ""), name))
        self._add_scopes()
        for value in (*unplaced.values(), *self._code.co_consts):
            self._add_by_name(value)
        for number in (
            recording.objects.keys() & self._live.describer.outlined.keys() - placed.keys()
        ):
            name = type(recording.objects[number]).__qualname__
            raise refused(f"Dynamo took a {name} from a place that it does not name")

    def _add_scopes(self) -> None:
        names: dict[Any, set[str]] = {}
        for code, scope in self._inlined:
            is_own = scope is self._call.scope
            if not is_own and not is_module_scope(scope):
                if is_outside(str(scope.get("__name__"))):
                    raise refused(f"{code.co_name} has globals that belong to no module")
                continue
            place = None if is_own else (scope["__name__"], "")
            found = (name for name in code.co_names if name in get_builtins_dict(scope))
            names.setdefault(place, set()).update(found)
        for place, builtins in names.items():
            self._add(Fact("globals", place, frozenset(builtins)))

    def _add_by_name(self, value: Any) -> None:
        """For an object that came from no source. It is part of another's description, or named."""
        describer, kind = self._live.describer, type(value)
        if id(value) in describer.described or kind in PLAIN or kind is types.CodeType:
            return
        if kind is dict and any(value is scope for _, scope in self._inlined):
            return  # a function that the trace makes has these globals
        if kind is types.MethodType:
            self._add_by_name(value.__func__)
        elif issubclass(kind, enum.Enum):
            self._add_by_name(kind)
        elif (kind is types.FunctionType or issubclass(kind, type)) and is_at_its_path(value):
            self._add(Fact("whole", (value.__module__, value.__qualname__)))
        elif is_outside(home(value)) or id(value) in describer.outlined:
            name = getattr(value, "__qualname__", None) or f"a {kind.__qualname__}"
            raise refused(f"Dynamo took {name} from a place that it does not name")
        elif kind in CONTAINERS - {tuple, frozenset} and id(value) in map(id, self._code.co_consts):
            raise refused(f"its new bytecode holds a {kind.__name__}")

    def payloads(self, counts: Any) -> dict[str, bytes]:
        self._add_facts()
        describer, call = self._live.describer, self._call
        describer.code(call.code)
        for code, scope in self._inlined:
            if id(code) not in describer.described and is_outside(str(scope.get("__name__"))):
                raise refused(f"Dynamo took {code.co_name} from a place that it does not name")
        for text in self._guards.shapes.python_code_parts.exprs:
            if any(name in text for name in self.names):
                raise refused("a shape guard names one of Dynamo's own globals")
        tokens: dict[Any, Any] = {name: (stored.NAME, n) for n, name in enumerate(self.names)}
        codes: dict[int, Any] = {id(code): (stored.CODE, text) for code, text in _codes(describer)}
        codes |= {id(code): (stored.RESUMED, n) for n, code in enumerate(self._resumed)}
        scopes = [scope for _, scope in self._inlined if is_module_scope(scope)]
        tokens |= {id(scope): (stored.SCOPE, scope["__name__"]) for scope in scopes}
        tokens[id(call.scope)] = stored.SCOPE, ""
        sizes = dict(call.seen_sizes())
        result = stored.TraceResult(self._code, self._resumes, self._graphs, sizes, counts)
        named: dict[int, Any] = {}
        payloads = {stored.RESULT: pickles.dump(result, tokens | codes, named)}
        for value in named.values():  # a later process may have another object under that name
            self._add(Fact("whole", (value.__module__, value.__qualname__)))
        self._add(Fact("virtual_bases", None))
        return payloads | {stored.CONDITIONS: pickles.dump(self._conditions(), tokens, {})}

    def _conditions(self) -> stored.Conditions:
        made = [self._recording.resumes[id(code)][1] for code in self._resumed]
        each = [(n, self._places.get(s, s), options) for n, s, options in self._guards.each]
        sizes = {self._places.get(s, s): found for s, found in self._guards.sizes.items()}
        return stored.Conditions(
            modules=self._modules,
            scopes=self._scopes,
            words=self._words,
            facts=list(self._states),
            states=list(self._states.values()),
            parts=dict(self._live.describer.parts),
            guards=self._guards._replace(each=each, sizes=sizes),
            resumes=[
                (line - self._call.code.co_firstlineno, tuple(rest)) for _, line, *rest in made
            ],
            static=self._static,
        )

    def variant(self) -> str:
        states = [sorted(s.items()) if type(s) is dict else s for s in self._states.values()]
        return short((states, self._guards.shapes.python_code_parts.exprs))

    def bytecode(self) -> str:
        """A digest that is the same for equal traces in any process."""
        names = tuple(_NUMBER.sub("", n) if n in self.names else n for n in self._code.co_names)
        left_out = {*map(id, self._resumed)}
        constants = tuple(
            None if id(one) in left_out or (type(one) is str and one in self.names) else one
            for one in self._code.co_consts
        )
        code = self._code.replace(co_names=names, co_consts=constants, co_name="")
        return short((Describer().code(code), list(self._graphs.values())))


_MADE_ON_ACCESS = {
    *(types.MethodType, types.BuiltinMethodType, types.MethodWrapperType, types.MappingProxyType),
    tuple,
}


def _codes(describer: Describer) -> Iterator[tuple[types.CodeType, str]]:
    return (pair for pair in describer.described.values() if type(pair[0]) is types.CodeType)


def _is_marked_static(value: Any) -> bool:
    """Dynamo marks all of a module's tensors when it meets the module."""
    if issubclass(type(value), torch.nn.Module):
        tensors = facts.own_tensors(value)
    else:
        tensors = [value] if type(value) is torch.nn.Parameter else []
    is_module_or_parameter = tensors or issubclass(type(value), torch.nn.Module)
    marks = (vars(one).get(facts.STATIC_MARK) for one in tensors)
    return bool(is_module_or_parameter) and all(marks)
