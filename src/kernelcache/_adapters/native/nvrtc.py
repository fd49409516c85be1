"""Caches one NVRTC compile: its outputs, its lowered names and its log."""

from __future__ import annotations

import functools
import glob
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from kernelcache._adapters.below import PatchesBelow
from kernelcache._adapters.native import answers
from kernelcache.adapter import (
    Artifact,
    Compile,
    Inputs,
    Origin,
    Output,
    Uncacheable,
    cached,
    digest,
    enclosing,
    is_on,
    settings,
)

_LOG = "log"
_KEEP_THEIR_OWN = ("tilelang", "cuda_core")
_KERNEL = re.compile(r"__global__\s+void\s+(?:__launch_bounds__\s*\([^)]*\)\s*)?(\w+)")
# These write files, or read some that no search finds.
_SIDE_EFFECTS = re.compile(r"--?(create-pch|use-pch|time\b|fdevice-time-trace|keep)")


class Program(NamedTuple):
    source: str
    options: Sequence[str]
    # Its folder is searched for headers.
    name: str = ""
    # Headers that are given as text, by name.
    headers: Mapping[str, str] = {}
    expressions: Sequence[str] = ()
    # Its name in events, if not that of its first kernel.
    op: str = ""
    # The function that starts NVRTC, if that is in Python and so can be patched.
    caller: object = None


class Result(NamedTuple):
    """`outputs` go by names such as "cubin" and "ptx"."""

    outputs: Mapping[str, bytes]
    lowered: Mapping[str, str]
    log: str


def is_wanted(adapter: str) -> bool:
    """False inside another library's compile, whose entry holds the result already."""
    around = enclosing()
    is_inner = around is not None and around.is_compiling and around.dsl in _KEEP_THEIR_OWN
    return is_on(adapter) and not settings().disable and not is_inner


@functools.cache
def loaded() -> str:
    """The identity of the NVRTC in this process. Call it once a program exists."""
    with open("/proc/self/maps", "rb") as maps:
        lines = [os.fsdecode(line) for line in maps if b"/libnvrtc.so" in line]
    paths = [line[line.find("/") : -1] for line in lines]
    if not paths or not all(map(os.path.exists, paths)):
        raise Uncacheable("the file of the loaded NVRTC is not found")
    return identity(paths)


def identity(paths: list[str]) -> str:
    """Of these libraries, with the built-in headers that lie beside them."""
    for folder in set(map(os.path.dirname, paths)):
        paths = paths + glob.glob(f"{glob.escape(folder)}/libnvrtc-builtins.so*")
    return digest(sorted(set(map(Inputs().file, map(os.path.realpath, paths)))))[:32]


def compile(
    dsl: str,
    program: Program,
    run: Callable[[], Result],
    settings: Mapping[str, object],
    compiler: Callable[[], str] = loaded,
) -> Result:
    """In place of `run()`, which raises on a failure. `settings` are its other inputs."""
    return cached(_Program(dsl, program, run, settings, compiler))


class _Program(Compile[Result]):
    def __init__(
        self,
        dsl: str,
        program: Program,
        run: Callable[[], Result],
        settings: Mapping[str, object],
        compiler: Callable[[], str],
    ) -> None:
        self.dsl, self._program, self._run = dsl, program, run
        self._settings, self._compiler = settings, compiler
        self._patches = PatchesBelow(dsl, program.caller)
        kernel = _KERNEL.search(program.source)
        self.op = program.op or (
            kernel[1] if kernel else os.path.basename(program.name) or "program"
        )

    def key(self, inputs: Inputs) -> None:
        program = self._program
        if unseen := next(filter(_SIDE_EFFECTS.match, program.options), None):
            raise Uncacheable(f"the option {unseen} needs a real compile", quiet=True)
        inputs.value("source", digest(program.source)[:32])
        inputs.values({f"file {n}": digest(text)[:32] for n, text in program.headers.items()})
        inputs.value("name", os.path.basename(program.name))
        inputs.value("name expressions", ", ".join(sorted(program.expressions)))
        # NVRTC unpacks its own headers into the folder that this option names.
        options = [re.sub("(?<=--use-bundled-headers)=.*", "", word) for word in program.options]
        inputs.flags(options)
        self._patches.add(inputs)
        self._found = _headers_of(self.dsl, program)
        inputs.values({**self._found.parts, **self._settings, "compiler nvrtc": self._compiler()})
        for why in self._found.read.unknowns():
            inputs.unknown(why)
        self._found.read.report()

    def build(self, out: Output, inputs: Inputs) -> Result:
        with self._patches.running(inputs):
            result = self._run()
        if out.is_wanted:
            for name, data in result.outputs.items():
                out.add(name, data)
            out.add(_LOG, result.log.encode(errors="surrogateescape"))
            out.meta["lowered"] = dict(result.lowered)
            if changes := self._found.read.changes():
                _found.clear()
                out.discard(f"since its key was made, {changes}")
        return result

    def load(self, artifact: Artifact) -> Result:
        outputs = {name: artifact[name] for name in artifact.names()}
        log = outputs.pop(_LOG).decode(errors="surrogateescape")
        return Result(outputs, artifact.meta["lowered"], log)


class _Found(NamedTuple):
    """The headers for some #include lines, and those of them that are no package's."""

    parts: dict[str, str]
    read: Inputs
    editable: Inputs


# CuPy's kernels share a few sets of 2,000 headers. Checking those for each kernel would cost as
# much as a restart, so the installed ones are checked once for a hit, and again before storing.
_found: dict[object, _Found] = {}


def _headers_of(dsl: str, program: Program) -> _Found:
    texts = (program.source, *program.headers.values())
    includes, beside = "\n".join(map(Inputs.includes_of, texts)), os.path.dirname(program.name)
    identity = (includes, *program.options, beside, Inputs().folder(""), settings())
    found = _found.get(identity)
    if found is None or found.editable.changes():
        parts, read = _search(dsl, includes, program.options, beside)
        (editable := Inputs()).include(one for one in read.read() if one.origin == Origin.PROJECT)
        found = _found[identity] = _Found(parts, read, editable)
    return found


def _search(
    dsl: str, includes: str, options: Sequence[str], beside: str
) -> tuple[dict[str, str], Inputs]:
    """The headers as parts of a key, and as inputs."""
    placed: list[Any] = []

    def key(inputs: Inputs) -> None:
        placed[:] = inputs.flags(options), inputs.folder(beside), inputs.folder("")
        inputs.value("includes", digest(includes)[:32])

    def find(inputs: Inputs) -> dict[str, str]:
        inputs.source(includes, *placed)
        parts: dict[str, str] = {}
        for one in filter(lambda one: one.state, inputs.read()):
            label = one.label if one.origin == Origin.PROJECT else "installed headers"
            parts[label] = digest(f"{parts.get(label)} {one.label} {one.state}")[:32]
        return parts

    return answers.ask(dsl, "headers", key, find)
