"""One executable. Our key is JAX's, which holds the program, the options and the devices."""

from __future__ import annotations

import contextlib
import copy
import os
import sys
import time
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from kernelcache._adapters.xla import names, outside, serialised, toolchain
from kernelcache._adapters.xla.fusions import FOLDER_OPTION, Fusions
from kernelcache._adapters.xla.ranks import Vote
from kernelcache.adapter import (
    Artifact,
    Compile,
    Inputs,
    Miss,
    Output,
    SplitLookup,
    Uncacheable,
    cause,
    has_several_ranks,
    is_bundling,
    settings,
)

_EXECUTABLE = "executable"
# As JAX's cache answers: the loaded executable, and the whole seconds that it took to compile.
Found = tuple[Any, Any]


def _compiler() -> Any:
    return sys.modules["jax._src.compiler"]


class Executable(Compile[Any]):
    dsl = "xla"

    def __init__(
        self, backend: Any, module: Any, devices: Any, options: Any, callbacks: Any, targets: Any
    ) -> None:
        self._backend, self._module, self._devices = backend, module, devices
        self._options, self._callbacks, self._targets = options, callbacks, targets
        self.op = module.operation.attributes["sym_name"].value
        self.lookup, self.cleanup = SplitLookup(self.op, self.dsl), contextlib.ExitStack()
        processes = {device.process_index for device in devices.flat}
        self._vote = Vote(module, processes) if len(processes) > 1 else None
        self._jax_key, self._started, self._serialised = "", 0.0, b""
        self._compiled: Any = None
        self._read = Inputs()

    def key(self, inputs: Inputs) -> None:
        options, config = self._options, _compiler().config
        debug = options.executable_build_options.debug_options
        if debug.xla_dump_to:
            raise Uncacheable("a dump was asked for", quiet=True)
        if any("Sharding" in type(callback).__name__ for callback in self._callbacks):
            raise Uncacheable("XLA calls Python code to partition it", quiet=True)
        if "CompileOnly" in type(self._backend).__name__:
            raise Uncacheable("its devices are not present, so it could not be loaded", quiet=True)
        if self._vote and config.share_binary_between_hosts.value:
            # The other processes get a loaded copy, which may not serialise whole.
            raise Uncacheable("jax_share_binary_between_hosts is set", quiet=True)
        key = self._jax_key
        if getattr(debug, FOLDER_OPTION):  # in JAX 0.10 the path of the user's folder is in its key
            options = copy.deepcopy(options)
            setattr(options.executable_build_options.debug_options, FOLDER_OPTION, "")
            cache = _compiler().compilation_cache
            key = cache.get_cache_key(self._module, self._devices, options, self._backend)
        inputs.value("traced program", key.encode())
        inputs.value("traced names", names.with_names(self._module).encode())
        outside.add(inputs)
        toolchain.add(inputs, self._backend, options)

    def describe(self) -> Mapping[str, str]:
        device, variables = self._devices.flat[0], os.environ
        found = {"target": f"{self._devices.size} {device.device_kind}"}
        found["compiler runtime"] = " ".join(self._backend.platform_version.split())
        if flags := " ".join(sorted(variables.get("XLA_FLAGS", "").split())):
            found["variable XLA_FLAGS"] = flags
        found |= {
            f"option {name}": str(value) for name, value in self._options.env_option_overrides
        }
        for name, value in _compiler().config.config.values.items():
            if name.endswith(("_level", "_effort", "_precision", "_x64", "_optimizations")):
                found[f"config {name}"] = str(value)
        main = next(one for one in self._module.body if one.attributes["sym_name"].value == "main")
        # A result's shape mostly follows from the inputs, so it is named only if they are equal.
        for side, kinds in (("input", main.type.inputs), ("traced result", main.type.results)):
            for index, kind in enumerate(kinds):
                found[f"{side} {index}"] = str(getattr(kind, "shape", kind))
                found[f"{side} {index} dtype"] = str(getattr(kind, "element_type", ""))
        return found

    def load(self, artifact: Artifact) -> tuple[Any, int]:
        given = (artifact[_EXECUTABLE], self._targets, self._options)
        callbacks = [self._callbacks] if self._callbacks else []
        executable = self._backend.deserialize_executable(*given, *callbacks)
        # Only now, since a process that has voted for the entry must be able to use it.
        seconds = artifact.meta["seconds"]
        if self._vote and not self._vote.all_have(artifact.meta.get("compile", ""), seconds):
            raise Miss("another of its processes has to compile it")
        self._serialised = given[0]
        if self._backend.platform == "cpu":
            serialised.remember(executable, given[0])
        return executable, seconds

    def build(self, out: Output, inputs: Inputs) -> None:
        try:
            if out.is_wanted:
                inputs.include(self._read)
                out.add(_EXECUTABLE, self._compiled.serialize())
                out.meta["seconds"] = int(time.monotonic() - self._started)
                out.meta["compile"] = self._vote.decision if self._vote else ""
        except Exception as error:
            out.discard(f"XLA cannot serialise it ({cause(error)})")

    def find(self, key: str, options: Any, ask_jax: Callable[[], Found]) -> Found:
        self._jax_key, self._options = key, options
        try:
            # Ranks compile together, so none may wait for another.
            found: Found = self.lookup.get(self, lock=not self._vote and not has_several_ranks())
        except Miss:
            return self._from_users_folder(ask_jax) or self._begin_compile()
        self._fill_users_folder(found[1])
        return found

    def _from_users_folder(self, ask_jax: Callable[[], Found]) -> Found | None:
        """JAX's key misses inputs, so this is used as it would be without us, and never stored."""
        if settings().recompile or is_bundling() or outside.has_passes():
            return None
        found = ask_jax()
        if found[0] is None or (self._vote and not self._vote.all_have("JAX's own", found[1])):
            return None
        self.lookup.found_elsewhere("from JAX's own cache")
        return found

    def compiling(self, why: str = "") -> None:
        if self._vote:
            self._vote.refuse()
        self.lookup.compiling(why)

    def keep(self, executable: Any) -> None:
        """Every rank stores its own, since each may have a folder of its own."""
        if self._started:
            self._compiled = executable
            self.cleanup.close()
            self.lookup.put(self)

    def _fill_users_folder(self, seconds: int) -> None:
        """As JAX would have, after compiling it."""
        jax, executable = _compiler(), SimpleNamespace(serialize=lambda: self._serialised)
        is_slow = seconds >= jax.config.persistent_cache_min_compile_time_secs.value
        if is_slow and jax.distributed.global_state.process_id == 0:
            with contextlib.suppress(Exception):  # JAX too goes on if its folder is broken
                put = jax.compilation_cache.put_executable_and_time
                put(self._jax_key, self.op, executable, self._backend, seconds)

    def _begin_compile(self) -> Found:
        self.compiling()
        self._started, options = time.monotonic(), self._options
        self.cleanup.enter_context(outside.running(self._read))
        # Processes that tune together must not know different results beforehand.
        if self._backend.platform == "gpu" and not settings().disable and not self._vote:
            debug = options.executable_build_options.debug_options
            enabled = _compiler().config.persistent_cache_enable_xla_caches.value or ""
            if not getattr(debug, FOLDER_OPTION) and (enabled == "all" or FOLDER_OPTION in enabled):
                # The keys are made, so this change to the options is in neither.
                with contextlib.suppress(OSError):
                    fusions = Fusions(self.op, self._backend, self._devices.flat[0], options)
                    self.cleanup.enter_context(fusions.in_folder(debug))
        return None, None
