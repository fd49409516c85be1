"""A cached function, past the fast path: canonical memory, then one flight to the store."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from kernelcache import _cache, _modes, _registry
from kernelcache._arguments import Arguments
from kernelcache._core.encoding import MISSING, Encoder, reference
from kernelcache._core.event import Outcome
from kernelcache._core.key import digest, to_json
from kernelcache._core.totals import Totals
from kernelcache._lookup import Lookup
from kernelcache._memory import Kept, Memory
from kernelcache._runtime import environment, target
from kernelcache._shortcut import Call
from kernelcache._sources.dependencies import ReadsVariable
from kernelcache._sources.recipe import Recipe
from kernelcache._store.lock import Got, thread_lock

_Parameter = inspect.Parameter


def family_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return reference(function if hasattr(function, "__qualname__") else type(function))


def op_of(family: str) -> str:
    """`softmax.Softmax.compile` for `quack.softmax:Softmax.compile`."""
    module, _, qualname = family.partition(":")
    return f"{module.rpartition('.')[2]}.{qualname.replace('<locals>.', '')}"


def through_memory(call: Call, memory: Memory, identity: object, *, check: bool) -> Any:
    """With `check`, a result in memory serves only if what the call reaches is unchanged."""
    lookup = call.lookup
    recompiling = lookup.settings if lookup.settings.recompile else None

    def remembered() -> Any:
        kept = memory.kept.get(identity)
        if kept is None or (recompiling and kept.recompiled != recompiling):
            return MISSING
        if check and (kept.state is None or kept.state != _state(call)):
            # Its callers must learn of its doubts, and one in another thread cannot.
            is_apart = lookup.parent is None and call.recipe.callers
            if kept.state is None or is_apart or kept.state != _doubted_state(call):
                return MISSING
            lookup.doubts.append(f"{lookup.op} had none when it ran")
        lookup.dsl, lookup.entry = kept.dsl, kept.entry
        return kept.result

    result = remembered()
    if result is not MISSING:
        return result
    may_wait = not any(adapter.holds_lock() for adapter in _registry.imported_adapters())
    flight = thread_lock((id(memory), identity), lookup.settings.lock_timeout if may_wait else None)
    with flight as got:
        _cache.note_wait(lookup, got)
        result = remembered()
        if result is not MISSING:
            if got is Got.AFTER_WAITING:
                lookup.ms["wait"] = lookup.elapsed_ms()
                lookup.reached(Outcome.WAITED)
            return result
        generation, result = target.generation, call.result()
        if generation == target.generation:
            arguments = call.arguments
            if lookup.programs or any(type(doubt) is not ReadsVariable for doubt in call.unseen):
                state = None
            else:
                state = _doubted_state(call) if lookup.doubts else _state(call)
            values = tuple(arguments.values.values())
            memory.keep(
                identity,
                Kept(result, values, arguments.roots, lookup.dsl, lookup.entry, state, recompiling),
            )
        return result


def _state(call: Call) -> str | None:
    key = call.key()
    return key.address.digest if key else None


def _doubted_state(call: Call) -> str | None:
    """Of a result that has no shortcut, and may have read any variable."""
    state = _state(call)
    return state and digest(state + to_json(environment.snapshot()))


class Function:
    def __init__(
        self, recipe: Recipe, op: str | None, memory: Memory, totals: Totals, call_type: type[Call]
    ) -> None:
        self._call_type = call_type
        self._recipe, self._memory, self._totals = recipe, memory, totals
        self._function: Any = recipe.function
        self._family = family_of(self._function)
        self.op = op or op_of(self._family)
        try:
            # A wrapper's own signature, for it may change what it passes on.
            self._signature = inspect.signature(self._function, follow_wrapped=False)
        except ValueError:
            self._signature = inspect.signature(lambda *args, **kwargs: None)
        parameters = self._signature.parameters.values()
        self._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        is_plain = all(p.kind <= _Parameter.POSITIONAL_OR_KEYWORD for p in parameters)
        self._positional = [p.name for p in parameters] if is_plain else None

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if not kwargs and self._positional is not None and len(args) == len(self._positional):
            return Arguments(dict(zip(self._positional, args, strict=True)), self._defaults)
        bound = self._signature.bind(*args, **kwargs)
        values: dict[str, Any] = {}
        bound.apply_defaults()
        for name, value in bound.arguments.items():
            kind = self._signature.parameters[name].kind
            if kind is _Parameter.VAR_POSITIONAL:
                values |= {f"{name}[{index}]": item for index, item in enumerate(value)}
            elif kind is _Parameter.VAR_KEYWORD:
                values |= {
                    f"{name}[{key}]" if key in values or not key.isidentifier() else key: value[key]
                    for key in sorted(value)
                }
            else:
                values[name] = value
        return Arguments(values, self._defaults)

    def identify(self, args: tuple[Any, ...]) -> object:
        try:
            arguments = self.bind(args, {})
        except TypeError:
            return None
        return None if arguments.problem else (target.chosen, arguments.identity())

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, bool]:
        """The result, and whether the fast path may repeat it."""
        try:
            arguments: Arguments | None = self.bind(args, kwargs)
        except TypeError:
            arguments = None
        if arguments is None:
            return self._function(*args, **kwargs), False  # for Python's own message
        with Lookup(self.op, "", arguments.text, self._totals) as lookup:
            lookup.request = ("jit_cache", lambda: self.request(args, kwargs))
            run = functools.partial(self._function, *args, **kwargs)
            call = self._call_type(
                lookup, self._family, self._recipe, id(self._recipe), arguments, run
            )
            if arguments.problem:
                return _modes.for_caller(call.result()), False
            identity = (target.chosen, arguments.identity())
            is_inner = lookup.parent is not None or bool(self._recipe.callers)
            result = through_memory(call, self._memory, identity, check=is_inner)
        is_plain = not (self._recipe.callers or lookup.is_heard or _modes.is_compile_only())
        return _modes.for_caller(result), is_plain and identity in self._memory.kept

    def request(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Data from which another process can make this call. Raises Unencodable."""
        from kernelcache import _places

        # In one spelling, and without the defaults, which are the source's to change.
        bound = self._signature.bind(*args, **kwargs)
        encoded = {"args": Encoder().encode(bound.args), "kwargs": Encoder().encode(bound.kwargs)}
        _places.check_portable(encoded)
        is_ours = lambda found: found.cache is self._memory  # noqa: E731
        return {**_places.place_of(self._function, is_ours), **encoded}


_keyed = Memory(lambda arguments: None)


def call_keyed(key: object, recipe: Recipe, op: str | None) -> Any:
    """`compile_and_cache`. Its function is often a new closure each time."""
    function: Any = recipe.function
    family, arguments = family_of(function), Arguments({"key": key})
    with Lookup(op or op_of(family), "", arguments.text) as lookup:
        identity = (_identity(function), recipe.shortcut, id(recipe.codec))
        call = Call(lookup, family, recipe, identity, arguments, function)
        state = None if arguments.problem else _state(call)
        result = call.result() if state is None else through_memory(call, _keyed, state, check=True)
    return _modes.for_caller(result)


def _identity(function: Callable[..., Any]) -> object:
    """The same for closures of the same code over the same objects, while one of them lives."""
    if (
        type(function) is types.FunctionType
        and not function.__dict__
        and not function.__kwdefaults__
    ):
        try:
            held = [cell.cell_contents for cell in function.__closure__ or ()]
        except ValueError:
            return id(function)
        parts = (function.__code__, function.__globals__, *held, *(function.__defaults__ or ()))
        return tuple(map(id, parts))
    return id(function)
