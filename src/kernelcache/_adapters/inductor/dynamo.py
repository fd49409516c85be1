"""The hook in Dynamo's compiler. It names each frame, and reports the time of its trace."""

from __future__ import annotations

import functools
import inspect
import re
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch

from kernelcache.adapter import CompileForbidden, SplitLookup, is_on, require, wrap

_MODULE = "torch._dynamo.convert_frame"
# By Dynamo's number for a frame, which a backward pass still has when it compiles much later.
_names: dict[int | None, str] = {}
# The dynamo adapter sets this. It gets the lookup, the arguments by name, and the trace to run.
shortcut: Callable[..., Any] | None = None


def check() -> None:
    require(sys.modules[_MODULE], "_compile", ("code", "locals", "compile_id"))


def install() -> None:
    wrap(sys.modules[_MODULE], "_compile", _trace, binds=True)


def function_name() -> str:
    """Of the function that is being compiled."""
    compile_id = torch._guards.CompileContext.current_compile_id()
    return _names.get(getattr(compile_id, "frame_id", None), "graph")


def is_in_a_bucket() -> bool:
    """Whether DDP compiles one part of a graph. It needs fake results, which only a trace has."""
    return bool(getattr(torch._guards.TracingContext.try_get(), "fakify_first_call", False))


def forbidden_in(error: BaseException) -> CompileForbidden | None:
    """torch wraps what its back end raises, but a caller of `no_compile` catches our class."""
    inner: Any = error
    while inner is not None and not isinstance(inner, CompileForbidden):
        inner = getattr(inner, "inner_exception", None)
    return inner


def _name(code: CodeType, variables: dict[str, Any]) -> str:
    # Without the line, so that the graph after a break keeps its name when the code moves.
    name = re.sub(r"torch_dynamo_resume_in_(.*?)(_at_\d+)+$", r"\1 after a break", code.co_name)
    # A model's frame is often that of a decorator, whose own name says nothing.
    for module in map(variables.get, (*code.co_varnames[: min(code.co_argcount, 1)], "fn")):
        if issubclass(type(module), torch.nn.Module):
            return f"{type(module).__name__}.{'forward' if name in ('wrapper', 'inner') else name}"
    return name


def _trace(
    original: Any, code: CodeType, scope: Any, variables: Any, *args: Any, **more: Any
) -> Any:
    if not is_on("inductor"):
        return original(code, scope, variables, *args, **more)
    name = _names[more["compile_id"].frame_id] = _name(code, variables)
    # An error here may only mean that Dynamo runs the frame as it is, so it is no event of ours.
    with SplitLookup(f"tracing of {name}", "dynamo") as lookup:
        run = functools.partial(original, code, scope, variables, *args, **more)
        try:
            if shortcut is not None and is_on("dynamo"):
                return shortcut(lookup, inspect.signature(original).bind(*run.args, **more), run)
            lookup.tracing()
            return run()
        except Exception as raised:
            error = forbidden_in(raised) or raised
    try:
        raise error
    finally:
        del error
