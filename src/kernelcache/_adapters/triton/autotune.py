"""`@triton.autotune`: what its result depends on, and how its candidates are timed."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import triton
from triton.runtime import _async_compile, autotuner, jit

from kernelcache._adapters.autotuner import Timings
from kernelcache._adapters.triton import errors, launchers, toolchain
from kernelcache._adapters.triton.key import add_reached
from kernelcache._adapters.triton.scan import KERNEL, LINE, KernelScan, name_of
from kernelcache.adapter import (
    FULL,
    NOT_KNOWN,
    CompileForbidden,
    Inputs,
    Trial,
    Uncacheable,
    cause,
    digest,
    warn_once,
)

# Milliseconds, as `triton.testing.do_bench` has them by default.
_WARMUP, _REP = 25, 100
# A hook that names nothing else only resets and restores tensors. Triton's own are such, and
# subclasses bring their own.
_RESET_NAMES = {
    *("reset_to_zero", "restore_value", "restore_copies"),
    *("zero_", "clone", "copy_", "items"),
}


def _layers(kernel: Any) -> Iterator[Any]:
    """`autotune`, `heuristics` and the like, and last the function below them."""
    yield kernel
    while not isinstance(kernel, jit.JITFunction) and hasattr(kernel, "fn"):
        yield (kernel := kernel.fn)


def innermost(kernel: Any) -> Any:
    return list(_layers(kernel))[-1]


class TritonTimings(Timings):
    adapter = dsl = toolchain.NAME
    name_of = staticmethod(name_of)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._kernels: dict[int, Any] = {}
        self._is_warm = False

    @staticmethod
    def function_of(tuner: Any) -> Any:
        return innermost(tuner.fn)

    @staticmethod
    def is_supported() -> bool:
        return not (triton.knobs.runtime.interpret or toolchain.why_left_to_triton())

    def key(self, inputs: Inputs) -> None:
        scan = KernelScan()
        self._add_call(inputs, scan, is_loose=False)
        configs = [
            scan.describe(f"configuration {index}", sorted(config.all_kwargs().items()))
            for index, config in enumerate(self.configs)
        ]
        inputs.value("list of configurations", digest(configs)[:32])
        self._add_code(inputs, scan)

    def loose_key(self, inputs: Inputs) -> None:
        self._add_call(inputs, scan := KernelScan(), is_loose=True)
        self._add_code(inputs, scan)

    def call_digest(self) -> str:
        self._add_call(inputs := Inputs(), scan := KernelScan(), is_loose=False)
        add_reached(inputs, _reached(scan))
        return inputs.as_key("").address.digest

    def listed(self) -> list[tuple[str, str]]:
        def identity(config: Any) -> str:
            scan = KernelScan()
            text = scan.describe("configuration", sorted(config.all_kwargs().items()))
            return digest([text, _reached(scan)])[:32]

        return [(identity(config), str(config)) for config in self.configs]

    def _add_call(self, inputs: Inputs, scan: KernelScan, *, is_loose: bool) -> None:
        scan.describe(KERNEL, self.function)
        for parameter in self.function.params:
            name, value = parameter.name, self.named.get(parameter.name)
            is_constant = not is_loose and (parameter.is_constexpr or value is None)
            if name in self.named and (name in self.tuner.keys or is_constant):
                inputs.argument(name, scan.describe(name, value))
            elif dtypes := _dtypes(value):
                inputs.argument(name, dtypes)

    def _add_code(self, inputs: Inputs, scan: KernelScan) -> None:
        add_reached(inputs, _reached(scan))
        for layer in _layers(self.tuner.fn):
            for name, rule in layer.values.items() if _is_heuristics(layer) else ():
                # Without it, the winner is still checked before it is used.
                with contextlib.suppress(Uncacheable):
                    inputs.python(f"heuristic {name}", rule, tensors_by_type=True)
        target = triton.runtime.driver.active.get_current_target()
        toolchain.add(inputs, target, toolchain.variables(target), of_tuning=True)

    def _bind(self, index: int) -> Any:
        """Compiles, and launches nothing."""
        config = self.configs[index]
        given = dict(**self.kwargs | {"warmup": True}, **config.all_kwargs())
        # Of all that a hook may do, only a descriptor's block shape is part of the kernel.
        if config.pre_hook and any(map(_has_descriptor, self.named.values())):
            config.pre_hook(self.named | config.all_kwargs())
        return self.tuner.fn.run(*self.args, **given)

    def _can_bind(self) -> bool:
        """An autotuner below this one would benchmark."""
        return not any(isinstance(one, autotuner.Autotuner) for one in _layers(self.tuner.fn))

    def compile(self, indices: list[int], *, all_of_them: bool = False) -> None:
        from kernelcache._adapters.triton import parallel

        is_users_pool = _async_compile.active_mode.get() is not None
        if all_of_them or (self._can_bind() and not is_users_pool):
            found = parallel.compile_all(
                [functools.partial(self._bind, index) for index in indices],
                [self.trials[index] for index in indices],
                loads=not (all_of_them or self.kwargs.get("warmup")),
                is_fatal=lambda error: not (all_of_them or isinstance(error, errors.PASSED_OVER)),
            )
            self._kernels = dict(zip(indices, found, strict=True))
        # Compile-only mode goes on after an error that would end a real tuning, but not in silence.
        for error in [trial.error for trial in self.trials] if all_of_them else ():
            if not isinstance(error, (*errors.PASSED_OVER, CompileForbidden, type(None))):
                text = f"a candidate of {self.name} did not compile ({cause(error)})."
                warn_once(("candidate", self.name), text)

    def check_winner(self, index: int) -> None:
        if self._can_bind():
            with Trial().running():
                kernel = self._bind(index)
            kernel = kernel.result() if hasattr(kernel, "result") else kernel
            if kernel is not None:
                launchers.load(kernel)
                # Triton makes a constant of an argument that is 1, which no key of ours shows.
                if not self.tuning.is_shared and (why := _why_may_wait(kernel)):
                    raise RuntimeError(f"it may wait for another rank: {why}")

    def after_choice(self, config: Any) -> None:
        self.tuner.pre_hook(self.named | config.all_kwargs(), reset_only=True)

    def _own_benchmark(self) -> Callable[..., Any] | None:
        """Triton's, unless the user has put another in its place."""
        tuner = self.tuner
        if tuner._do_bench is not None or type(tuner)._bench is not autotuner.Autotuner._bench:
            return None
        usual = triton.runtime.driver.active.get_benchmarker()
        is_usual = "_bench" not in vars(tuner) and vars(tuner).get("do_bench", usual) == usual
        return usual if is_usual else None

    def can_shorten(self, count: int) -> bool:
        own = self._own_benchmark()
        return count > 1 and bool(own and {"warmup", "rep"} <= {*inspect.signature(own).parameters})

    def time(self, indices: list[int], effort: float) -> list[Any]:
        tuner, own, timings = self.tuner, self._own_benchmark(), []
        self.step.done, self.step.total = 0, len(indices)
        if own is not None:
            tuner = copy.copy(tuner)  # its hooks still belong to the first
        for index in indices:
            if own is not None:
                # The GPU has idled while the candidates compiled, and may have slowed its clock.
                warmup = _WARMUP * effort if self._is_warm else _WARMUP
                short = functools.partial(own, warmup=warmup, rep=_REP * effort)
                tuner.do_bench, self._is_warm = own if effort == FULL else short, True
            with self.trials[index].running():
                timings.append(tuner._bench(*self.args, config=self.configs[index], **self.kwargs))
            self.step.done += 1
        return timings

    def kernel_of(self, index: int) -> Hashable:
        """Many kernels have no loop for `num_stages` to change. The grid follows the keywords."""
        kernel, config = self._kernels.get(index), self.configs[index]
        if kernel is None or config.pre_hook:
            return index
        return kernel.kernel, kernel.packed_metadata, repr(config.kwargs)

    def has_hooks(self) -> bool:
        tuner, runtime = self.tuner, triton.knobs.runtime
        launch_hooks = (runtime.launch_enter_hook, runtime.launch_exit_hook)
        *wrappers, function = _layers(tuner.fn)
        return bool(
            tuner.user_defined_pre_hook
            or tuner.user_defined_post_hook
            or not (_only_resets(tuner.pre_hook, tuner) and _only_resets(tuner.post_hook, tuner))
            or any(config.pre_hook for config in self.configs)
            or self._own_benchmark() is None
            or not all(map(_is_heuristics, wrappers))
            or function.pre_run_hooks
            or any(getattr(chain, "calls", chain) for chain in launch_hooks)
        )

    def may_wait(self) -> str:
        for index, kernel in self._kernels.items():
            trial = self.trials[index]
            if kernel is None and not (trial.error and trial.is_own):
                return NOT_KNOWN
            if kernel is not None and (why := _why_may_wait(kernel)):
                return why
        return "" if self._kernels else NOT_KNOWN


def _why_may_wait(kernel: Any) -> str:
    from kernelcache._adapters.triton import waits

    return waits.why_may_wait(kernel)


def _reached(scan: KernelScan) -> dict[str, str]:
    """A winner stays when its kernel only moves in its file."""
    return {name: value for name, value in scan.finish().items() if not name.startswith(LINE)}


def _is_heuristics(layer: Any) -> bool:
    return type(layer) is autotuner.Heuristics


def _has_descriptor(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_has_descriptor, value))
    return hasattr(value, "block_shape")


def _dtypes(value: Any) -> str:
    """Triton's own key has a tensor's, but not those in a descriptor or a tuple."""
    if isinstance(value, tuple | list):
        items = list(map(_dtypes, value))
        return f"({', '.join(items)})" if any(items) else ""
    if hasattr(value, "dtype"):
        return str(value.dtype).removeprefix("torch.")
    return (
        f"descriptor of {_dtypes(getattr(value, 'base', None))}" if _has_descriptor(value) else ""
    )


def _only_resets(hook: Any, tuner: Any) -> bool:
    if not inspect.isfunction(hook):
        return False
    codes = [hook.__code__, *filter(inspect.iscode, hook.__code__.co_consts)]
    return (
        {name for code in codes for name in code.co_names} <= _RESET_NAMES
        and all(value is tuner for value in inspect.getclosurevars(hook).nonlocals.values())
        and not any(map(callable, hook.__defaults__ or ()))
    )
