"""Caches a ninja build as one entry: the module that it links. A hit runs no ninja."""

from __future__ import annotations

import contextlib
import functools
import os
import shlex
import sys
import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

from kernelcache._adapters.native import build_folder, commands, ninja_file
from kernelcache._host.settings.config import setting
from kernelcache._inputs.files import digests
from kernelcache._inputs.manifest import Manifest
from kernelcache._inputs.programs import compilers
from kernelcache._model.errors import cause
from kernelcache._model.lazy import lazy
from kernelcache._model.patterns import pattern
from kernelcache.adapter import Artifact, Compile, Inputs, Output, Uncacheable, cached, is_on

_MODULE = "module"
_LITERAL = pattern(r"""\\.|'[^']*'|"(?:\\.|[^"\\$`])*\"""")
_FOR_THE_SHELL = pattern(r"[`$*?;|&<>]|^\s*\w+=|\s~")
_USUAL_TOOLKIT = "/usr/local/cuda"

_checks: ContextVar[list[Callable[[], object]] | None] = ContextVar("checks", default=None)


def is_preparing() -> bool:
    return _checks.get() is not None


def preparing(adapter: str) -> Callable[..., Any]:
    """A hook for the function that writes and runs the ninja file."""

    def hook(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with setting(_checks, [] if is_on(adapter) else None):
            return original(*args, **kwargs)

    return hook


def check_on_miss(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A hook for a check of the tools, which a hit does not need."""
    if (checks := _checks.get()) is None:
        return original(*args, **kwargs)
    return checks.append(functools.partial(original, *args, **kwargs))


def find_toolkit(original: Callable[..., str], *below: str) -> str:
    """A hook for a function that raises without a CUDA toolkit. It then raises on a miss only."""
    try:
        return original(*below)
    except (OSError, RuntimeError):
        check_on_miss(original, *below)
        return os.path.join(_USUAL_TOOLKIT, *below)


def build(
    dsl: str,
    folder: str | os.PathLike[str],
    run: Callable[[str], object],
    abi: Mapping[str, object] | None = None,
) -> None:
    """In place of `run(folder)`, which runs ninja on build.ninja there and raises if that fails."""
    cached(_Build(dsl, os.path.realpath(folder), run, abi or {}))


class _Build(Compile[None]):
    def __init__(
        self, dsl: str, folder: str, run: Callable[[str], object], abi: Mapping[str, object]
    ) -> None:
        self.dsl, self._folder, self._run, self._abi = dsl, folder, run, abi
        self._checks = list(_checks.get() or ())
        self.op = os.path.basename(folder)
        with contextlib.suppress(Exception):  # `key` will say why
            self.op = os.path.splitext(os.path.basename(self._file.product))[0]

    @lazy
    def _file(self) -> ninja_file.NinjaFile:
        with open(f"{self._folder}/{build_folder.NINJA_FILE}", "rb") as file:
            return ninja_file.parse(os.fsdecode(file.read()))

    def key(self, inputs: Inputs) -> None:
        cwd = inputs.folder(self._folder)
        self._outputs = [step.output for step in self._file.steps]
        # FlashInfer names an object after its source's folder, so the key numbers them.
        numbered = {
            output + suffix: f"<output{number}>{suffix}"
            for number, output in enumerate(self._outputs)
            for suffix in ("", ".d")
        }
        self._commands: list[commands.Command] = []
        self._sources: dict[str, list[str]] = {}
        for step in self._file.steps:
            if _FOR_THE_SHELL.search(_LITERAL.sub("", step.command)):
                raise Uncacheable(f"a shell decides on the command for {step.output}")
            words = [numbered.get(word, word) for word in shlex.split(step.command)]
            if words[:2] == [sys.executable, "-m"]:  # tvm-ffi embeds cubins, with binutils
                inputs.package(words[2].partition(".")[0])
                words = ["objcopy", *words[2:]]
            self._commands.append(commands.Command(inputs, words, cwd, step.sources))
            sources = [os.path.join(cwd, path) for path in step.sources if path not in numbered]
            self._sources[step.output] = sources
            for path in sources:
                inputs.file(path)
        commands.add_words(inputs, [command.words() for command in self._commands])
        commands.add_host(inputs)
        inputs.values({**self._abi, "product": self._outputs.index(self._file.product)})
        self._places = inputs.places

    def build(self, out: Output, inputs: Inputs) -> None:
        for check in self._checks:
            check()
        with contextlib.ExitStack() as stack:
            try:
                folder = self._prepare(stack) if out.is_wanted else None
            except OSError as error:
                folder = None
                out.discard(f"its build folder cannot be prepared ({cause(error)})")
            if folder is None:
                self._run(self._folder)
                return
            self._build_in(folder, inputs)
            product, is_own = self._file.product, folder == self._folder
            made = os.path.join(folder, product if is_own else os.path.basename(product))
            with open(made, "rb") as file:
                out.add(_MODULE, module := file.read())
            if not is_own:
                build_folder.place(self._folder, product, module)

    def _prepare(self, stack: contextlib.ExitStack) -> str:
        """The folder to build in."""
        self._digests = {
            output: digests.of_listing(digests.listing_of(paths))
            for output, paths in self._sources.items()
        }
        if build_folder.is_busy(self._folder):
            return stack.enter_context(build_folder.stand_in(self._folder, self._outputs))
        build_folder.drop_stale(self._folder, self._digests)
        return self._folder

    def _build_in(self, folder: str, inputs: Inputs) -> None:
        started, sources = time.time_ns(), [p for paths in self._sources.values() for p in paths]
        try:
            commands.while_scanning(inputs, self._commands, lambda: self._run(folder))
        finally:  # after a failure too, so that the objects that did compile are kept
            try:
                reported = build_folder.reported_headers(folder)
                paths = [os.path.join(self._folder, path) for path in reported]
                compilers.add_reported(inputs.manifest, paths, self._places)
                commands.refuse_edits(inputs, started, sources)
            except Exception as error:
                inputs.manifest.untracked.append(f"listing its headers raised {cause(error)}")
            if folder == self._folder and not inputs.manifest.untracked:
                build_folder.note_build(folder, self._digests, _without(inputs.manifest, sources))

    def load(self, artifact: Artifact) -> None:
        build_folder.place(self._folder, self._file.product, artifact[_MODULE])


def _without(read: Manifest, sources: list[str]) -> Manifest:
    rest, paths = Manifest(), set(map(os.path.normpath, sources))
    rest.inputs = {
        name: one for name, one in read.inputs.items() if os.path.normpath(one.subject) not in paths
    }
    return rest
