"""Repairs the binaries that Inductor trusts after a hit in its graph cache."""

from __future__ import annotations

from typing import Any

from kernelcache._adapters.triton import files
from kernelcache.adapter import is_on, require, tolerated


def install(module: Any) -> None:
    require(module, "triton_cache_dir")
    emit = require(module, "TritonBundler.read_and_emit", ("bundle",))

    def read_and_emit(bundle: Any) -> Any:
        if is_on("triton"):
            with tolerated("repair the binaries in Inductor's folder"):
                _repair(bundle, module)
        return emit(bundle)

    module.TritonBundler.read_and_emit = staticmethod(read_and_emit)


def _repair(bundle: Any, module: Any) -> None:
    """On a hit in its graph cache, Inductor loads whatever lies in a folder that we unpacked."""
    for kernel in bundle.kernel_artifacts:
        held = {artifact.filename: artifact.payload for artifact in kernel.artifacts}
        # Triton's own folders have a list of their files, and stay Triton's.
        if not any(name.startswith("__grp__") for name in held):
            binaries = {name: data for name, data in held.items() if name.endswith(files.LAUNCHED)}
            files.unpack(module.triton_cache_dir(kernel.device), kernel.kernel_hash, binaries)
