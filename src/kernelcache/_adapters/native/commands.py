"""Commands of C and CUDA compilers, as inputs that survive a move."""

from __future__ import annotations

import contextvars
import functools
import os
import re
import shutil
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TypeVar

from kernelcache._host import environment
from kernelcache._inputs import files
from kernelcache._inputs.files import executables
from kernelcache._inputs.kinds import FILE
from kernelcache._inputs.programs import compilers, flags
from kernelcache._model.errors import cause
from kernelcache._model.key import digest, to_json
from kernelcache._model.patterns import pattern
from kernelcache.adapter import Inputs

_T = TypeVar("_T")
_ARCHITECTURE = pattern(r"(?<![a-z])(?:(?:sm|compute|lto)_\d+[af]?|gfx[0-9a-f]+)")
_CHOOSES_TARGET = pattern(r"--?(?:gencode|generate-code|(?:gpu-|offload-)?arch|(?:gpu-)?code)")


def _place_of_compiler(words: Sequence[str]) -> int:
    """A launcher, such as ccache or env, comes before it."""
    for index, word in enumerate(words):
        is_launcher = word.endswith(executables.STAND_IN) or "=" in word
        is_host_compiler = words[index - 1] in flags.HOST_COMPILER
        if executables.C_COMPILER.search(word) and not (is_launcher or is_host_compiler):
            return index
    return 0


class Command:
    """One run of a program in `cwd`. Making it adds the program and its folders to the key.

    `paths` are the words that name files. `cwd` is what `Inputs.folder` returned.
    """

    def __init__(
        self, inputs: Inputs, words: Sequence[str], cwd: str, paths: Collection[str] = ()
    ) -> None:
        at = _place_of_compiler(words)
        named = dict.fromkeys([words[0], words[at]])
        names = [os.path.join(cwd, word) if "/" in word else word for word in named]
        self.programs = (
            [names[-1]] if os.path.basename(words[0]) in executables.LAUNCHERS else names
        )
        inputs.program(*self.programs)
        # A compiler takes headers from the folder above its own.
        self._path = os.path.realpath(shutil.which(names[-1]) or names[-1])
        self._home = inputs.folder(os.path.dirname(os.path.dirname(self._path)))
        self._cwd = cwd
        self.arguments = flags.with_folders([*words[1:at], *words[at + 1 :]], inputs.folder, paths)

    def words(self) -> list[str]:
        return [*map(os.path.basename, self.programs), *self.arguments]

    def add_reads(self, inputs: Inputs) -> None:
        """Adds the programs, headers, libraries and variables."""
        inputs.program(*self.programs)
        found, paths = executables.identify(*self.programs), []
        for path in found.compilers or [self._path]:
            home, *below = path.rsplit("/", 2)
            moves = f"{home}/." == self._home and home != "/usr"
            paths.append("/".join([self._home, *below]) if moves else path)
        arguments = [*self.arguments, found.scripts]
        compilers.add_run(inputs.manifest, paths, arguments, self._cwd, environment.snapshot())


def add_words(inputs: Inputs, commands: Iterable[Sequence[str]]) -> None:
    """Each flag is also an input of its own, so that a reason can name it."""
    folders = {place for place in inputs.places if place.endswith("/.")}
    pattern = "|".join(map(re.escape, sorted(folders, key=len, reverse=True))) or "(?!)"
    unplaced = functools.partial(re.compile(f"(?:{pattern})(?![^/,])").sub, "<folder>")
    portable = [list(map(unplaced, command)) for command in commands]
    inputs.value("code of the commands", digest(to_json(portable))[:32])
    targets: set[str] = set()
    given: dict[str, dict[str, None]] = {}
    for word in dict.fromkeys(word for command in portable for word in command):
        name, _, value = word.partition("=")
        if (found := _ARCHITECTURE.findall(word)) and (
            _CHOOSES_TARGET.match(word) or word.startswith(("arch=", *found))
        ):
            targets.update(found)
        elif word.startswith("-") and "<folder>" not in word:
            given.setdefault(f"flag {name}", {})[value or "set"] = None
    inputs.values({name: " ".join(values) for name, values in given.items()})
    if real := [name for name in targets if not name.startswith("compute_")] or targets:
        inputs.value("target", " ".join(sorted(real)))


def add_host(inputs: Inputs) -> None:
    """Host code needs this CPU architecture, and the symbols of this C library."""
    inputs.values({"host": os.uname().machine, "libc": os.confstr("CS_GNU_LIBC_VERSION") or ""})


def while_scanning(inputs: Inputs, scanned: Iterable[Command], run: Callable[[], _T]) -> _T:
    """Adds what the commands read. That takes seconds for torch, so it is done beside `run`."""

    def guarded() -> None:
        try:
            for command in scanned:
                command.add_reads(inputs)
        except Exception as error:
            inputs.manifest.untracked.append(f"finding its headers raised {cause(error)}")

    thread = threading.Thread(target=contextvars.copy_context().run, args=(guarded,), daemon=True)
    try:
        thread.start()
    except RuntimeError:  # no more threads, or the interpreter is shutting down
        guarded()
    try:
        return run()
    finally:
        if thread.is_alive():
            thread.join()


def refuse_edits(inputs: Inputs, since: int, sources: Iterable[str]) -> None:
    """The compiler and the scan may have read different versions of a file that changed."""
    read = [one.subject for one in inputs.manifest.inputs.values() if one.kind == FILE]
    now = time.time_ns()
    for path in (*sources, *read):
        if (state := files.signature(path)) and since <= state.ctime <= now:
            inputs.manifest.untracked.append(f"{os.path.basename(path)} changed during the build")
            return
