"""cuda.core's `Program`. It calls NVRTC from Cython and is immutable, so a subclass replaces it."""

from __future__ import annotations

import io
import os
from typing import Any

from kernelcache._adapters.native import nvrtc
from kernelcache.adapter import rebind, require

NAME = "cuda_core"
_FORMATS = ("ptx", "cubin", "ltoir")
# With these, a compile leaves state in the program, or names a temporary file in the code.
_NOT_CACHED = ("pch", "create_pch", "use_pch", "debug")


def check(core: Any) -> None:
    if not hasattr(core, "Program"):  # the experimental one calls cuda.bindings.nvrtc from Python
        return
    require(core, "Program.compile")
    require(core, "ProgramOptions.as_bytes")
    for name in _FORMATS:
        require(core, f"ObjectCode.from_{name}")


def install(core: Any) -> None:
    if (theirs := getattr(core, "Program", None)) is None:
        return

    def __init__(self: Any, code: Any, code_type: Any, options: Any = None) -> None:
        is_cpp = str(getattr(code_type, "value", code_type)).lower() == "c++"
        if is_cpp and (options is None or isinstance(options, dict)):
            options = core.ProgramOptions(**options or {})
        theirs.__init__(self, code, code_type, options)
        self._given = (code, options) if is_cpp else None

    def compile(
        self: Any, target_type: Any, name_expressions: Any = (), logs: Any = None, **more: Any
    ) -> Any:
        kind = str(getattr(target_type, "value", target_type))
        is_plain = self._given and kind in _FORMATS and all(v is None for v in more.values())
        if (
            not (is_plain and nvrtc.is_wanted(NAME))
            or getattr(self, "is_closed", False)
            or any(getattr(self._given[1], name, None) for name in _NOT_CACHED)
        ):
            return theirs.compile(self, target_type, name_expressions, logs, **more)
        names = list(name_expressions or ())
        return _compile(core, self, kind, names, logs, theirs.compile)

    members = {"__init__": __init__, "compile": compile, "__module__": theirs.__module__}
    rebind({theirs: type("Program", (theirs,), members | {"__doc__": theirs.__doc__})})


def _compile(core: Any, self: Any, kind: str, names: list[Any], logs: Any, original: Any) -> Any:
    (source, options), compiled = self._given, []

    def run() -> nvrtc.Result:
        compiled.append(code := original(self, kind, names, log := io.StringIO()))
        lowered = {os.fsdecode(n): os.fsdecode(code.symbol_mapping[n]) for n in names}
        return nvrtc.Result({kind: bytes(code.code)}, lowered, log.getvalue())

    words = list(map(os.fsdecode, options.as_bytes("nvrtc")))
    program = nvrtc.Program(source, words, options.name or "", {}, list(map(os.fsdecode, names)))
    result = nvrtc.compile(NAME, program, run, {"format": kind})
    if logs is not None and result.log:
        logs.write(result.log)
    if compiled:
        return compiled[0]
    mapping = {name: os.fsencode(result.lowered[os.fsdecode(name)]) for name in names}
    make = getattr(core.ObjectCode, f"from_{kind}")
    return make(result.outputs[kind], name=options.name, symbol_mapping=mapping)
