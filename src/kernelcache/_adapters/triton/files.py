"""A kernel's files, held in memory behind the interface of Triton's cache managers.

So Triton builds its own kernel object on a hit as on a miss, and never reads its folder.
Files appear there only for code that asks for their paths.
"""

from __future__ import annotations

import base64
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from triton import knobs

from kernelcache import adapter
from kernelcache._adapters.triton import packing, toolchain
from kernelcache.adapter import Artifact, Output, cause, settings, warn_once

# What a launch needs. The other files are the stages that `kernel.asm` shows.
LAUNCHED = (".cubin", ".hsaco", ".json")
_IR = (".source", ".ttir", ".ttgir")
_PATH = re.compile(rb'"[^"\n]*":\d+:\d+')


class HeldPath(str):
    """Where a file would be, with as much of `pathlib.Path` as CompiledKernel uses."""

    data: bytes

    @property
    def suffix(self) -> str:
        return os.path.splitext(self)[1]

    def read_bytes(self) -> bytes:
        return self.data

    def read_text(self) -> str:
        return self.data.decode()

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (self[:],)


class Files:
    def __init__(self, held: dict[str, bytes] | None = None) -> None:
        self.held = held or {}
        self._root = self._folder = ""

    @classmethod
    def of(cls, artifact: Artifact) -> Files:
        """Raises ValueError."""
        return cls(packing.unpacked(artifact[packing.PAYLOAD], artifact.meta["files"]))

    def store_in(self, out: Output) -> None:
        # One stream, since each stage repeats much of the one before.
        out.add(packing.PAYLOAD, zlib.compress(b"".join(self.held.values())))
        out.meta["files"] = [[name, len(content)] for name, content in self.held.items()]
        out.codec = toolchain.NAME

    def traced(self) -> list[bytes]:
        """The kernel's IR, without the paths that change when a checkout moves."""
        found = (data for name, data in self.held.items() if name.endswith(_IR))
        return [_PATH.sub(b"", data) for data in found]

    def opened(self, kernel_hash: str) -> Files:
        """Inductor works out the folder from the kernel's hash, so we name it as Triton would."""
        self._root = str(knobs.cache.dir)
        self._folder = base64.b32encode(bytes.fromhex(kernel_hash)).decode().rstrip("=")
        return self

    def path(self, name: str) -> HeldPath:
        path = HeldPath(os.path.join(self._root, self._folder, name))
        path.data = self.held[name]
        return path

    def unpack(self, names: Iterable[str]) -> None:
        unpack(self._root, self._folder, {name: self.held[name] for name in names})

    def get_group(self, _name: str) -> dict[str, HeldPath] | None:
        self.put_group(_name, {})
        return {name: self.path(name) for name in self.held} or None

    def put(self, data: object, name: str, binary: bool = True) -> HeldPath:
        self.held[name] = data if isinstance(data, bytes) else str(data).encode()
        return self.path(name)

    def put_group(self, _name: str, _group: object) -> None:
        if self.held and knobs.compilation.listener:  # it is about to be given the paths
            self.unpack(self.held)


def unpack(root: str, folder: str, files: Mapping[str, bytes]) -> None:
    try:
        adapter.unpack(root, folder, files, settings())
    except OSError as error:
        warn_once(
            ("unpack", root),
            f"cannot write to Triton's folder {root} ({cause(error)}). Kernels still run, but "
            "tools will not find their files. Set TRITON_CACHE_DIR to a writable folder.",
        )


class Group(Mapping[str, str]):
    """A kernel's `metadata_group`. Looking up a path puts the file there."""

    def __init__(self, files: Files, entry: str) -> None:
        self._files, self.entry = files, entry

    def __getitem__(self, name: str) -> str:
        self._files.unpack([name])
        return self._files.path(name)[:]

    def __iter__(self) -> Iterator[str]:
        return iter(self._files.held)

    def __len__(self) -> int:
        return len(self._files.held)

    def __reduce__(self) -> tuple[Any, ...]:
        # Inductor's workers send every kernel to their parent, which reads none of these.
        return dict, ({name: self._files.path(name) for name in self},)
