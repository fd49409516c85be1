"""Inputs: everything that a compile depends on, each under a name that a reason can show.

Most methods import what they need when called, so that a hit loads only what its key uses.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from kernelcache._host.environment import working_folder
from kernelcache._inputs import kinds
from kernelcache._inputs.files import roots
from kernelcache._inputs.kinds import Input, Kind
from kernelcache._inputs.manifest import Manifest, report
from kernelcache._model.errors import BadEntry, Uncacheable
from kernelcache._model.key import ARGUMENT, Key, digest, to_json
from kernelcache._model.reason import Cause, Reason
from kernelcache._model.redact import shown_variable

if TYPE_CHECKING:
    from kernelcache._inputs.programs.builds import Command, Reported

StrPath = str | os.PathLike[str]


class Inputs:
    """Those added before a compile are its key. Those added during it are its manifest.

    A method that looks something up returns its state: short text, or "" if it is absent.
    """

    def __init__(self) -> None:
        self.manifest = Manifest()
        # Why a cached function around this compile must be traced in every process.
        self.no_shortcut: list[str] = []
        self.places: list[str] = []
        self._parts: dict[str, str] = {}
        self._shown: dict[str, str] = {}
        self._commands: list[Command] = []
        self._flags: list[Sequence[str]] = []

    # Values

    def argument(self, name: str, value: object) -> None:
        """What the user passed. A reason prefers to compare compiles with the same arguments."""
        self.value(ARGUMENT + name, value)

    def value(self, name: str, value: object, *, shown: str | None = None) -> None:
        """Text, bytes or JSON data. A reason prints `shown` in its place, if that is given."""
        text = digest(value) if isinstance(value, bytes) else value
        self._parts[name] = text if isinstance(text, str) else to_json(text)
        if shown is None and name.startswith("variable "):
            shown = shown_variable(name.partition(" ")[2], self._parts[name])
        if shown is not None:
            self._shown[name] = shown

    def values(self, named: Mapping[str, object]) -> None:
        for name, value in named.items():
            self.value(name, value)

    def add(self, kind: Kind, subject: str, label: str = "") -> str:
        """An input of an adapter's own kind. `label` is its name in a reason."""
        return self.manifest.add(kind, subject, label)

    def unknown(self, why: str) -> None:
        """The compile may depend on something that cannot be named, so nothing is stored."""
        self.manifest.untracked.append(why)

    # Files

    def file(self, path: StrPath) -> str:
        """By its content, or by its absence."""
        return self.manifest.add(kinds.FILE, os.fspath(path))

    def tree(self, folder: StrPath) -> str:
        """All the files below a folder, by name and content."""
        path = os.fspath(folder)
        return self.manifest.add(kinds.TREE, path, f"folder {os.path.basename(path.rstrip('/.'))}")

    def folder(self, path: StrPath) -> str:
        """For `key`: a folder that may lie elsewhere next time, such as one for headers.

        Files that are named below the returned path count from where the folder then is.
        """
        names = os.path.join(working_folder(), path).split("/")
        self.places.append("/".join(["", *(name for name in names if name not in ("", ".")), "."]))
        return self.places[-1]

    @staticmethod
    def portable(path: StrPath) -> str:
        """The path as a key may hold it: counted from the working folder or the project."""
        cwd = working_folder()
        whole = os.path.normpath(os.path.join(cwd, path))
        return roots.portable(whole, {"cwd": cwd} | roots.of_project(()))

    def made(self, *paths: StrPath) -> None:
        """Files or folders that the library wrote for this compile, and so are no inputs."""
        for path in paths:
            self.manifest.outputs.add(os.fspath(path))

    def depfile(self, path: StrPath) -> None:
        """Each file that a makefile rule names, as `gcc -MD` writes it."""
        from kernelcache._inputs.programs import builds

        for name in builds.named_in_depfile(path):
            self.file(name)

    # The process and the host

    def variable(self, name: str) -> str:
        return self.manifest.add(kinds.VARIABLE, name)

    def cpu(self) -> str:
        """The features of this host's CPU."""
        self.value("CPU features", state := self.manifest.add(kinds.HOST, "CPU", "CPU features"))
        return state

    def gpu(self, query: str = "GPU") -> str:
        """The model of this host's GPU. Raises Uncacheable if it has several.

        `query` is the function by which the library asks, which a stand-in device may answer.
        """
        self.value("GPU model", state := self.manifest.add(kinds.HOST, query, "GPU model"))
        return state

    # Compilers

    def package(
        self, name: str, *, skip: Callable[[str], bool] | None = None, extra: Sequence[str] = ()
    ) -> str:
        """An importable top-level package or module, by its version and its files' content.

        `skip` is given the name of each file and folder in it. `extra` are files elsewhere.
        """
        from kernelcache._inputs.files import packages

        state = packages.part_of(name, skip, extra) if skip or extra else packages.identity(name)
        self.value(f"compiler {name}", state)
        return state

    def program(self, *programs: StrPath, name: str = "") -> str:
        """Paths, or names on PATH. Wrappers and a compiler's own tools count with each."""
        from kernelcache._inputs.files.executables import FOR_THIS_HOST, identify

        states = []
        for program in map(str, programs):
            self.places.append(program)
            states.append(self.manifest.add(kinds.PROGRAM, program, name and f"compiler {name}"))
            if FOR_THIS_HOST.search(identify(program).scripts):
                self.manifest.add(kinds.HOST, "CPU", "CPU features")
        return " ".join(filter(None, states))

    def nvrtc(self) -> str:
        """Every NVRTC that this process could load."""
        from kernelcache._inputs.files import executables

        self.value("compiler nvrtc", state := executables.nvrtc())
        return state

    def flags(self, words: Sequence[str]) -> list[str]:
        """For `key`: the flags of a C or CUDA compiler. The folders that they name may move.

        Returns them as `source` needs them.
        """
        from kernelcache._inputs.programs import flags

        self._flags.append(placed := flags.with_folders(words, self.folder))
        return placed

    def source(self, text: str, flags: Sequence[str] = (), folder: str = "", cwd: str = "") -> None:
        """The headers that C or CUDA text in `folder` includes, if the compiler is no program."""
        from kernelcache._inputs.programs import builds

        builds.add_source(self.manifest, text, flags, folder, cwd)

    def command(
        self,
        words: Sequence[str],
        cwd: StrPath = "",
        sources: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
    ) -> None:
        """For `key`: a command's program, flags and sources. `running` adds what else it reads."""
        from kernelcache._inputs.programs import builds

        command = builds.Command(words, self.folder(cwd), sources, env, self.folder)
        self.values(command.own_variables())
        self.program(*command.programs)
        for path in command.sources:
            self.file(path)
        self._commands.append(command)
        self._flags.append(command.for_key())

    def running(self, key: Inputs) -> contextlib.AbstractContextManager[Reported]:
        """For `build`: a block that runs the commands of `key`. Adds all that they read.

        It yields two lists, `headers` and `depfiles`, for what the compilers report.
        """
        from kernelcache._inputs.programs import builds

        return builds.running(self.manifest, key._commands, key.places)

    @staticmethod
    def with_paths(flags: str, change: Callable[[str], str]) -> str:
        """A compiler's flags, with `change` applied to each folder and file that they name."""
        from kernelcache._inputs.programs.flags import with_paths

        return with_paths(flags, change)

    @staticmethod
    def includes_of(text: str) -> str:
        """A short text for which `source` finds the same headers."""
        from kernelcache._inputs.programs import headers

        return headers.outline(text)

    # Python code

    def python(self, name: str, value: object, **options: object) -> str:
        """A function or any other object, by all the code and values that it can reach."""
        from kernelcache._inputs.python.reachable import PythonInputs

        found = PythonInputs({name: value}, lambda _: (), by_file=False, **options)
        self.values(parts := found.parts(of_host=False) | {name: found.digest[:32]})
        return digest(sorted(parts.items()))[:32]

    @contextlib.contextmanager
    def observe(
        self,
        code: object = None,
        *,
        memo: Hashable = None,
        only_programs: bool = False,
        with_compilers: bool = False,
    ) -> Iterator[None]:
        """Adds what a block reads and starts, such as a C compiler with its headers.

        With `code`, only what that object's code does counts, and `with_compilers` adds the
        programs that a compiler package starts for it. Code may keep what it has read, so a block
        with a `memo` also gets the reads of earlier blocks with an equal one.
        """
        from kernelcache._inputs.observe import observer

        options = {"only_programs": only_programs, "with_compilers": with_compilers}
        memos = [] if memo is None else [memo]
        if code is None:
            with observer.observe(self.manifest, None, memos=memos, **options):
                yield
            return
        from kernelcache._inputs.python import calls
        from kernelcache._inputs.python.reachable import PythonInputs

        scan = PythonInputs({"code": code}, by_file=False).scan
        with (
            observer.observe(self.manifest, scan, memos=memos, **options) as seen,
            calls.watching(scan, seen, tracers=("torch", "jax", "jaxlib")),
        ):
            yield

    # What has been added, other than values

    def read(self) -> list[Input]:
        return list(self.manifest.inputs.values())

    def unknowns(self) -> list[str]:
        """Why the list may not be complete."""
        return list(self.manifest.untracked)

    def include(self, other: Inputs | Manifest | Iterable[Input]) -> None:
        """Adds them with the states that they had. A frame's `inputs` are a Manifest."""
        other = other.manifest if isinstance(other, Inputs) else other
        self.manifest.include(other if isinstance(other, Manifest) else Manifest(other))

    def changes(self) -> Reason | None:
        """Which are no longer as they were, if any."""
        return self.manifest.changes()

    def report(self) -> None:
        """Makes them count for the compile that is being observed, if there is one."""
        report(self.manifest)

    def saved(self) -> bytes:
        """For `restore`. Raises Uncacheable if the list is not complete."""
        if self.manifest.untracked:
            raise Uncacheable(self.manifest.untracked[0])
        return self.manifest.encode(self.places)

    def restore(self, saved: bytes) -> Reason | None:
        """Adds the saved inputs if all still hold, and otherwise says why not.

        Paths move with their project, and with the folders that `folder` has named.
        """
        try:
            manifest = Manifest.decode(saved, self.places)
        except BadEntry as error:
            return Reason(Cause.DAMAGED, str(error))
        if (changes := manifest.changes()) is None:
            self.manifest.include(manifest)
        return changes

    # For the engine

    def as_key(self, family: str) -> Key:
        if self.manifest.untracked:
            raise Uncacheable(self.manifest.untracked[0])
        parts = self._parts | self._flag_parts()
        for one in self.manifest.inputs.values():
            # These go in the manifest, which can trust a compiler that is absent.
            if one.kind in (kinds.PROGRAM, kinds.HOST):
                continue
            if one.label in parts:  # two files may have one name
                parts[one.label] = digest(f"{parts[one.label]} {one.state}")[:32]
            elif one.state:
                parts[one.label] = one.state
        return Key(family, parts, self._shown, places=self.places)

    def _flag_parts(self) -> dict[str, str]:
        if not self._flags:
            return {}
        from kernelcache._inputs.programs import flags

        return flags.as_parts(self._flags, self.places)

    def as_manifest(self) -> Manifest:
        """A value that was found during the compile only tells its entry from the key's others."""
        for name, text in self._parts.items():
            self.manifest.add(kinds.VALUE, digest(name + text)[:32], name)
        return self.manifest
