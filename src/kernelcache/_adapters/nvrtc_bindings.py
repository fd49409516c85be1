"""Callers of cuda.bindings.nvrtc. After a hit, we answer for the program, which is not compiled."""

from __future__ import annotations

import ctypes
import functools
import os
from typing import Any

from kernelcache._adapters.native import nvrtc
from kernelcache.adapter import rebind, require, wrap

NAME = "nvrtc"
_OUTPUTS = ("PTX", "CUBIN", "LTOIR", "OptiXIR", "TileIR")
_LOG = "ProgramLog"

# By handle, until it is destroyed.
_programs: dict[int, nvrtc.Program] = {}
_loaded: dict[int, nvrtc.Result] = {}


class _Failed(Exception):
    pass


def check(library: Any) -> None:
    for name in ("CreateProgram", "CompileProgram", "DestroyProgram", "GetLoweredName"):
        require(library, f"nvrtc{name}")


def install(library: Any) -> None:
    hooks: dict[str, Any] = {
        "CreateProgram": _create,
        "AddNameExpression": _add_expression,
        "CompileProgram": _compile,
        "GetLoweredName": _lowered,
        "DestroyProgram": _destroy,
    }
    for kind in (*_OUTPUTS, _LOG):
        hooks[f"Get{kind}Size"] = functools.partial(_size, kind=kind)
        hooks[f"Get{kind}"] = functools.partial(_copy, kind=kind)
    replaced = {}
    for name, hook in hooks.items():
        if hasattr(library, f"nvrtc{name}"):
            original = require(library, f"nvrtc{name}")
            wrap(library, f"nvrtc{name}", functools.partial(hook, library))
            replaced[original] = getattr(library, f"nvrtc{name}")
    rebind(replaced)


def _text(data: bytes) -> str:
    """As C reads it."""
    return os.fsdecode(bytes(data or b"").partition(b"\0")[0])


def _handle(prog: Any) -> int:
    return int(prog or 0)


def _create(
    _: Any, original: Any, src: bytes, name: bytes, numHeaders: int, headers: Any, includeNames: Any
) -> Any:
    status, prog = returned = original(src, name, numHeaders, headers, includeNames)
    if not int(status):
        pairs = list(zip(includeNames or (), headers or (), strict=False))[:numHeaders]
        given = {_text(name): _text(text) for name, text in reversed(pairs)}
        _programs[int(prog)] = nvrtc.Program(_text(src), (), _text(name), given)
        _loaded.pop(int(prog), None)
    return returned


def _add_expression(_: Any, original: Any, prog: Any, name_expression: bytes) -> Any:
    returned = original(prog, name_expression)
    if not int(returned[0]) and (program := _programs.get(_handle(prog))):
        expressions = (*program.expressions, _text(name_expression))
        _programs[int(prog)] = program._replace(expressions=expressions)
    return returned


def _compile(library: Any, original: Any, prog: Any, numOptions: int, options: Any) -> Any:
    program, words = _programs.get(_handle(prog)), list(options or ())
    _loaded.pop(_handle(prog), None)
    is_valid = numOptions <= len(words) and all(isinstance(word, bytes) for word in words)
    if program is None or not is_valid or not nvrtc.is_wanted(NAME):
        return original(prog, numOptions, options)
    compiled = []

    def run() -> nvrtc.Result:
        compiled.append(original(prog, numOptions, options))
        if int(compiled[0][0]):
            raise _Failed(compiled[0][0].name)
        outputs = {k: data for k in _OUTPUTS if (data := _read(library, prog, k)) is not None}
        names = {
            expression: _text(library.nvrtcGetLoweredName(prog, os.fsencode(expression))[1])
            for expression in program.expressions
        }
        return nvrtc.Result(outputs, names, _text(_read(library, prog, _LOG) or b""))

    try:
        given = program._replace(options=list(map(_text, words[:numOptions])))
        result = nvrtc.compile(NAME, given, run, {})
    except _Failed:
        return compiled[0]
    if not compiled:
        _loaded[int(prog)] = result
    return (library.nvrtcResult.NVRTC_SUCCESS,)


def _read(library: Any, prog: Any, kind: str) -> bytes | None:
    try:
        status, size = getattr(library, f"nvrtcGet{kind}Size")(prog)
    except Exception:  # this NVRTC, or these bindings, are older than that output
        return None
    data = bytearray(size or 0)
    if int(status) or (size and int(getattr(library, f"nvrtcGet{kind}")(prog, data)[0])):
        return None
    return bytes(data)


def _output(prog: Any, kind: str) -> bytes | None:
    result = _loaded.get(_handle(prog))
    if result is None:
        return None
    return os.fsencode(result.log) + b"\0" if kind == _LOG else result.outputs.get(kind)


def _size(library: Any, original: Any, prog: Any, *, kind: str) -> Any:
    data = _output(prog, kind)
    return original(prog) if data is None else (library.nvrtcResult.NVRTC_SUCCESS, len(data))


def _copy(library: Any, original: Any, prog: Any, *args: Any, kind: str, **kwargs: Any) -> Any:
    data, buffers = _output(prog, kind), [*args, *kwargs.values()]
    if data is None or len(buffers) != 1 or not isinstance(buffers[0], bytes | bytearray):
        return original(prog, *args, **kwargs)
    data = data[: len(buffers[0])]
    if isinstance(buffers[0], bytearray):
        buffers[0][: len(data)] = data
    else:  # callers pass `b" " * size`, and NVRTC writes into it
        ctypes.memmove(ctypes.c_char_p(buffers[0]), data, len(data))
    return (library.nvrtcResult.NVRTC_SUCCESS,)


def _lowered(library: Any, original: Any, prog: Any, name_expression: bytes) -> Any:
    result = _loaded.get(_handle(prog))
    if result is None:
        return original(prog, name_expression)
    if (name := result.lowered.get(_text(name_expression))) is None:
        return (library.nvrtcResult.NVRTC_ERROR_NAME_EXPRESSION_NOT_VALID, None)
    return (library.nvrtcResult.NVRTC_SUCCESS, os.fsencode(name))


def _destroy(_: Any, original: Any, prog: Any) -> Any:
    _programs.pop(_handle(prog), None)
    _loaded.pop(_handle(prog), None)
    return original(prog)
