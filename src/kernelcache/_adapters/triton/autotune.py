"""What the result of `@triton.autotune` depends on."""

from __future__ import annotations

from typing import Any

import triton
from triton.runtime import jit

from kernelcache._adapters.triton import toolchain
from kernelcache._adapters.triton.key import add_reached
from kernelcache._adapters.triton.scan import LINE, KernelScan, name_of
from kernelcache._base.key import digest, to_json
from kernelcache._engine import tuners
from kernelcache.adapter import (
    Inputs,
)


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

    def key(self, call: tuners.Call, inputs: Inputs) -> None:
        tuner, scan, given = call.tuner, KernelScan(), call.named
        function = self.function(tuner)
        scan.describe("the kernel", function)
        for parameter in function.params:
            name, value = parameter.name, given.get(parameter.name)
            # The winner for other constexprs might not even fit on the GPU.
            if name in given and (name in tuner.keys or parameter.is_constexpr or value is None):
                inputs.argument(name, scan.describe(name, value))
            elif value is not None and hasattr(value, "dtype"):
                inputs.argument(name, str(value.dtype).removeprefix("torch."))
        configs = [
            scan.describe(f"configuration {index}", sorted(config.all_kwargs().items()))
            for index, config in enumerate(call.configs)
        ]
        inputs.value("list of configurations", digest(to_json(configs))[:32])
        add_reached(inputs, {n: v for n, v in scan.finish().items() if not n.startswith(LINE)})
        target = triton.runtime.driver.active.get_current_target()
        toolchain.add(inputs, target, toolchain.variables(target), of_tuning=True)

    def compile(self, call: tuners.Call, config: Any) -> None:
        given = {**call.kwargs, **config.all_kwargs()}
        if config.pre_hook:  # it may set a descriptor's block shape, which is part of the kernel
            config.pre_hook(call.named | given)
        call.tuner.fn.run(*call.args, **given | {"warmup": True})

    def after_hit(self, call: tuners.Call, config: Any) -> None:
        given = call.named | config.all_kwargs()
        call.tuner.pre_hook(given, reset_only=True)
