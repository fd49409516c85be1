"""vLLM: the artifact that holds one rank's whole compiled model. Loading it skips Dynamo too.

vLLM's key has its config and its variables, and it checks the files that Dynamo traced. We add
what the trace read, the plugins, and all that a graph of `torch.compile` depends on.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import sys
import types
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any
from unittest import mock

from torch._dynamo import convert_frame
from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable as _OfTorch
from vllm import envs
from vllm.compilation import decorators, wrapper

from kernelcache._adapters.inductor import graphs
from kernelcache._adapters.inductor.beyond_key import frameworks, held, process
from kernelcache._adapters.inductor.beyond_key.sources import Sources
from kernelcache._adapters.vllm.reads import Reads, States
from kernelcache.adapter import (
    Artifact,
    Compile,
    Inputs,
    Miss,
    Output,
    Reason,
    SplitLookup,
    Uncacheable,
    cause,
    digest,
    has_several_ranks,
    is_bundling,
    is_on,
    require,
    setting,
    settings,
    tolerated,
    wrap,
    write_file,
)

NAME = "vllm"
# On a model: its artifact's path, and vLLM's own way to load that.
_OWN_CACHE = "_kernelcache_artifact"
_PLUGINS = ("vllm.general_plugins", "vllm.platform_plugins")

_current: ContextVar[_Rank | None] = ContextVar("vllm", default=None)


def check(_: Any) -> None:
    require(decorators, "_try_load_aot_compiled_fn", ["model", "aot_compilation_path"])
    require(wrapper, "TorchCompileWithNoGuardsWrapper.aot_compile")
    require(convert_frame, "fullgraph_capture")


def install(_: Any) -> None:
    wrap(decorators, "_try_load_aot_compiled_fn", _try_load)
    wrap(wrapper.TorchCompileWithNoGuardsWrapper, "aot_compile", _compile)
    wrap(convert_frame, "fullgraph_capture", _trace)


class _Rank(Compile[Any]):
    """One model, on one rank. Its key has an entry for each state of what its traces read."""

    dsl = NAME

    def __init__(self, model: Any, args: Any, kwargs: Any) -> None:
        self.op, self._model, self._call = type(model).__name__, model, (model, args, kwargs)
        self._path, self._load = vars(model).pop(_OWN_CACHE)
        self._config, self._sources = model.vllm_config, Sources(compilers={})
        # Why this model cannot be stored, as an earlier process has found out.
        self.refusal = ""
        self.to_verify: Artifact | None = None
        self._reads, self._graph, self._saved = Reads(), "", b""
        self._work = contextlib.ExitStack()

    def key(self, inputs: Inputs) -> None:
        compilation = self._config.compilation_config
        if compilation.mode.name == "VLLM_COMPILE" and not envs.VLLM_USE_MEGA_AOT_ARTIFACT:
            raise Uncacheable("VLLM_USE_MEGA_AOT_ARTIFACT is off", quiet=True)
        inputs.argument("rank", self._path.parent.name.removeprefix("rank_"))
        inputs.value("traced settings", self._path.parents[1].name)
        inputs.value("python", sys.version.split()[0])
        inputs.value("compiler vllm", frameworks.state_of(NAME))
        for point in (one for group in _PLUGINS for one in entry_points(group=group)):
            if (package := point.module.partition(".")[0]) != NAME and package in sys.modules:
                inputs.value(f"plugin {package}", frameworks.state_of(package))
        self._sources.add_to_key(inputs, "", None)
        passes = held.in_objects({"the compile's options": compilation.inductor_compile_config})
        states = {name: process.state_of(name, code) for name, code in passes.items()}
        if doubt := process.unreadable_in(states):
            raise Uncacheable(doubt)
        inputs.values(states)

    def describe(self) -> Mapping[str, str]:
        """What is behind vLLM's hash."""
        found = {f"variable {name}": str(one) for name, one in envs.compile_factors().items()}
        for name, part in vars(self._config).items():
            if hasattr(part, "compute_hash"):
                found[f"vLLM's {name}"] = digest(part.compute_hash())[:16]
        model = getattr(self._config.model_config, "hf_config", None)
        for name, one in getattr(model, "__dict__", {}).items():
            if isinstance(one, int | float | None):
                found[f"the model's {name}"] = str(one)
        return found

    def load(self, artifact: Artifact) -> Any:
        stored = json.loads(artifact["reads"])
        now = States(Reads(**stored["reads"]), *self._call)
        if changes := Reason.between(stored["states"], now.found):
            raise Miss(changes)
        if "model" not in artifact:
            self.refusal = artifact.meta["refusal"]
            raise Miss(self.refusal)
        if settings().verify:
            self.to_verify = artifact
            raise Miss("KERNELCACHE_VERIFY is set")
        write_file(self._path, artifact["model"])
        # vLLM calls this on what it loads, and on the CPU that is an object of torch's without it.
        with mock.patch.object(_OfTorch, "finalize_loading", lambda *_: None, create=True):
            loaded = self.from_vllms_folder()
        if loaded is None:
            raise Miss("vLLM refused the stored model, and its log says why")
        return loaded

    def from_vllms_folder(self) -> Any:
        if (loaded := self._load()) is not None:
            self._model.was_aot_compile_fn_loaded_from_disk = True
        return loaded

    def compile(self, run: Callable[[], Any]) -> Any:
        with setting(_current, self), self._work:
            compiled = run()
            try:
                is_on_cpu = self._config.device_config.device_type == "cpu"
                code = "cpp_fused" if is_on_cpu else "async_compile.triton("
                self._saved = self._sources.of_result(types.SimpleNamespace(source_code=code))[1]
                self.refusal = self.refusal or self._sources.doubt
            except Uncacheable as error:
                self.refusal = self.refusal or str(error)
        self._path.unlink(missing_ok=True)
        self._model.aot_compiled_fn = compiled
        self._model.save_aot_compiled_function()
        self._model.was_aot_compile_fn_loaded_from_disk = True  # or vLLM would save it again
        return compiled

    def note_trace(self, captured: Any) -> None:
        """Dynamo is done, and the back end is next."""
        module = captured.backend_input.graph_module
        self._work.enter_context(graphs.gathering(self._sources, module))
        self._graph = digest(module.code)
        self._reads = Reads.of(captured.graph_capture_output)

    def agrees_with(self, stored: Artifact) -> bool:
        return bool(self._graph == stored.meta["graph"])

    def build(self, out: Output, inputs: Inputs) -> None:
        states = States(self._reads, *self._call)
        if states.absent:
            self.refusal = (
                self.refusal or f"its trace read {states.absent[0]}, which we cannot find"
            )
        if not self._path.exists():
            out.discard("vLLM did not save it")
            return
        stored = {"reads": dataclasses.asdict(self._reads), "states": states.found}
        out.add("reads", json.dumps(stored).encode(), compress=True)
        out.meta |= {"graph": self._graph, "refusal": self.refusal}
        inputs.value("variant", states.found)
        for name in self._reads.variables:
            inputs.variable(name)
        for name in self._reads.modules:
            if name.partition(".")[0] not in (NAME, "torch", *sys.stdlib_module_names):
                inputs.file(str(sys.modules[name].__file__))
        if not self.refusal:
            if changes := inputs.restore(self._saved):
                out.discard(f"during the compile, {changes}")
            else:
                out.add("model", self._path.read_bytes())


def _try_load(original: Any, model: Any, path: str) -> Any:
    """vLLM's folder may be stale, so we answer later, when the call's arguments are known."""
    if not is_on(NAME) or not is_on("inductor") or settings().disable:
        return original(model, path)
    vars(model)[_OWN_CACHE] = Path(path), functools.partial(original, model, path)
    return None


def _compile(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    run = functools.partial(original, model, *args, **kwargs)
    if _OWN_CACHE not in vars(model):
        return run()
    rank = _Rank(model, args, kwargs)
    with SplitLookup(rank.op, NAME) as lookup:
        with contextlib.suppress(Miss):
            # Ranks may talk to each other while they compile, so none may wait for another.
            return lookup.get(rank, lock=not has_several_ranks())
        is_refused = rank.refusal or lookup.frame.why_not_stored() or lookup.frame.store is None
        may_ask_vllm = envs.VLLM_FORCE_AOT_LOAD or (is_refused and not is_bundling())
        if may_ask_vllm and (theirs := rank.from_vllms_folder()) is not None:
            lookup.found_elsewhere("from vLLM's own cache")
            return theirs
        lookup.compiling()
        if is_refused:
            return run()
        compiled = rank.compile(run)
        if rank.to_verify is not None:
            lookup.verified(rank.to_verify, agrees=rank.agrees_with(rank.to_verify))
        with tolerated(f"store vLLM's {rank.op}"):
            lookup.put(rank)
        if rank.refusal:
            lookup.frame.refuse(rank.refusal)
        return compiled


def _trace(original: Any, *args: Any, **kwargs: Any) -> Any:
    captured = original(*args, **kwargs)
    if (rank := _current.get()) is not None:
        try:
            rank.note_trace(captured)
        except Exception as error:
            rank.refusal = f"its trace could not be followed ({cause(error)})"
    return captured
