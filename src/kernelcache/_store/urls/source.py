"""What a server of bundles must do. Its methods may raise anything, and may hang."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple, Protocol

from kernelcache._model.blob import Blob


class Download(NamedTuple):
    """`version` is the server's name for these bytes. It may be empty."""

    version: str
    chunks: Iterable[bytes]


class Label(NamedTuple):
    """What a registry shows of a bundle. `machine` is as `uname -m` prints it."""

    machine: str
    annotations: Mapping[str, str]


class BundleServer(Protocol):
    def fetch(self, known: str) -> Download | None:
        """None if the server still has the version `known`."""

    def publish(self, bundle: Blob, label: Label) -> str | None:
        """Returns the digest that names it, if the server has such names."""
