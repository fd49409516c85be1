"""XLA's tuning results for each fusion, on a GPU."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kernelcache._adapters.xla import toolchain
from kernelcache.adapter import (
    Artifact,
    Compile,
    Inputs,
    Miss,
    Output,
    SplitLookup,
    digest,
)

FOLDER_OPTION = "xla_gpu_per_fusion_autotune_cache_dir"
# A function's results pile up as it is edited. Each is a few hundred bytes.
_MOST = 2000


class Fusions(Compile[None]):
    """All the tuning results of one function, which spare most of a compile after an edit.

    XLA reads and writes them as files, and names each by its fusion.
    """

    dsl = "xla"

    def __init__(self, name: str, backend: Any, device: Any, options: Any) -> None:
        self.op = f"tuning of {name}"
        self._backend, self._device, self._options = backend, device, options
        self._folder = Path()

    def key(self, inputs: Inputs) -> None:
        inputs.value("GPU model", self._device.device_kind)
        inputs.value("compiler runtime", self._backend.platform_version)
        inputs.value("options", str(self._options.env_option_overrides).encode())
        inputs.variable("XLA_FLAGS")
        toolchain.add(inputs, self._backend, self._options)

    def load(self, artifact: Artifact) -> None:
        artifact.unpack(self._folder)

    def build(self, out: Output, inputs: Inputs) -> None:
        files = sorted(self._files(), key=os.path.getmtime)[-_MOST:]
        for path in files:
            out.add(path.relative_to(self._folder).as_posix(), path.read_bytes())
        # A remote keeps the first entry at an address, so each larger set needs a new one.
        inputs.value("fusions", digest(str(sorted(path.name for path in files))))

    def _files(self) -> set[Path]:
        return {path for path in self._folder.rglob("*") if path.is_file()}

    @contextlib.contextmanager
    def in_folder(self, debug: Any) -> Iterator[None]:
        with tempfile.TemporaryDirectory(prefix="kernelcache-", ignore_cleanup_errors=True) as path:
            self._folder = Path(path)
            with SplitLookup(self.op, self.dsl) as lookup, contextlib.suppress(Miss):
                lookup.get(self)
            known = self._files()
            setattr(debug, FOLDER_OPTION, path)
            try:
                yield
            finally:
                setattr(debug, FOLDER_OPTION, "")
            with contextlib.suppress(OSError):
                if self._files() - known:
                    lookup.put(self)
