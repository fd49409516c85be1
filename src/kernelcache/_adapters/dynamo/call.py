"""One call of Dynamo's compiler, and what is known about it before any trace: the key."""

from __future__ import annotations

import functools
import inspect
import json
import re
import sys
import warnings
from collections.abc import Mapping
from types import CodeType
from typing import Any

import torch
from torch._dynamo import cache_size, convert_frame, pgo, variables
from torch._functorch._aot_autograd import autograd_cache
from torch.fx.experimental import _config as shapes_config

from kernelcache._adapters.dynamo import graphs, interpreter, running
from kernelcache._adapters.dynamo.describer import (
    Describer,
    is_module_scope,
    name_of,
    refused,
    short,
)
from kernelcache._adapters.inductor import described
from kernelcache._adapters.inductor.beyond_key.owners import home, is_outside
from kernelcache.adapter import Inputs

# Raise it when an entry that an earlier release stored must no longer be used.
_RULES = 5
# They name this host's folders.
_NO_INPUTS = ("debug_dir_root", "base_dir")
# With one of these on, the user wants the trace itself, or ranks talk to each other during it.
_NEED_A_TRACE = (
    *("enable_compiler_collectives", "error_on_recompile", "caching_precompile", "repro_after"),
    *("verify_correctness", "replay_record_enabled", "compiled_autograd"),
)


class FrameCall:
    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self.arguments = arguments
        self.code: CodeType = arguments["code"]
        self.scope: dict[str, Any] = arguments["globals"]
        self.variables: dict[str, Any] = dict(arguments["locals"])
        # The variants that the frame has in this process.
        self.earlier = arguments.get("cache_entries", arguments["cache_entry"])
        self.backend, self._buckets = _innermost(arguments["compiler_fn"]), None
        splitter: Any = getattr(self.backend, "__self__", None)
        if type(splitter).__name__ == "DDPOptimizer":
            self._buckets = splitter.first_bucket_cap, splitter.bucket_bytes_cap
            self.backend = _innermost(splitter.backend_compile_fn)
        self._details: Any = None

    @property
    def is_for_inductor(self) -> bool:
        return type(self.backend) is torch._TorchCompileInductorWrapper

    def seen_sizes(self) -> dict[str, Any]:
        """Dynamo's own record, by which a size that has changed once becomes dynamic."""
        takes_closure = "closure" in inspect.signature(pgo.CodeId.make).parameters
        name = pgo.CodeId.make(self.code, *[self.arguments["closure"]] * takes_closure)
        return pgo.get_code_state()[name].automatic_dynamic  # type: ignore[no-any-return]

    def add_key(self, inputs: Inputs) -> None:
        """Raises Uncacheable."""
        if why := self._why_traced():
            raise refused(why)
        describer, code = Describer(), self.code
        unnamed = code.replace(co_name=_without_line(code.co_name))
        place = self.scope.get("__name__"), is_module_scope(self.scope)
        inputs.value(
            _without_line(getattr(code, "co_qualname", code.co_name)),
            short((describer.code(unnamed), code.co_linetable, place)),
        )
        kinds = sorted((name, name_of(type(value))) for name, value in self.variables.items())
        inputs.value("the types of its arguments", short(kinds))
        if self.backend.dynamic is None:
            earlier = sorted(map(repr, self.seen_sizes().items()))
            inputs.value("the sizes of earlier calls", short(earlier))
        inputs.value(
            "fullgraph and dynamic", str((self.arguments["one_graph"], self.backend.dynamic))
        )
        inputs.value("the bytes in DDP's first bucket and in the others", str(self._buckets))
        for module in (torch._dynamo.config, torch.compiler.config, shapes_config):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # reading a deprecated option warns
                values = {n: getattr(module, n) for n in module._config if n not in _NO_INPUTS}
            inputs.value(
                module.__name__, short([(n, describer.outline(values[n])) for n in values])
            )
        inputs.values(_switches(describer))
        inputs.value("Dynamo's own functions", interpreter.state())
        inputs.value("python", sys.version.split()[0])
        inputs.value("traced for", self._key_of_an_empty_graph())
        inputs.value("the rules for stored traces", _RULES)

    def describe(self) -> dict[str, str]:
        return described.describe(self._details) if self._details is not None else {}

    def _why_traced(self) -> str:
        given, config, hooks = self.arguments, torch._dynamo.config, self.arguments["hooks"]
        callbacks, logs = torch._dynamo.callback_handler, torch._logging._internal
        functorch = torch._C._functorch
        conditions = {
            "it is being exported": given["export"] or given.get("package"),
            "torch's caches are off": torch.compiler.config.force_disable_caches,
            "Dynamo has a hook or a callback": any(vars(hooks).values())
            or convert_frame._bytecode_hooks
            or callbacks.start_callbacks
            or callbacks.end_callbacks,
            "torch is logging": logs.log_state.get_log_level_pairs()
            or any(logs.log_state.artifact_names)
            or getattr(logs.LOG_TRACE_HANDLER, "root_dir", None),
            "a debugger or coverage is attached": running.is_watched_by_others(),
            "a transform or a saved-tensor hook is on": functorch.peek_interpreter_stack()
            or torch._C._autograd._top_saved_tensors_default_hooks(True)
            or torch._dynamo.compiled_autograd.in_compiled_autograd_region,
            "a torch function mode is active": any(
                type(mode) is not torch.utils._device.DeviceContext
                for mode in torch.overrides._get_current_function_mode_stack()
            ),
            "it has reached Dynamo's recompile limit": cache_size.exceeds_recompile_limit(
                given["cache_size"], given["compile_id"]
            )[0],
            "a CUDA graph is being captured": torch.cuda.is_initialized()
            and torch.cuda.is_current_stream_capturing(),
            **{f"config {name} is on": getattr(config, name, None) for name in _NEED_A_TRACE},
        }
        return next((why for why, holds in conditions.items() if holds), "")

    def _key_of_an_empty_graph(self) -> str:
        """That is all in torch's key but the graph: its source, the GPU, and every option."""
        graph = _empty_graph()
        with graphs.as_for_a_compile(self.backend):
            try:
                self._details = autograd_cache.AOTAutogradCacheDetails(graph, [], None, {})
                vars(self._details).pop("cpp_runtime_thread_count", None)  # see `_switches`
                return str(autograd_cache.AOTAutogradCachePickler(graph).get_hash(self._details))
            except (
                autograd_cache.BypassAOTAutogradCache,
                autograd_cache.BypassFxGraphCache,
            ) as why:
                raise refused(f"torch cannot cache its graphs ({why})") from None


def _without_line(name: str) -> str:
    """The code after a graph break has a line number in its name."""
    return re.sub(r"_at_\d+", "", name)


def _innermost(backend: Any) -> Any:
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    return backend


@functools.cache
def _empty_graph() -> Any:
    graph = torch.fx.Graph()
    graph.output(())
    return torch.fx.GraphModule(torch.nn.Module(), graph)


def _switches(describer: Describer) -> dict[str, str]:
    """What Dynamo guards for every frame, or takes for granted."""
    found = json.loads(torch._C._dynamo.guards.GlobalStateGuard().__getstate__())
    # Hosts differ in this. It shapes only code for the CPU, whose own entry checks it.
    del found["num_threads"]
    hooks = vars(torch.nn.modules.module).items()
    polyfills = variables.PolyfilledFunctionVariable._get_polyfill_handlers().values()
    found |= {
        "default device": [
            str(m.device) for m in torch.overrides._get_current_function_mode_stack()
        ],
        "default_dtype": torch.get_default_dtype(),
        "inference mode": torch.is_inference_mode_enabled(),
        "forward AD level": torch.autograd.forward_ad._current_level,
        "error_on_graph_break": torch._dynamo.utils._get_error_on_graph_break(),
        "global module hooks": [
            len(v) for n, v in hooks if n[:8] == "_global_" and hasattr(v, "keys")
        ],
        "substitute_in_graph": sorted(
            describer.outline(one) for one in polyfills if is_outside(home(inspect.unwrap(one)))
        ),
    }
    return {name: str(value) for name, value in found.items()}
