"""A bundle as an OCI image: one tar layer, which holds the one file /kernels.bundle.

Nothing in it depends on the time, the host or a compressor, so a bundle always has one digest.
"""

from __future__ import annotations

import hashlib
import io
import json
import tarfile
from collections.abc import Iterable, Iterator
from typing import Any

from kernelcache._model import blob
from kernelcache._model.blob import Data
from kernelcache._model.entry import chunks
from kernelcache._store import bundle
from kernelcache._store.network.failures import Unavailable
from kernelcache._store.urls.source import Label

FILE = "kernels.bundle"
MANIFEST = "application/vnd.oci.image.manifest.v1+json"
_CONFIG = "application/vnd.oci.image.config.v1+json"
_LAYER = "application/vnd.oci.image.layer.v1.tar"
# A registry names processors as Go does.
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def digest_of(data: Data) -> str:
    state = hashlib.sha256()
    for chunk in chunks(data):
        state.update(chunk)
    return f"sha256:{state.hexdigest()}"


def _json(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def build(content: Data, label: Label) -> tuple[bytes, dict[str, Data]]:
    """The manifest, and the blobs that it names by their digests."""
    member = tarfile.TarInfo(FILE)
    member.size, member.mode = len(content), 0o644
    ending = bytes(-len(content) % tarfile.BLOCKSIZE + 2 * tarfile.BLOCKSIZE)
    layer = blob.joined([member.tobuf(tarfile.PAX_FORMAT), content, ending])
    layer_digest = digest_of(layer)
    config = _json(
        {
            "architecture": ARCHITECTURES.get(label.machine, label.machine),
            "os": "linux",
            "config": {"Labels": dict(label.annotations)},
            "rootfs": {"type": "layers", "diff_ids": [layer_digest]},
            "history": [{"created_by": "kernelcache publish"}],
        }
    )
    manifest = {
        "schemaVersion": 2,
        "mediaType": MANIFEST,
        "config": {"mediaType": _CONFIG, "digest": digest_of(config), "size": len(config)},
        "layers": [{"mediaType": _LAYER, "digest": layer_digest, "size": len(layer)}],
        "annotations": dict(label.annotations),
    }
    return _json(manifest), {layer_digest: layer, digest_of(config): config}


class _Stream(io.RawIOBase):
    def __init__(self, pieces: Iterable[bytes]) -> None:
        self._pieces, self._rest = iter(pieces), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._pieces, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


def bundle_in(layer: Iterator[bytes], media_type: str) -> Iterator[bytes]:
    """The bundle among a layer's files, if any. A copy to another registry may have gzipped it.

    It reads `layer` to the end, which is where its digest is checked.
    """
    if "zstd" in media_type:
        raise Unavailable("its layer is compressed with zstd; copy the image with gzip")
    is_found = False
    try:
        with tarfile.open(fileobj=io.BufferedReader(_Stream(layer)), mode="r|*") as archive:
            for member in archive:
                file = archive.extractfile(member) if member.isfile() else None
                if file is None or file.read(len(bundle.MAGIC)) != bundle.MAGIC:
                    continue
                if is_found:
                    raise Unavailable("it holds several bundles; merge them into one")
                is_found, chunk = True, bundle.MAGIC
                while chunk:
                    yield chunk
                    chunk = file.read(256 << 10)
    except tarfile.TarError:
        raise Unavailable("its layer is not a sound tar file") from None
    for _ in layer:
        pass
