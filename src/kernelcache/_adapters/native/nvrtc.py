"""Caches one NVRTC compile: its outputs, its lowered names and its log."""

from __future__ import annotations

import functools
import glob
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from kernelcache._adapters.native import answers, commands
from kernelcache._host.settings.config import settings
from kernelcache._inputs import files
from kernelcache._inputs.absent import TOOLCHAIN_FILE
from kernelcache._inputs.files import digests
from kernelcache._inputs.kinds import FILE
from kernelcache._inputs.manifest import Input, Manifest, report
from kernelcache._inputs.programs import compilers, flags, headers
from kernelcache._model.key import digest, to_json
from kernelcache._model.patterns import pattern
from kernelcache.adapter import (
    Artifact,
    Compile,
    Inputs,
    Output,
    Uncacheable,
    cached,
    enclosing,
    is_on,
)

_LOG = "log"
_KEEP_THEIR_OWN = ("tilelang", "cuda_core")
_KERNEL = pattern(r"__global__\s+void\s+(?:__launch_bounds__\s*\([^)]*\)\s*)?(\w+)")
# These write files, or read some that no search finds.
_SIDE_EFFECTS = pattern(r"--?(create-pch|use-pch|time\b|fdevice-time-trace|keep)")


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
    paths = [path for path in files.mapped() if "/libnvrtc.so" in path]
    if not paths or not all(map(os.path.exists, paths)):
        raise Uncacheable("the file of the loaded NVRTC is not found")
    for folder in set(map(os.path.dirname, paths)):
        paths += glob.glob(f"{glob.escape(folder)}/libnvrtc-builtins.so*")
    return digest("".join(sorted({digests.of_file(os.path.realpath(p)) for p in paths})))[:32]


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
        commands.add_words(inputs, [flags.with_folders(options, lambda _: "<folder>")])
        self._found = _headers_of(self.dsl, program)
        inputs.values({**self._found.parts, **self._settings, "compiler nvrtc": self._compiler()})
        inputs.manifest.untracked += self._found.read.untracked
        report(self._found.read)

    def build(self, out: Output, inputs: Inputs) -> Result:
        result = self._run()
        if out.is_wanted:
            for name, data in result.outputs.items():
                out.add(name, data)
            out.add(_LOG, result.log.encode(errors="surrogateescape"))
            out.meta["lowered"] = dict(result.lowered)
            if changes := _changes(self._found.read):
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
    read: Manifest
    editable: Manifest


# CuPy's kernels share a few sets of 2,000 headers. Checking those for each kernel would cost as
# much as a restart, so the installed ones are checked once for a hit, and again before storing.
_found: dict[object, _Found] = {}


def _changes(read: Manifest) -> object:
    """It compares content only once a file's state has changed."""
    paths = [one.subject for one in read.inputs.values()]
    return files.while_unchanged(read, lambda: (read.changes(), paths))


def _is_editable(one: Input) -> bool:
    return not one.label.startswith(TOOLCHAIN_FILE) and not headers.is_installed(one.subject)


def _headers_of(dsl: str, program: Program) -> _Found:
    question = _Headers(dsl, program)
    identity = (question.includes, *program.options, question.beside, os.getcwd(), settings())
    found = _found.get(identity)
    if found is None or found.editable.changes():
        parts, read = question.ask()
        editable = Manifest()
        editable.inputs = {name: one for name, one in read.inputs.items() if _is_editable(one)}
        found = _found[identity] = _Found(parts, read, editable)
    return found


class _Headers(answers.Question):
    op = "headers"

    def __init__(self, dsl: str, program: Program) -> None:
        self.dsl, self._options = dsl, program.options
        self.beside = os.path.dirname(program.name)
        self._parsed = [headers.includes_in(t) for t in (program.source, *program.headers.values())]
        self.includes = to_json(self._parsed)

    def key(self, inputs: Inputs) -> None:
        self._cwd, self._beside = inputs.folder(""), inputs.folder(self.beside)
        self._words = flags.with_folders(self._options, inputs.folder)
        inputs.value("includes", digest(self.includes)[:32])
        commands.add_words(inputs, [self._words])

    def find(self, inputs: Inputs) -> dict[str, str]:
        search = compilers.add_run(inputs.manifest, (), self._words, self._cwd, {})
        for includes in self._parsed:
            search.add_includes(includes, self._beside)
        listed = [one for one in inputs.manifest.inputs.values() if one.kind == FILE and one.state]
        parts: dict[str, str] = {}
        for one in listed:
            label = one.label if _is_editable(one) else "installed headers"
            parts[label] = digest(f"{parts.get(label)} {one.label} {one.state}")[:32]
        return parts
