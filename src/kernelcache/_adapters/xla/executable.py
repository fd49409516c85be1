"""One executable. Our key is JAX's, which holds the program, the options and the devices."""

from __future__ import annotations

import contextlib
import copy
import sys
import time
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from kernelcache._adapters.xla import serialised, toolchain
from kernelcache._adapters.xla.fusions import FOLDER_OPTION, Fusions
from kernelcache._host import environment
from kernelcache._host.settings.config import settings
from kernelcache._model.errors import cause
from kernelcache._tuning.tuning import has_several_ranks
from kernelcache.adapter import (
    Artifact,
    Compile,
    Inputs,
    Miss,
    Output,
    SplitLookup,
    Uncacheable,
)

_EXECUTABLE = "executable"
_SHARDING = "xla_gpu_shard_autotuning"


def _compiler() -> Any:
    return sys.modules["jax._src.compiler"]


class Executable(Compile[tuple[Any, int]]):
    """Its result is the loaded executable, and the whole seconds that it took to compile."""

    dsl = "xla"

    def __init__(
        self, backend: Any, module: Any, devices: Any, options: Any, callbacks: Any, targets: Any
    ) -> None:
        self._backend, self._module, self._devices = backend, module, devices
        self._options, self._callbacks, self._targets = options, callbacks, targets
        self.op = module.operation.attributes["sym_name"].value
        self.lookup, self.cleanup = SplitLookup(self.op, self.dsl), contextlib.ExitStack()
        self._spans_ranks = len({device.process_index for device in devices.flat}) > 1
        self._jax_key, self._seconds, self._started = "", 0, 0.0
        self._executable: Any = None
        self._is_ours, self._serialised = False, b""

    def key(self, inputs: Inputs) -> None:
        options, config = self._options, _compiler().config
        debug = options.executable_build_options.debug_options
        if debug.xla_dump_to or "xla_dump_to" in dict(options.env_option_overrides):
            raise Uncacheable("a dump was asked for", quiet=True)
        if any("Sharding" in type(callback).__name__ for callback in self._callbacks):
            raise Uncacheable("XLA calls Python code to partition it", quiet=True)
        if "CompileOnly" in type(self._backend).__name__:
            raise Uncacheable("its devices are not present, so it could not be loaded", quiet=True)
        if self._spans_ranks and config.share_binary_between_hosts.value:
            # The other ranks would wait for ever for a first rank that has a hit.
            raise Uncacheable("jax_share_binary_between_hosts is set", quiet=True)
        key = self._jax_key
        if getattr(debug, FOLDER_OPTION):  # in JAX 0.10 the path of the user's folder is in its key
            options = copy.deepcopy(options)
            setattr(options.executable_build_options.debug_options, FOLDER_OPTION, "")
            cache = _compiler().compilation_cache
            key = cache.get_cache_key(self._module, self._devices, options, self._backend)
        inputs.value("traced program", key.encode())
        toolchain.add(inputs, self._backend, options)

    def describe(self) -> Mapping[str, str]:
        device, variables = self._devices.flat[0], environment.snapshot()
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
        if self._executable is not None:  # JAX's folder has answered
            return self._executable, self._seconds
        given = (artifact[_EXECUTABLE], self._targets, self._options)
        callbacks = [self._callbacks] if self._callbacks else []
        executable = self._backend.deserialize_executable(*given, *callbacks)
        self._serialised = given[0]
        if self._backend.platform == "cpu":
            serialised.remember(executable, given[0])
        return executable, artifact.meta["seconds"]

    def build(self, out: Output, inputs: Inputs) -> tuple[Any, int]:
        try:
            if out.is_wanted:
                is_fresh = bool(self._started)
                data = self._executable.serialize() if is_fresh else self._from_users_folder()
                out.add(_EXECUTABLE, data)
                out.meta["seconds"] = self._seconds
        except Exception as error:
            out.discard(f"XLA cannot serialise it ({cause(error)})")
        return self._executable, self._seconds

    def find(self, key: str, options: Any, theirs: Any, seconds: int | None) -> tuple[Any, Any]:
        self._jax_key, self._options = key, options
        self._executable, self._seconds = theirs, seconds or 0
        # Ranks compile together, so none may wait for another.
        lock = theirs is None and not self._spans_ranks and not has_several_ranks()
        try:
            found = self.lookup.get(self, lock=lock)
        except Miss:
            if theirs is None:
                self.lookup.compiling()
                self._prepare_compile()
            else:
                self.lookup.found_elsewhere("from JAX's own cache")
            return theirs, seconds
        self._is_ours = True
        if theirs is None:
            self._fill_users_folder(found[1])
        return found

    def keep(self, executable: Any) -> None:
        """Every rank stores its own, since each may have a folder of its own."""
        if self._jax_key and not self._is_ours:
            if self._executable is None:
                self._executable, self._seconds = executable, int(time.monotonic() - self._started)
            self.lookup.put(self, 0.0 if self._started else self._seconds * 1e3)

    def _from_users_folder(self) -> Any:
        cache = _compiler().compilation_cache
        data = cache.decompress_executable(cache._get_cache(self._backend).get(self._jax_key))
        return cache.extract_executable_and_time(data)[0]

    def _fill_users_folder(self, seconds: int) -> None:
        """As JAX would have, after compiling it."""
        jax, executable = _compiler(), SimpleNamespace(serialize=lambda: self._serialised)
        is_slow = seconds >= jax.config.persistent_cache_min_compile_time_secs.value
        if is_slow and jax.distributed.global_state.process_id == 0:
            with contextlib.suppress(Exception):
                put = jax.compilation_cache.put_executable_and_time
                put(self._jax_key, self.op, executable, self._backend, seconds)

    def _prepare_compile(self) -> None:
        """The keys are made, so these changes to the options are in neither."""
        self._started, options = time.monotonic(), self._options
        if self._backend.platform != "gpu" or settings().disable:
            return
        if self._spans_ranks:
            overrides = options.env_option_overrides
            if _SHARDING in environment.snapshot().get("XLA_FLAGS", "") + str(overrides):
                return
            # XLA divides its tuning among the ranks, and would wait for one that has a hit.
            options.env_option_overrides = [*overrides, (_SHARDING, False)]
            self.cleanup.callback(setattr, options, "env_option_overrides", overrides)
        debug = options.executable_build_options.debug_options
        enabled = _compiler().config.persistent_cache_enable_xla_caches.value or ""
        if not getattr(debug, FOLDER_OPTION) and (enabled == "all" or FOLDER_OPTION in enabled):
            with contextlib.suppress(OSError):
                fusions = Fusions(self.op, self._backend, self._devices.flat[0], options)
                self.cleanup.enter_context(fusions.in_folder(debug))
