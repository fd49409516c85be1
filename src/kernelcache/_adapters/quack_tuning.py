"""quack's autotuner, whose own key has neither the GPU model nor the source."""

from __future__ import annotations

import functools
import inspect
from types import ModuleType
from typing import Any

from kernelcache._adapters.cute import toolchain
from kernelcache._base import environment
from kernelcache._base.encoding import Encoder, module_name, show
from kernelcache._base.errors import Unencodable
from kernelcache._base.key import digest, to_json
from kernelcache._engine import hooks, tuners
from kernelcache._inputs import files
from kernelcache.adapter import (
    Inputs,
)


@functools.cache
def install(module: ModuleType) -> None:
    """Takes `quack.autotuner`. Raises Unsupported."""
    tuners.check(hooks.require(module, "Autotuner"), "__call__")
    tuners.install(module.Autotuner, _Quack())
    hooked = module.Autotuner.check_disk_cache
    # Dynamo must not trace ours either. It would unwrap anything but a new function.
    module.Autotuner.check_disk_cache = module.torch.compiler.disable(
        lambda *args, **kwargs: hooked(*args, **kwargs)
    )


class _Quack:
    adapter, dsl = "quack", "cutedsl"

    def function(self, tuner: Any) -> Any:
        return tuner.fn

    def name(self, function: Any) -> str:
        name = getattr(function, "__qualname__", type(function).__name__)
        return f"{module_name(getattr(function, '__module__', None))}.{name}"

    def may_share(self) -> bool:
        return True

    def is_forced(self) -> bool:
        return bool(environment.snapshot().get("QUACK_FORCE_CACHE_UPDATE"))

    def key(self, call: tuners.Call, inputs: Inputs) -> None:
        for name, value in call.named.items():
            if (text := _argument(value, name in call.tuner.keys)) is not None:
                inputs.argument(name, text)
        configs = [_text(config.all_kwargs()) for config in call.configs]
        inputs.value("list of configurations", digest(to_json(configs)))
        inputs.value("compiler cutlass", toolchain.compiler())
        inputs.value("source", _source(call.tuner.fn))
        inputs.package("quack")

    def compile(self, call: tuners.Call, config: Any) -> None:
        call.tuner.fn(*call.args, **call.kwargs, **config.all_kwargs())

    def after_hit(self, call: tuners.Call, config: Any) -> None:
        """quack's benchmark leaves nothing behind that a kernel may rely on."""


def _argument(value: Any, is_key: bool) -> str | None:
    if hasattr(value, "stride") and hasattr(value, "dtype"):
        layout = tuple(min(stride, 2) for stride in value.stride())
        return f"{value.dtype} of shape {tuple(value.shape)} and layout {layout}"
    # A switch picks another kernel, on which the winner might not even run.
    return _text(value) if is_key or value is None or isinstance(value, (bool, str)) else None


def _text(value: Any) -> str:
    try:
        return show(Encoder().encode(value))
    except Unencodable:
        if " at 0x" in repr(value):
            raise
        return repr(value)


def _source(function: Any) -> str:
    """Of the tuned function's file. Every configuration computes the same, so this is enough."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        raise Unencodable("the tuned object has no source")
    return files.source_digest(code.co_filename) or digest(code.co_code)
