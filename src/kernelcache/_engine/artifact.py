"""An artifact: the named files of one result, on their way into an entry and out of it."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from kernelcache._inputs import files
from kernelcache._model import entry as entries

if TYPE_CHECKING:
    from pathlib import Path

    from kernelcache._store.local.extract import Scratch

# The payload that holds an entry's manifest, and the field of `meta` that lists its programs.
MANIFEST, _EXECUTABLE = ".manifest", "executable"


class Output:
    """What a compile wants stored. `meta` takes JSON data. Nothing is stored unless `is_wanted`."""

    def __init__(self, *, is_wanted: bool) -> None:
        self.is_wanted = is_wanted
        self.meta: dict[str, Any] = {}
        self.kind, self.codec = entries.RESULT, ""
        self.why_discarded = ""
        self.compressed: set[str] = set()
        # Text for `kernelcache show`. It gets an entry of its own, which no hit reads.
        self.stages: dict[str, bytes] = {}
        self._payloads: dict[str, bytes] = {}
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
        self._payloads, self._scratch, self.why_discarded = {}, None, why

    def payloads(self) -> dict[str, bytes]:
        """Raises OSError."""
        if self._scratch is not None:
            for name, _ in files.below(self._scratch.path):
                self.add(name, (self.folder / name).read_bytes())
                if os.access(self.folder / name, os.X_OK):
                    self.meta.setdefault(_EXECUTABLE, []).append(name)
            self._scratch.remove()
            self._scratch = None
        return self._payloads


class Artifact:
    """What an earlier compile stored. It has passed the checksum and the trust check."""

    def __init__(self, entry: entries.Entry) -> None:
        self._entry = entry
        self.header, self.meta = entry.header, entry.header.meta
        self._scratch: Scratch | None = None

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
                scratch.write(name, self[name], mode)
            else:
                extract.write(path, name, self[name], mode)
        return path
