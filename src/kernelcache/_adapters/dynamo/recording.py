"""Looks on while Dynamo traces a frame, and notes all that it reads and makes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import itertools
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from torch._dynamo import guards, output_graph, resume_execution, symbolic_convert, utils, variables
from torch._dynamo.variables import builder

from kernelcache._adapters.dynamo import graphs, known, set_order
from kernelcache._adapters.dynamo.describer import PLAIN, name_of, realized
from kernelcache._adapters.dynamo.running import Running
from kernelcache._adapters.inductor.beyond_key.owners import home
from kernelcache.adapter import Inputs, Uncacheable, cause, rebind, require, wrap


class Read(NamedTuple):
    source: Any
    value: Any
    # Whether the trace holds the value itself, and not an input that stands for it.
    is_constant: bool


class GuardSources(NamedTuple):
    """What Dynamo builds a frame's guards from. A guard is its type, source and options."""

    each: list[tuple[str, Any, dict[str, Any]]]
    sizes: dict[Any, Any]
    key_order: list[Any]
    of_autograd: list[Any]
    shapes: Any
    builtins_name: str


class Recording:
    """Of all of Dynamo's attempts at one frame: the failed ones decide where its graph breaks."""

    def __init__(self) -> None:
        self.refusal = ""
        self.running = Running()
        self.earlier_attention_order = graphs.attention_order()
        self.earlier_modules = set(sys.modules)
        self.reads: list[Read] = []
        self.without_source: dict[int, Any] = {}
        # By id, all objects of the user's that Dynamo looked into, however it came by them.
        self.objects: dict[int, Any] = {}
        self.words: set[Any] = set()
        # By id, the sets that it read, and those among the constants of its code.
        self.sets: dict[int, Any] = {}
        # Those of `known.UNSAFE_BUILTINS` that any code used.
        self.unsafe: set[str] = set()
        # Dynamo's classes that it made objects of, and that `known.MADE` lacks.
        self.unknown: set[str] = set()
        # Each function's code and globals.
        self.inlined: dict[tuple[int, int], tuple[CodeType, dict[str, Any]]] = {}
        # A function's source, the function, and the arguments that Dynamo called it with.
        self.questions: list[tuple[Any, Any, tuple[Any, Any]]] = []
        # A module's source, the module, and a name that Dynamo looked for in it.
        self.lookups: dict[tuple[int, str], tuple[Any, Any, str]] = {}
        self.installed: dict[str, Any] = {}
        self.imports: dict[str, str] = {}
        # By the id of the code that goes on after a graph break: the arguments that make it.
        self.resumes: dict[int, tuple[CodeType, tuple[Any, ...]]] = {}
        self.graphs: dict[str, graphs.Compiled] = {}
        self.inputs = Inputs()
        self.shapes: Any = None
        self.guards: GuardSources | None = None

    def refuse(self, why: str) -> None:
        self.refusal = self.refusal or why

    @contextlib.contextmanager
    def active(self, top: FrameType) -> Iterator[None]:
        _thread.recording = self
        try:
            with self.running.watched(top):
                yield
        finally:
            _thread.recording = None
        if self.running.found:
            self.refuse(f"Dynamo ran {self.running.found}, and what that read is unknown")
        if self.unknown:
            self.refuse(f"its trace needs Dynamo's {min(self.unknown)}")


class _Thread(threading.local):
    recording: Recording | None = None


_thread = _Thread()


def current() -> Recording | None:
    return _thread.recording


def _after(look: Callable[..., None]) -> Callable[..., Any]:
    """A hook that calls `look(recording, result, *arguments)`. Its errors only cost the entry."""

    def hook(original: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if (recording := _thread.recording) is not None:
            try:
                look(recording, result, *args, **kwargs)
            except Uncacheable as error:
                recording.refuse(str(error))
            except Exception as error:
                recording.refuse(f"its trace could not be followed ({cause(error)})")
        return result

    return hook


def _unwatched(original: Any, *args: Any, **kwargs: Any) -> Any:
    """For the steps whose outside code counts with the graph's own entry."""
    if (recording := _thread.recording) is None:
        return original(*args, **kwargs)
    with recording.running.paused():
        return original(*args, **kwargs)


def _check_variable(recording: Recording, variable: Any, value: Any) -> None:
    kind = type(realized(variable)).__name__
    is_current_stream = type(getattr(variable, "source", None)).__name__ == "CurrentStreamSource"
    if kind not in known.VARIABLES and not is_current_stream and value is not dataclasses.fields:
        what = getattr(value, "__qualname__", None) if callable(value) else None
        recording.refuse(f"it uses {what or 'a ' + type(value).__qualname__} (Dynamo's {kind})")
    if issubclass(type(value), set | frozenset):
        recording.sets[id(value)] = value
    if home(value).startswith("optree"):  # Dynamo asks its registry with no guard
        recording.refuse("it uses optree")
    if any(value is unsafe for unsafe in known.UNSAFE_BUILTINS):
        recording.unsafe.add(value.__name__)
        if getattr(variable.source, "index", None) != value.__name__:  # it is under another name
            recording.refuse(f"it calls {value.__name__}()")


def _read(original: Any, maker: Any, value: Any) -> Any:
    if (recording := _thread.recording) is None:
        return original(maker, value)
    # The order is that of the trace, so a later place is only asked if the earlier facts hold.
    index, source = len(recording.reads), maker.source
    recording.reads.append(Read(source, value, False))
    variable = original(maker, value)
    if type(realized(variable)).__name__ in known.CONSTANTS:
        recording.reads[index] = Read(source, value, True)
    _check_variable(recording, variable, value)
    return variable


def _without_source(recording: Recording, variable: Any, tx: Any, value: Any) -> None:
    if type(value) not in PLAIN and not issubclass(type(value), variables.VariableTracker):
        recording.without_source[id(value)] = value
        _check_variable(recording, variable, value)


def _made(original: Any, variable: Any, *args: Any, **kwargs: Any) -> None:
    original(variable, *args, **kwargs)
    if (kind := type(variable).__name__) not in known.MADE and _thread.recording is not None:
        _thread.recording.unknown.add(kind)


def _error(recording: Recording, _: None, variable: Any, *args: Any, **kwargs: Any) -> None:
    if (kind := variable.exc_type).__module__ == "builtins" and kind not in known.ERRORS:
        recording.refuse(f"it meets a {kind.__name__}, whose cause is unknown")


def _looked_up(original: Any, variable: Any, tx: Any, name: str) -> Any:
    """Dynamo does not guard whether a module has a name."""
    if (recording := _thread.recording) is not None:
        recording.lookups[id(variable.value), name] = variable.source, variable.value, name
    return original(variable, tx, name)


def _polyfilled(
    recording: Recording, _: Any, variable: Any, tx: Any, *args: Any, **kwargs: Any
) -> None:
    if variable.fn is sys.getrecursionlimit:
        # `inspect.unwrap` only stops a loop with it, and Inductor raises it in a compile.
        if tx.f_globals is not vars(inspect):
            recording.questions.append((variable.source, variable.fn, ((), ())))
    elif variable.can_constant_fold_through() and variable.fn.__name__ not in known.FOLDED:
        recording.refuse(f"Dynamo answered a call of {name_of(variable.fn)} with no guard")


def _step(original: Any, tx: Any) -> Any:
    recording, at = _thread.recording, tx.instruction_pointer
    if recording is None or at is None or set_order.BLIND.fullmatch(tx.instructions[at].opname):
        return original(tx)
    recording.sets.update((id(one), one) for one in tx.f_code.co_consts if type(one) is frozenset)
    look = functools.partial(_note_step, name=tx.instructions[at].opname, before=list(tx.stack))
    return _after(look)(original, tx)


def _note_step(recording: Recording, _: Any, tx: Any, *, name: str, before: list[Any]) -> None:
    kept = len(list(itertools.takewhile(bool, map(operator.is_, before, tx.stack))))
    real = list(recording.sets.values())
    if real and set_order.is_exposed(before[kept:], name.startswith("CALL"), real):
        recording.refuse("it goes through a set, whose order differs between processes (sort it)")


def _constant(original: Any, variable: Any, value: Any, **options: Any) -> None:
    original(variable, value, **options)
    if (recording := _thread.recording) is not None and type(value) in (str, bytes):
        recording.words.add(value)


def _inlined(recording: Recording, _: None, tx: Any, *args: Any, **kwargs: Any) -> None:
    recording.inlined[id(tx.f_code), id(tx.f_globals)] = tx.f_code, tx.f_globals
    if type(function := vars(tx.funcvar).get("fn")) is FunctionType:
        recording.without_source[id(function)] = function


def _object(recording: Recording, _: None, variable: Any, value: Any, **options: Any) -> None:
    recording.objects[id(value)] = value


def _class(recording: Recording, _: None, variable: Any, value: Any, **options: Any) -> None:
    recording.without_source[id(value)] = value


def _imported(recording: Recording, source: Any, tx: Any, name: str) -> None:
    recording.imports[source.global_name] = name


def _installed(recording: Recording, _: None, graph: Any, name: str, value: Any) -> None:
    recording.installed[name] = value


def _resumed(recording: Recording, code: CodeType, *arguments: Any) -> None:
    recording.resumes[id(code)] = code, arguments


def _called(original: Any, variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """For a function that Dynamo does not inline. It goes into the graph, or Dynamo answers."""
    if _thread.recording is None:
        return original(variable, tx, args, kwargs)
    size = len(tx.output.graph.nodes)
    look = functools.partial(_note_call, size=size)
    return _after(look)(original, variable, tx, args, kwargs)


def _is_answer(result: Any) -> bool:
    if type(result) in (variables.TupleVariable, variables.ListVariable):
        return bool(result.items) and all(_is_answer(realized(one)) for one in result.items)
    return type(result) is variables.ConstantVariable and result.value is not None


def _note_call(
    recording: Recording, result: Any, variable: Any, tx: Any, args: Any, kwargs: Any, *, size: int
) -> None:
    function, result = variable.value, realized(result)
    if len(tx.output.graph.nodes) > size and not _is_answer(result):
        return
    name, module = getattr(function, "__name__", ""), str(getattr(function, "__module__", ""))
    is_torchs = module.partition(".")[0] in ("torch", "None")
    if module in known.PURE_MODULES or (is_torchs and name in known.ANSWERED):
        return
    if type(variable) is variables.TorchInGraphFunctionVariable and variable.is_tensor_method():
        return  # as `x.dim()`, which the tensor's fact covers
    given = [realized(one) for one in (*args, *kwargs.values())]
    are_constants = all(type(one) is variables.ConstantVariable for one in given)
    if is_torchs and are_constants and known.GETTER.fullmatch(name):
        values = tuple(one.value for one in given)
        arguments = values[: len(args)], tuple(zip(kwargs, values[len(args) :], strict=True))
        recording.questions.append((variable.source, function, arguments))
    else:
        recording.refuse(f"Dynamo answered a call of {name_of(function)} with no guard")


def _backend(original: Any, graph: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    if (recording := _thread.recording) is None:
        return original(graph, module, *args, **kwargs)
    with recording.running.paused():
        recording.refuse(graphs.why_not_stored(module, recording.inputs))
        if recording.refusal:
            return original(graph, module, *args, **kwargs)
        with graphs.tickets() as tickets:
            look = functools.partial(_note_graph, tickets=tickets)
            return _after(look)(original, graph, module, *args, **kwargs)


def _note_graph(
    recording: Recording, result: Any, graph: Any, module: Any, *args: Any, tickets: Any, **_: Any
) -> None:
    recording.graphs[module.meta["backend_id"]] = graphs.compiled(tickets, result)


def _shape_guards(original: Any, maker: Any, guard: Any) -> None:
    """torch keeps their code only for guards that it is to save."""
    if (recording := _thread.recording) is None:
        original(maker, guard)
        return
    earlier, maker.save_guards = maker.save_guards, True
    try:
        original(maker, guard)
    finally:
        maker.save_guards = earlier
    recording.shapes = maker.check_fn_manager.shape_code_parts


def _guarded(
    recording: Recording, _: None, manager: Any, code: Any, graph: Any, *args: Any, **kwargs: Any
) -> None:
    """Dynamo clears all of this before it returns."""
    if graph.shape_env.specializations or getattr(graph, "torch_function_subclass_inlined", False):
        recording.refuse("its graph has specializations or a tensor subclass")
    each = []
    for guard in graph.guards:
        options = dict(getattr(guard.create_fn, "keywords", {}))
        options.pop("value", None)  # the object at the source
        name = guard.create_fn_name() + " with arguments" * bool(
            getattr(guard.create_fn, "args", 0)
        )
        each.append((name, guard.originating_source, options))
    sizes = {
        source: {part: guards.convert_to_concrete_values(found[part]) for part in _SHAPE}
        for source, found in graph.input_source_to_sizes_strides.items()
        if all(part in found for part in _SHAPE)
    }
    rest = list(graph.guard_on_key_order), list(graph.aotautograd_guards), recording.shapes
    recording.guards = GuardSources(each, sizes, *rest, graph.name_of_builtins_dict_key_in_fglobals)


def _ran_constant(recording: Recording, *args: Any, **kwargs: Any) -> None:
    recording.refuse("it calls a function that is marked assume_constant_result")


_SHAPE = ("size", "stride")
# torch 2.11 has the first two, and 2.14 the third.
_LOOKUPS = {"var_getattr", "call_obj_hasattr", "tp_getattro_impl"}
_LOOKUPS &= vars(variables.PythonModuleVariable).keys()
_HOOKS: list[tuple[Any, str, Callable[..., Any]]] = [
    (builder, "VariableBuilder.__call__", _read),
    (builder, "SourcelessBuilder.create", _after(_without_source)),
    (variables, "VariableTracker.__init__", _made),
    (variables, "ConstantVariable.__init__", _constant),
    (variables, "ExceptionVariable.__init__", _after(_error)),
    *((variables, f"PythonModuleVariable.{name}", _looked_up) for name in _LOOKUPS or ["getattr"]),
    (variables, "PolyfilledFunctionVariable.call_function", _after(_polyfilled)),
    (variables, "UserDefinedObjectVariable.__init__", _after(_object)),
    (variables, "UserDefinedClassVariable.__init__", _after(_class)),
    (variables, "TorchInGraphFunctionVariable.call_function", _called),
    (variables, "SkipFunctionVariable.call_function", _called),
    (variables, "functions.invoke_and_store_as_constant", _after(_ran_constant)),
    (symbolic_convert, "InliningInstructionTranslator.__init__", _after(_inlined)),
    (symbolic_convert, "InstructionTranslatorBase.step", _step),
    (symbolic_convert, "InstructionTranslatorBase.import_source", _after(_imported)),
    (resume_execution, "ContinueExecutionCache.lookup", _after(_resumed)),
    (output_graph, "OutputGraph.install_global_unsafe", _after(_installed)),
    (output_graph, "OutputGraph.call_user_compiler", _backend),
    (guards, "GuardBuilder.SHAPE_ENV", _shape_guards),
    (guards, "CheckFunctionManager.__init__", _unwatched),
    (guards, "CheckFunctionManager.__init__", _after(_guarded)),
    (utils, "get_fake_value", _unwatched),
]


def check() -> None:
    for module, path, _ in _HOOKS:
        require(module, path)


@functools.cache
def install() -> None:
    """Only a process that traces needs these hooks."""
    fake_value = utils.get_fake_value
    for module, path, hook in _HOOKS:
        *parents, name = path.split(".")
        wrap(functools.reduce(getattr, parents, module), name, hook)
    rebind({fake_value: utils.get_fake_value}, "torch._dynamo.")
    graphs.install()
