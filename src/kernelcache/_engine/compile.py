"""What an adapter gives the engine: a compile, the policy for it, and the files of its result."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeVar

from kernelcache._inputs import files
from kernelcache._model import entry as entries
from kernelcache._model.errors import BadEntry

if TYPE_CHECKING:
    from pathlib import Path

    from kernelcache._host.settings import Settings
    from kernelcache._inputs.inputs import Inputs
    from kernelcache._model.blob import Data
    from kernelcache._store.local.extract import Scratch

_T = TypeVar("_T")
# The payload that holds an entry's manifest, and the field of `meta` that lists its programs.
MANIFEST, _EXECUTABLE = ".manifest", "executable"


class Output:
    """What a compile wants stored. `meta` takes JSON data. Nothing is stored unless `is_wanted`."""

    def __init__(
        self,
        *,
        is_wanted: bool,
        refuse: Callable[[str], None] | None = None,
        is_listed: bool = True,
    ) -> None:
        self.is_wanted, self._refuse = is_wanted, refuse if is_wanted else None
        self.meta: dict[str, Any] = {}
        self.kind, self.codec = entries.RESULT if is_listed else entries.SOURCES, ""
        self.compressed: set[str] = set()
        # Text for `kernelcache show`. It gets an entry of its own, which no hit reads.
        self.stages: dict[str, bytes] = {}
        self._payloads: dict[str, Data] = {}
        self._scratch: Scratch | None = None

    def add(self, name: str, data: bytes, *, compress: bool = False) -> None:
        """Compress what a hit seldom reads."""
        self._payloads[name] = bytes(data)
        if compress:
            self.compressed.add(name)

    @property
    def folder(self) -> Path:
        """An empty folder. The files that the compile leaves below it are stored."""
        from pathlib import Path

        from kernelcache._store.local.extract import Scratch

        self._scratch = self._scratch or Scratch()
        return Path(self._scratch.path)

    def discard(self, why: str = "") -> None:
        """The result is good, but is not to be stored. With a reason, the user is warned once."""
        self._payloads, self._scratch = {}, None
        if why and self._refuse is not None:
            self._refuse(why)

    def link(self, entry: str) -> None:
        """Makes this a shortcut to the entry with that name. `Artifact.linked` follows it."""
        self.kind, self.meta["entry"] = entries.SHORTCUT, entry

    def payloads(self) -> dict[str, bytes]:
        """Raises OSError."""
        return {name: data[:] for name, data in self.contents().items()}

    def contents(self) -> dict[str, Data]:
        """`payloads`, with the folder's files left on disk if they are large. Raises OSError."""
        if (scratch := self._scratch) is not None:
            room = entries.MAX_IN_MEMORY
            for name, _ in files.below(scratch.path):
                path = self.folder / name
                room -= path.stat().st_size
                self._payloads[name] = path.read_bytes() if room >= 0 else scratch.blob(name)
                if os.access(path, os.X_OK):
                    self.meta.setdefault(_EXECUTABLE, []).append(name)
            if room >= 0:
                scratch.remove()
            self._scratch = None
        return self._payloads


class Artifact:
    """What an earlier compile stored. It has passed the checksum and the trust check."""

    def __init__(
        self, entry: entries.Entry, follow: Callable[[entries.Entry], Artifact] | None = None
    ) -> None:
        self._entry, self._follow = entry, follow
        self.header, self.meta = entry.header, entry.header.meta
        self._scratch: Scratch | None = None

    def linked(self) -> Artifact:
        """What this shortcut leads to. Raises Miss if that is gone."""
        if self._follow is None:
            raise BadEntry("a shortcut leads to another")
        return self._follow(self._entry)

    def names(self) -> list[str]:
        return [name for name in self._entry.sizes() if name != MANIFEST]

    def __contains__(self, name: str) -> bool:
        return name in self._entry

    def __getitem__(self, name: str) -> bytes:
        return self._entry.payload(name)

    def unpack(self, folder: str | os.PathLike[str] | None = None) -> str:
        """Writes the files, each by rename, and returns their folder.

        By default that is a private one, which lasts as long as this object.
        """
        from kernelcache._store.local import extract

        scratch = self._scratch = extract.Scratch() if folder is None else self._scratch
        path = os.fspath(folder or (scratch and scratch.path) or ".")
        for name in self.names():
            mode = 0o777 if name in self.meta.get(_EXECUTABLE, ()) else 0o666
            if folder is None and scratch:
                scratch.write(name, self._entry.view(name), mode)
            else:
                extract.write(path, name, self._entry.view(name), mode)
        return path


class Compile(Generic[_T]):
    """One request to a compiler. A subclass says what its inputs are, and how to build and load."""

    # The names of the kernel and of its compiler, as events show them.
    op: str
    dsl: str
    # Compiles of one family explain each other's misses. By default it is `dsl` and `op`.
    family = ""
    # Where loaded results stay for this process, if anywhere. Clearing it frees them.
    memory: MutableMapping[Any, Any] | None = None

    def key(self, inputs: Inputs) -> None:
        """Adds the inputs that are known beforehand. If it raises, the compile is not cached."""
        raise NotImplementedError

    def build(self, out: Output, inputs: Inputs) -> _T:
        """Compiles, and returns the result.

        It puts the artifact in `out`, and what it comes to read in `inputs`.
        """
        raise NotImplementedError

    def load(self, artifact: Artifact) -> _T:
        """Makes the result that `build` returned. If it raises, the entry is not used."""
        raise NotImplementedError

    def describe(self) -> Mapping[str, str]:
        """Readable inputs behind a digest in the key. A miss asks for them, for its reason."""
        return {}

    def agrees(self, out: Output, stored: Artifact) -> bool:
        """For `Policy.verify`: whether a new build gave what is stored."""
        return out.payloads() == {name: stored[name] for name in stored.names()}

    def is_own_fault(self, error: Exception) -> bool:
        """For `Policy.remember_failure`: whether the same inputs would fail again, on any host.

        It is not asked about an error that shows a sign of a full disk, a kill or the like.
        """
        return True

    def error_like(self, classes: list[str], text: str) -> Exception | None:
        """A remembered failure, as an error that the library catches. None gives a builtin one."""
        return None


class Policy(NamedTuple):
    """How one compile is to be treated."""

    # What `build` does. Only a compile is forbidden by `no_compile()`, and counts as one.
    work: Literal["compile", "trace", "other"] = "compile"
    # Whether to wait while someone else builds the same. Not where that could deadlock.
    wait: bool = True
    # Without a report there is no event, and the entry is not listed as a kernel.
    report: bool = True
    # A helper, such as a launcher: it keeps its own name in an instrumented call, is not
    # recorded, and may compile where kernels may not.
    helper: bool = False
    # Build even after a hit, compare the two, and drop the entry if they differ.
    verify: bool = False
    # For a candidate of a tuning, store an error as well as a result.
    remember_failure: bool = False
    # In place of those in force, for a library that has a cache folder of its own.
    settings: Settings | None = None


USUAL = Policy()
