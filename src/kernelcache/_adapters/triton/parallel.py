"""Compiles the candidates of an autotuner on the worker pool.

Triton's own hook for this, `AsyncCompileMode`, binds the arguments on the caller's thread and hands
over each compile as a closure. We stand in for that mode, so that Triton keeps nothing of a compile
that fails. The launch of such a candidate then raises what it always would.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import triton
from triton.compiler import compiler
from triton.runtime import _async_compile, jit

from kernelcache._adapters.triton import kernels, launchers, toolchain
from kernelcache._adapters.triton.specialisation import Specialisation
from kernelcache.adapter import Trial, cause, pool, setting, warn_once, wrap


class _DeferredCompile(NamedTuple):
    compile: Callable[[], Any]
    # Puts the kernel into Triton's memory.
    finish: Callable[[Any], None]
    src: Any
    given: Specialisation


class _Collector(list[_DeferredCompile]):
    """In the place of an `AsyncCompileMode`. With no kernel from it, `run` returns at once."""

    def submit(self, _key: object, compile: Any, finish: Any, _clean_up: Any = None) -> None:
        held = inspect.getclosurevars(compile).nonlocals
        given = Specialisation.of(held["src"], held["target"], vars(held["options"]))
        self.append(_DeferredCompile(compile, finish, held["src"], given))


@functools.cache
def _install() -> None:
    # The mode's own key costs a hash of all of Triton, and a collector has no use for it.
    wrap(
        jit,
        "get_cache_key",
        lambda original, *args: (
            "" if type(_async_compile.active_mode.get()) is _Collector else original(*args)
        ),
    )


def compile_all(
    binds: Sequence[Callable[[], Any]],
    trials: Sequence[Trial],
    *,
    loads: bool,
    is_fatal: Callable[[Exception], bool],
) -> list[Any]:
    """The kernel of each `run(..., warmup=True)`, or None where its trial says why not.

    With `loads`, each is loaded on this thread while the others compile. Another thread might have
    another CUDA context.
    """
    _install()
    found: list[Any] = [None] * len(binds)
    waiting: list[tuple[int, _DeferredCompile]] = []

    def ended(index: int, kernel: Any, error: Exception | None) -> bool:
        found[index], trial = kernel, trials[index]
        try:
            trial.entry = getattr(getattr(kernel, "metadata_group", None), "entry", "")
            if loads and kernel is not None:
                launchers.load(kernel)
        except Exception as refusal:
            error = refusal
        if error is not None:
            trial.fail(error, is_own=isinstance(error, triton.OutOfResources))
        return error is not None and is_fatal(error)

    def compiled(place: int, kernel: Any, error: Exception | None) -> bool:
        index, deferred = waiting[place]
        if error is None:
            deferred.finish(kernel)
        return ended(index, kernel, error)

    for index, bind in enumerate(binds):
        kernel, error = _bound(bind, trials[index], collector := _Collector())
        if len(collector) == 1 and error is None:
            waiting.append((index, collector[0]))
            continue
        # A wrapper of the user's needs the kernel at once, or makes several, or we are at fault.
        if collector or (error is not None and trials[index].error is None):
            first, (kernel, error) = error, _bound(bind, trials[index], None)
            if first is not None and error is None and not collector:
                text = f"Triton's candidates compile one at a time ({cause(first)})."
                warn_once("parallel Triton", text)
        if ended(index, kernel, error):
            break
    if waiting:
        _run([(one, trials[index]) for index, one in waiting], compiled, loads)
    return found


def _bound(
    bind: Callable[[], Any], trial: Trial, collector: _Collector | None
) -> tuple[Any, Exception | None]:
    with setting(_async_compile.active_mode, collector), trial.running():
        return pool.attempt(bind)


def _run(waiting: list[tuple[_DeferredCompile, Trial]], compiled: pool.Done, loads: bool) -> None:
    device = triton.runtime.driver.active.get_current_device()
    # All candidates share one launcher. If it fails to build, loading a kernel will say so.
    first = launchers.builders(waiting[0][0].src) if loads else []
    tasks = [functools.partial(_compile, one, trial, device) for one, trial in waiting]
    in_forks = [functools.partial(_in_fork, one) for one, _ in waiting]
    pool.run(
        [*first, *tasks],
        lambda place, *outcome: place >= len(first) and compiled(place - len(first), *outcome),
        in_forks=[*first, *in_forks] if _can_fork(waiting[0][0]) else (),
    )


def _compile(deferred: _DeferredCompile, trial: Trial, device: Any) -> Any:
    """Triton's front end asks the driver about the current GPU, and each thread has its own."""
    driver = triton.runtime.driver.active
    if isinstance(device, int) and driver.get_current_device() != device:
        driver.set_current_device(device)
    with trial.running():
        return deferred.compile()


def _can_fork(deferred: _DeferredCompile) -> bool:
    """Not if someone's hook wants to see the compile, since it would run in the fork."""
    compile = deferred.given.function.compile
    is_only_ours = compile is compiler.compile and kernels.is_only_ours(compile)
    is_heard = toolchain.patches.found() or triton.knobs.compilation.listener is not None
    return is_only_ours and not is_heard


def _in_fork(deferred: _DeferredCompile, name: str) -> Any:
    triton.runtime.driver.set_active(_NoDriver(deferred.given.target))
    return kernels.compile_in_fork(deferred.compile, deferred.src, deferred.given, name)


class _NoDriver:
    """CUDA does not work in a fork. A compile that asks for more than this is left to the job."""

    def __init__(self, target: Any) -> None:
        self.get_current_target = lambda: target
