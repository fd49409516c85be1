"""What the result of `@triton.autotune` depends on."""

from __future__ import annotations

from typing import Any

import triton
from triton.runtime import jit

from kernelcache._adapters import tuners
from kernelcache._adapters.triton import key, toolchain
from kernelcache._adapters.triton.reach import LINE, Reach, name_of
from kernelcache._core.key import ARGUMENT, digest, to_json


def innermost(kernel: Any) -> Any:
    """The function below `autotune`, `heuristics` and the like."""
    while not isinstance(kernel, jit.JITFunction) and hasattr(kernel, "fn"):
        kernel = kernel.fn
    return kernel


class Triton:
    adapter = dsl = toolchain.NAME

    def function(self, tuner: Any) -> Any:
        return innermost(tuner.fn)

    def name(self, function: Any) -> str:
        return name_of(function)

    def may_share(self) -> bool:
        return not (triton.knobs.runtime.interpret or toolchain.why_left_to_triton())

    def is_forced(self) -> bool:
        return False

    def parts(self, call: tuners.Call) -> dict[str, str]:
        tuner, reach, parts = call.tuner, Reach(), {}
        function = self.function(tuner)
        reach.describe("the kernel", function)
        given = call.named
        for parameter in function.params:
            name, value = parameter.name, given.get(parameter.name)
            # The winner for other constexprs might not even fit on the GPU.
            if name in given and (name in tuner.keys or parameter.is_constexpr or value is None):
                parts[ARGUMENT + name] = reach.describe(name, value)
            elif value is not None and hasattr(value, "dtype"):
                parts[ARGUMENT + name] = str(value.dtype).removeprefix("torch.")
        configs = [
            reach.describe(f"configuration {index}", sorted(config.all_kwargs().items()))
            for index, config in enumerate(call.configs)
        ]
        parts["list of configurations"] = digest(to_json(configs))[:32]
        facts = {name: v for name, v in reach.finish().items() if not name.startswith(LINE)}
        facts = key.bounded(facts)
        target = triton.runtime.driver.active.get_current_target()
        settings = toolchain.variables(target)
        # Tuning keys have no parts that are only shown, and a masked value is still exact.
        parts |= toolchain.parts(target, settings, of_tuning=True)
        return facts | key.shown_constants(facts) | parts

    def compile(self, call: tuners.Call, config: Any) -> None:
        given = {**call.kwargs, **config.all_kwargs()}
        if config.pre_hook:  # it may set a descriptor's block shape, which is part of the kernel
            config.pre_hook(call.named | given)
        call.tuner.fn.run(*call.args, **given | {"warmup": True})

    def after_hit(self, call: tuners.Call, config: Any) -> None:
        given = call.named | config.all_kwargs()
        call.tuner.pre_hook(given, reset_only=True)
