"""A cached function, past the fast path: canonical memory, then one flight to the store."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from kernelcache._engine import sinks
from kernelcache._engine.frame import Frame
from kernelcache._engine.memory import Slot
from kernelcache._functions.memory_table import Memory
from kernelcache._functions.shortcut import Call, family_of, op_of
from kernelcache._host import debuggers, environment, modes, target
from kernelcache._host.messages import warn_once
from kernelcache._inputs.arguments import Arguments
from kernelcache._inputs.kinds import (
    ANSWER,
    PATHS,
    PLACE,
    PROGRAM,
    SEARCH_PATH,
    VARIABLE,
    VARIABLES,
    Input,
    Origin,
)
from kernelcache._inputs.process import unusual_floats
from kernelcache._inputs.python import Recipe
from kernelcache._model import Kept, Totals
from kernelcache._model.encoding import Encoder
from kernelcache._model.errors import Unencodable

if TYPE_CHECKING:
    from kernelcache._inputs.python.edits import Checks
    from kernelcache._inputs.python.memo import Findings

_Parameter = inspect.Parameter
# Whether the fast path may repeat a result, or the test that must hold for that.
Repeat = bool | Callable[[Any], bool]


def _room(frame: Frame) -> contextlib.AbstractContextManager[None]:
    if frame.parent is None:
        return contextlib.nullcontext()
    from kernelcache._functions.recursion import room_for_our_frames

    return room_for_our_frames()


class Function:
    def __init__(
        self,
        recipe: Recipe,
        op: str | None,
        results: Memory,
        totals: Totals,
        missed: Callable[[str, tuple[Any, ...], dict[str, Any]], None] | None,
    ) -> None:
        """Only a function that was written for another cache has `missed`."""
        self._missed = missed
        self._recipe, self._memory, self._totals = recipe, results, totals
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
                    for key in value
                }
                if list(value) != sorted(value):  # the function can see their order
                    values[f"order of **{name}"] = tuple(value)
            else:
                values[name] = value
        return Arguments(values, self._defaults)

    def identify(self, args: tuple[Any, ...]) -> object:
        try:
            arguments = self.bind(args, {})
        except TypeError:
            return None
        return None if arguments.problem else (target.chosen, arguments.identity())

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Repeat]:
        """The result, and whether or while the fast path may repeat it."""
        try:
            arguments: Arguments | None = self.bind(args, kwargs)
        except TypeError:
            arguments = None
        if arguments is None:
            return self._function(*args, **kwargs), False  # for Python's own message
        request = ("jit_cache", lambda: self.request(args, kwargs))
        recipe, tell = self._recipe, self._missed
        with (
            Frame(self.op, "", text=arguments.text, totals=self._totals, request=request) as frame,
            _room(frame),
        ):
            run = functools.partial(self._function, *args, **kwargs)
            call = Call(
                frame, self._family, recipe, id(recipe), arguments, run, is_foreign=bool(tell)
            )
            if arguments.problem and not call.is_foreign:
                return modes.for_caller(call.result()), False
            values, kept = tuple(arguments.values.values()), self._memory.kept
            # Other caches take any hashable argument, so those still hit in memory.
            identity = (target.chosen, values if arguments.problem else arguments.identity())
            earlier, held = kept.get(identity), (values, arguments.roots)
            if earlier and earlier.twins and not earlier.twins.are_as_before(arguments.instances):
                kept.pop(identity, None)
            make_check = earlier.check_for_edits if earlier else None
            checks = make_check() if make_check else None
            is_edited = checks is not None and not checks.hold(args)
            check = is_edited or frame.parent is not None or bool(recipe.callers)
            with Slot(frame, kept, identity, call.state, check=check, held=held) as slot:
                if (found := slot.recall(call.needs_callers_lock)) is not None:
                    result = found.value
                else:
                    missed = None if tell is None else lambda name: tell(name, args, kwargs)
                    result = slot.remember(call.result(missed))
                if (found is None or is_edited) and (now := kept.get(identity)) is not None:
                    checks = _follow_edits(now, call, was_edited=is_edited)
                    now.twins = now.twins or call.twins
        if earlier is not None and (is_edited or earlier.result is not result):
            self._memory.repeats.clear()
        is_heard = sinks.wants_memory_hits(frame.settings)
        is_plain = not (recipe.callers or is_heard or modes.is_compile_only())
        now = kept.get(identity) if is_plain else None
        if now is None or now.twins or now.is_debugged != debuggers.attached():
            return modes.for_caller(result), False
        repeat = now.check_for_edits is None or (checks is not None and checks.hold)
        return modes.for_caller(result), repeat

    def request(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Data from which another process can make this call. Raises Unencodable."""
        from kernelcache._inputs import places

        # In one spelling, and without the defaults, which are the source's to change.
        bound = self._signature.bind(*args, **kwargs)
        encoded = {"args": Encoder().encode(bound.args), "kwargs": Encoder().encode(bound.kwargs)}
        places.check_portable(encoded)
        is_ours = lambda found: found.cache is self._memory  # noqa: E731
        return {**places.place_of(self._function, is_ours), **encoded}


def _follow_edits(kept: Kept, call: Call, *, was_edited: bool) -> Checks | None:
    """Gives a result its checks for edits. A first hit leaves making them to the next call."""
    found, is_settled = call.found, call.did_run or was_edited
    if call.has_talked and not call.is_foreign:  # an edit on one rank would leave it to talk alone
        op = call.frame.op
        advice = "Make the collective outside, and pass its result in."
        warn_once(("talks", op), f"{op} runs on every call, since ranks may talk in it. {advice}")
        _never_repeat(kept)
        return None
    read = [one for one in kept.manifest.inputs.values() if _may_change(one, found)]
    # A library's own cache lists folders of Python, whose edits do not reach a running process.
    of_sources = bool(call.recipe.sources) and not call.is_foreign
    # With inputs that we cannot check, any cell of a notebook may be an edit.
    shell = _notebook() if kept.state is None else None
    if not (found.has_project_code or read or of_sources or shell or found.reads_settings()):
        kept.check_for_edits = None
        return None
    if found.is_weak and found.has_project_code:  # a check would keep that object alive
        _never_repeat(kept)
        return None
    variables, process = environment.snapshot(), found.process
    settings, floats = process.settings(), unusual_floats()
    last_cell = shell and shell.last_execution_result

    def make() -> Checks:
        try:
            checks = found.check_for_edits(floats, did_run=is_settled, of_sources=of_sources)
        except Exception:  # from a user's object, so each call scans again
            from kernelcache._inputs.python import edits

            checks = edits.NEVER
        checks = checks._replace(variables=checks.variables.union(process.named_among(variables)))
        checks = checks.with_inputs(variables, read, did_run=is_settled)
        checks = checks.with_answer(process.settings, settings) if settings else checks
        if shell:
            checks = checks.with_answer(lambda: shell.last_execution_result, last_cell)
        kept.check_for_edits = lambda: checks  # which lets the scan go
        return checks

    kept.check_for_edits = make
    return None if found.is_recalled and not is_settled else make()


def _notebook() -> Any:
    """IPython's shell, if one is running."""
    shells = sys.modules.get("IPython.core.interactiveshell")
    return getattr(getattr(shells, "InteractiveShell", None), "_instance", None)


def _never_repeat(kept: Kept) -> None:
    from kernelcache._inputs.python.edits import NEVER

    kept.check_for_edits = lambda: NEVER


def _may_change(one: Input, found: Findings) -> bool:
    """What is installed, the hardware and the hash seed stay as they are in a process."""
    if one[:2] == (ANSWER, "hash"):
        return False
    if one.kind == PROGRAM:  # the project may put its own on the PATH
        return found.has_project_code
    if one.kind in PATHS:
        return one.origin == Origin.PROJECT
    return one.kind in (VARIABLE, VARIABLES, SEARCH_PATH, ANSWER, PLACE)


_keyed = Memory(lambda arguments: None)


def call_keyed(key: object, recipe: Recipe, op: str | None) -> Any:
    """`compile_and_cache`. Its function is often a new closure each time."""
    function: Any = recipe.function
    family, arguments = family_of(function), Arguments({"key": key})
    with Frame(op or op_of(family), "", text=arguments.text) as frame, _room(frame):
        identity = (_identity(function), recipe.shortcut, id(recipe.codec))
        call = Call(frame, family, recipe, identity, arguments, function)
        result = call.through(_keyed.kept)
    return modes.for_caller(result)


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


def replay(request: Mapping[str, Any], _is_retargeted: bool) -> None:
    """Makes the call that `Function.request` described."""
    from kernelcache._inputs import places
    from kernelcache._model.decoding import decode

    cached, wrapper = getattr(places.find(request), "_kernelcache_cached", (None, None))
    if cached is None or wrapper is None:
        raise Unencodable(f"{request['function']} is not a cached function")
    cached.memory.clear()  # or a worker would hold every kernel that it has made
    wrapper(*decode(request["args"]), **decode(request["kwargs"]))
