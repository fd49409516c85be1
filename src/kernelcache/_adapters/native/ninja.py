"""Caches a ninja build as one entry: the module that it links. A hit runs no ninja."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shlex
import sys
import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

from kernelcache._adapters.below import PatchesBelow
from kernelcache._adapters.native import build_folder, host_code, ninja_file
from kernelcache.adapter import (
    Artifact,
    Compile,
    Inputs,
    Output,
    Uncacheable,
    cached,
    cause,
    is_on,
    setting,
)

_MODULE = "module"
_LITERAL = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\$`])*\"""")
# Outside quotes, any other character may mean something to the shell.
_PLAIN = re.compile(r"(?!\s*\w+=)(?:[\w @%+=:,./^-]|[^\x00-\x7f]|(?<=\S)[~#])*")
_EMBED = [sys.executable, "-m", "tvm_ffi.utils.embed_cubin"]
# One step may pass these to another. Generated source could include headers that we do not see.
_BINARY = (".o", ".obj", ".a", ".so", ".cubin", ".ptx", ".fatbin", ".bc")
_USUAL_TOOLKIT = "/usr/local/cuda"

_checks: ContextVar[list[Callable[[], object]] | None] = ContextVar("checks", default=None)
_is_building: ContextVar[bool] = ContextVar("is_building", default=False)
is_building = _is_building.get


def is_plain(command: str) -> bool:
    """Whether a shell would only split it into words."""
    return bool(_PLAIN.fullmatch(_LITERAL.sub("x", command)))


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
    patches: PatchesBelow,
    abi: Mapping[str, object] | None = None,
) -> None:
    """In place of `run(folder)`, which runs ninja on build.ninja there and raises if that fails."""
    with setting(_is_building, True):
        cached(Build(dsl, os.path.realpath(folder), run, patches, abi or {}))


class Build(Compile[None]):
    """`parsed` is by default the folder's build.ninja."""

    def __init__(
        self,
        dsl: str,
        folder: str,
        run: Callable[[str], object],
        patches: PatchesBelow,
        abi: Mapping[str, object],
        parsed: ninja_file.NinjaFile | None = None,
    ) -> None:
        self.dsl, self._folder, self._run, self._abi = dsl, folder, run, abi
        self._checks, self._ninja, self._patches = list(_checks.get() or ()), ["ninja"], patches
        self._env: Mapping[str, str] | None = None
        self._unreadable, self.op = "", os.path.basename(folder)
        try:
            self._file = parsed or ninja_file.read(folder, build_folder.NINJA_FILE)
            if not parsed and len(self._file.products) != 1:
                raise Uncacheable("its ninja file does not build exactly one file")
        except (OSError, Uncacheable) as error:
            self._unreadable = str(error)
        else:
            self.op = os.path.splitext(os.path.basename(self._file.products[0]))[0]
            self._outputs = [step.output for step in self._file.steps]

    def key(self, inputs: Inputs) -> None:
        if self._unreadable:
            raise Uncacheable(self._unreadable)
        # FlashInfer names an object after its source's folder, so the key numbers them.
        numbered = {
            output + suffix: f"<output{number}>{suffix}"
            for number, output in enumerate(self._outputs)
            for suffix in ("", ".d")
        }
        self._sources: dict[str, list[str]] = {}
        for step in self._file.steps:
            if not is_plain(step.command):
                raise Uncacheable(f"a shell decides on the command for {step.output}")
            for path in step.sources:
                if path in numbered and not path.endswith(_BINARY):
                    raise Uncacheable(f"it generates {path} for another step")
            words = [numbered.get(word, word) for word in shlex.split(step.command)]
            if words[:3] == _EMBED:  # it reads the files that it is given, with binutils
                inputs.package("tvm_ffi")
                words = ["objcopy", *words[2:]]
            sources = [path for path in step.sources if path not in numbered]
            inputs.command(words, self._folder, sources, self._env)
            self._sources[step.output] = [os.path.join(self._folder, path) for path in sources]
        host_code.add_host(inputs)
        inputs.values({**self._abi, "products": [*map(self._outputs.index, self._file.products)]})
        self._key, self._patched = inputs, self._patches.add(inputs)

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
                inputs.unknown(f"it builds {self.op} with ninja, uncached")
                inputs.report()  # a cached function around it cannot know what the build reads
                self._run(self._folder)
            else:
                self._build_in(folder, inputs)
                self._hand_over(out, folder)

    def _prepare(self, stack: contextlib.ExitStack) -> str:
        self._digests = {
            output: " ".join(map(Inputs().file, paths)) + self._patched
            for output, paths in self._sources.items()
        }
        if (folder := self._folder_to_build_in(stack)) == self._folder:
            build_folder.drop_stale(folder, self._digests)
        return folder

    def _folder_to_build_in(self, stack: contextlib.ExitStack) -> str:
        if build_folder.is_busy(self._folder):
            return stack.enter_context(build_folder.stand_in(self._folder, self._outputs))
        return self._folder

    def _build_in(self, folder: str, inputs: Inputs) -> None:
        try:
            with inputs.running(self._key) as reported:
                try:
                    with self._patches.running(inputs):
                        self._run(folder)
                finally:  # after a failure too, so that the objects that did compile are kept
                    self._ended = time.time_ns()
                    self._list_headers(folder, reported, inputs)
        finally:
            if folder == self._folder and not inputs.unknowns():
                sources = {os.path.normpath(p) for paths in self._sources.values() for p in paths}
                rest = Inputs()
                rest.include(o for o in inputs.read() if os.path.normpath(o.subject) not in sources)
                build_folder.note_build(folder, self._digests, rest)

    def _list_headers(self, folder: str, reported: Any, inputs: Inputs) -> None:
        """ninja either moves a depfile into its own log, or leaves it."""
        try:
            reported.headers.extend(build_folder.reported_headers(self._ninja, folder))
        except Exception as error:
            inputs.unknown(f"listing its headers raised {cause(error)}")
        depfiles = (os.path.join(folder, step.depfile) for step in self._file.steps)
        reported.depfiles.extend(filter(os.path.isfile, depfiles))

    def _hand_over(self, out: Output, folder: str) -> None:
        product, is_own = self._file.products[0], folder == self._folder
        with open(
            os.path.join(folder, product if is_own else os.path.basename(product)), "rb"
        ) as file:
            out.add(_MODULE, module := file.read())
        if not is_own:
            build_folder.place(self._folder, product, module)

    def load(self, artifact: Artifact) -> None:
        build_folder.place(self._folder, self._file.products[0], artifact[_MODULE])
