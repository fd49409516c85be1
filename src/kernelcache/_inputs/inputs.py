"""Inputs: everything that a compile depends on, each under a name that a reason can show."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from collections.abc import Mapping, Sequence

from kernelcache._inputs import kinds
from kernelcache._inputs.files import packages
from kernelcache._inputs.files.executables import FOR_THIS_HOST, identify
from kernelcache._inputs.manifest import Manifest
from kernelcache._model.errors import Uncacheable
from kernelcache._model.key import ARGUMENT, Key, digest, to_json
from kernelcache._model.redact import shown_variable

StrPath = str | os.PathLike[str]


class Inputs:
    """Those added before a compile are its key. Those added during it are its manifest."""

    def __init__(self) -> None:
        self.manifest = Manifest()
        # Why a cached function around this compile must be traced in every process.
        self.no_shortcut: list[str] = []
        self.places: list[str] = []
        self._parts: dict[str, str] = {}
        self._shown: dict[str, str] = {}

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

    def file(self, path: StrPath) -> None:
        """By its content, or by its absence."""
        self.manifest.add(kinds.FILE, os.fspath(path))

    def folder(self, path: StrPath) -> str:
        """For `key`: a folder that may lie elsewhere next time, such as one for headers.

        Files that are named below the returned path count from where the folder then is.
        """
        names = os.path.join(os.getcwd(), path).split("/")
        self.places.append("/".join(["", *(name for name in names if name not in ("", ".")), "."]))
        return self.places[-1]

    def made(self, *paths: StrPath) -> None:
        """Files or folders that the library wrote for this compile, and so are no inputs."""
        for path in paths:
            self.manifest.outputs.add(os.fspath(path))

    def depfile(self, path: StrPath) -> None:
        """Each file that a makefile rule names, as `gcc -MD` writes it."""
        with open(path, encoding="utf-8", errors="surrogateescape") as file:
            rules = file.read().replace("\\\n", " ").replace("$$", "$")
        for names in re.findall(r":(?: (.*))?$", rules, re.MULTILINE):
            for name in shlex.split(re.sub("""(['"])""", r"\\\1", names)):
                self.file(name)

    def source(self, text: str, flags: Sequence[str] = ()) -> None:
        """The headers that C or CUDA source includes, for a compiler that is no program."""
        from kernelcache._inputs.programs import compilers

        compilers.add_run(self.manifest, (), flags, "", {}).add_text(text, "")

    def variable(self, name: str) -> None:
        self.manifest.add(kinds.VARIABLE, name)

    def program(self, *programs: StrPath, name: str = "") -> None:
        """Paths, or names on PATH. Wrappers and a compiler's own tools count with each."""
        for program in map(str, programs):
            self.places.append(program)
            self.manifest.add(kinds.PROGRAM, program, name and f"compiler {name}")
            if FOR_THIS_HOST.search(identify(program).scripts):
                self.manifest.add(kinds.HOST, "CPU", "CPU features")

    def package(self, name: str) -> None:
        """An importable top-level package or module, by the content of its files."""
        self.value(f"compiler {name}", packages.identity(name))

    def python(self, name: str, value: object, **options: object) -> None:
        """A function or any other object, by all the code and values that it can reach."""
        from kernelcache._inputs.python.reachable import PythonInputs

        found = PythonInputs({name: value}, lambda _: (), by_file=False, **options)
        self.values(found.parts(of_host=False) | {name: found.digest[:32]})

    def observe(self, *, only_programs: bool = False) -> contextlib.AbstractContextManager[object]:
        """Adds what a block reads and starts, such as a C compiler with its headers."""
        from kernelcache._inputs.observe import observer

        return observer.observe(self.manifest, only_programs=only_programs)

    def as_key(self, family: str) -> Key:
        if self.manifest.untracked:
            raise Uncacheable(self.manifest.untracked[0])
        parts = dict(self._parts)
        for one in self.manifest.inputs.values():
            # These go in the manifest, which can trust a compiler that is absent.
            if one.kind in (kinds.PROGRAM, kinds.HOST):
                continue
            if one.label in parts:  # two files may have one name
                parts[one.label] = digest(f"{parts[one.label]} {one.state}")[:32]
            elif one.state:
                parts[one.label] = one.state
        return Key(family, parts, self._shown, places=self.places)

    def as_manifest(self) -> Manifest:
        """A value that was found during the compile only tells its entry from the key's others."""
        for name, text in self._parts.items():
            self.manifest.add(kinds.VALUE, digest(name + text)[:32], name)
        return self.manifest
