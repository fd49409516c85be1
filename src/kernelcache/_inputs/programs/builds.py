"""Commands that an adapter names before they run, as inputs that survive a move."""

from __future__ import annotations

import contextlib
import contextvars
import os
import re
import shlex
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from kernelcache._host import environment
from kernelcache._inputs import files
from kernelcache._inputs.files import executables
from kernelcache._inputs.kinds import FILE
from kernelcache._inputs.manifest import Manifest
from kernelcache._inputs.programs import flags
from kernelcache._model.errors import cause


class Command:
    """One run of a program. `place` marks a folder as one that may move, and `cwd` is marked."""

    def __init__(
        self,
        words: Sequence[str],
        cwd: str,
        sources: Sequence[str],
        env: Mapping[str, str] | None,
        place: Callable[[str], str],
    ) -> None:
        self._env = environment.snapshot() if env is None else env
        at = _index_of_compiler(words)
        if os.path.basename(words[0]) in executables.LAUNCHERS:  # they do not change the output
            words, at = words[at:], 0
        named = dict.fromkeys([words[0], words[at]])
        self.programs = [os.path.join(cwd, word) if "/" in word else word for word in named]
        self.cwd, self.sources = cwd, [os.path.join(cwd, path) for path in sources]
        # A compiler takes headers from the folder above its own.
        path = os.path.realpath(shutil.which(self.programs[-1]) or self.programs[-1])
        self._home = place(os.path.dirname(os.path.dirname(path)))
        self._words = flags.with_folders(words, place, sources)
        self._names = {index: os.path.basename(words[index]) for index in (0, at)}

    def for_key(self) -> list[str]:
        """Its words. The programs count by content, so only their names are kept."""
        return [self._names.get(index, word) for index, word in enumerate(self._words)]

    def own_variables(self) -> dict[str, str]:
        """Those in which it differs from this process. A manifest can check only the others."""
        ours, its = environment.snapshot(), self._env
        differing = {name for name, _ in ours.items() ^ its.items()} if its is not ours else ()
        return {f"variable {name}": repr(its.get(name)) for name in differing}

    def add_reads(self, manifest: Manifest) -> None:
        """Adds the programs, headers, libraries and variables."""
        from kernelcache._inputs.programs.commands import CommandReader  # only a miss needs it

        reader = CommandReader(manifest, self._placed)
        reader.add(self._words, self.cwd, self._env)
        if reader.starts_python or reader.reading_input:
            manifest.unknown_programs.append(self._names[0])

    def _placed(self, compiler: str) -> str:
        home, *below = compiler.rsplit("/", 2)
        moves = f"{home}/." == self._home and home != "/usr"
        return "/".join([self._home, *below]) if moves else compiler


def _index_of_compiler(words: Sequence[str]) -> int:
    """A launcher, such as ccache or env, comes before it."""
    for index, word in enumerate(words):
        is_launcher = word.endswith(executables.STAND_IN) or "=" in word
        is_host_compiler = words[index - 1] in flags.HOST_COMPILER
        if executables.C_COMPILER.search(word) and not (is_launcher or is_host_compiler):
            return index
    return 0


class Reported(NamedTuple):
    """What the compilers say that they read. Paths count from the first command's folder."""

    headers: list[str]
    depfiles: list[str]


@contextlib.contextmanager
def running(
    manifest: Manifest, commands: Sequence[Command], places: Sequence[str]
) -> Iterator[Reported]:
    """Adds what the commands read. That takes seconds for torch, so it is done beside the block."""
    from concurrent.futures import ThreadPoolExecutor

    def add_reads() -> None:
        with _guarded(manifest):
            for command in commands:
                command.add_reads(manifest)

    started, reported = time.time_ns(), Reported([], [])
    try:
        with ThreadPoolExecutor(1) as pool:
            try:
                pool.submit(contextvars.copy_context().run, add_reads)
            except RuntimeError:  # no more threads, or the interpreter is shutting down
                add_reads()
            yield reported
    finally:  # after a failure too, so that ninja may keep the objects that did compile
        with _guarded(manifest):
            _add_reported(manifest, reported, commands[0].cwd if commands else "", places)
            _refuse_edits(manifest, started, [path for one in commands for path in one.sources])
        _refuse_unknown(manifest)


@contextlib.contextmanager
def _guarded(manifest: Manifest) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        manifest.untracked.append(f"finding its headers raised {cause(error)}")


def _add_reported(manifest: Manifest, reported: Reported, cwd: str, places: Sequence[str]) -> None:
    from kernelcache._inputs.programs import compilers

    folder = cwd.removesuffix("/.")
    names = [n for path in reported.depfiles for n in named_in_depfile(os.path.join(folder, path))]
    names += reported.headers
    compilers.add_reported(manifest, [os.path.join(folder, name) for name in names], places)


def _refuse_edits(manifest: Manifest, since: int, sources: list[str]) -> None:
    """The compiler and the search may have read different versions of a file that changed."""
    read = [one.subject for one in manifest.inputs.values() if one.kind == FILE]
    now = time.time_ns()
    for path in (*sources, *read):
        if (state := files.signature(path)) and since <= state.ctime <= now:
            manifest.untracked.append(f"{os.path.basename(path)} changed during the build")
            return


def _refuse_unknown(manifest: Manifest) -> None:
    """No code of the user's runs in such a build, so `depends_on` cannot declare these."""
    for program in manifest.unknown_programs[:1]:
        manifest.untracked.append(f"it starts {program}, whose own reads cannot be seen")
    manifest.unknown_programs.clear()


def add_source(manifest: Manifest, text: str, words: Sequence[str], folder: str, cwd: str) -> None:
    from kernelcache._inputs.programs import compilers

    compilers.add_run(manifest, (), words, cwd, {}).add_text(text, folder)
    _refuse_unknown(manifest)


def named_in_depfile(path: str | os.PathLike[str]) -> list[str]:
    """The files that a makefile rule depends on, as `gcc -MD` writes it."""
    with open(path, "rb") as file:
        rules = os.fsdecode(file.read()).replace("\\\n", " ").replace("$$", "$")
    lists = re.findall(r":(?: (.*))?$", rules, re.MULTILINE)
    return [name for names in lists for name in shlex.split(re.sub("""(['"])""", r"\\\1", names))]
