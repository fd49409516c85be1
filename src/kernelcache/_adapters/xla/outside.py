"""Outside code that runs after JAX has made its key: passes inside XLA, and monkeypatches."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

from kernelcache._adapters.patches import Patches, UsersCode
from kernelcache.adapter import (
    Inputs,
    Tables,
    Uncacheable,
    is_library,
    require,
    when_imported,
    wrap,
)

_MODULE = "jax._src.xla_transform"
# All other code of JAX's has had its effect on the program, which the key holds.
_AFTER_THE_KEY = (
    *("backend_compile", "backend_compile_and_load"),
    *("_compile_and_write_cache", "_compile_and_share_module"),
)
_COMPILER = "jax._src.compiler"
_patches = Patches(
    ["jax"], lambda name: name == _COMPILER or name.removeprefix(f"{_COMPILER}.") in _AFTER_THE_KEY
)
# Each pass in its order, after its place: whether it is a plug-in's, its name and its stage.
_passes: list[tuple[tuple[Any, ...], UsersCode]] = []
_may_have_unseen_passes = False


def install() -> None:
    global _may_have_unseen_passes
    # Registering a pass starts the back ends.
    has_started = sys.modules["jax._src.xla_bridge"].backends_are_initialized()
    _may_have_unseen_passes = _MODULE in sys.modules and has_started
    when_imported("xla", _MODULE, _hook)


def _hook(module: Any) -> None:
    for ending in ("", "_c_api"):
        for verb, hook in (("register", _register), ("clear", _clear)):
            require(module._xla, name := f"{verb}_xla_transform{ending}")
            wrap(module._xla, name, functools.partial(hook, ending))


def _register(ending: str, original: Any, *args: Any) -> Any:
    result = original(*args)
    name, stage, callback = args[-3:]
    label = f"XLA pass {len(_passes)} ({name}, stage {stage}{ending})"
    _passes.append(((ending, name, stage), UsersCode(label, callback)))
    return result


def _clear(ending: str, original: Any, *args: Any) -> Any:
    _passes[:] = [one for one in _passes if one[0] != (ending, *args[-2:])]
    return original(*args)


def has_passes() -> bool:
    return bool(_passes)


def _found() -> list[UsersCode]:
    client = sys.modules["jax._src.lib"].xla_client.Client
    held = {name: one for name, one in vars(client).items() if "nanobind" not in str(type(one))}
    methods = Tables.outside_code(held, is_library)
    of_client = (UsersCode(f"monkeypatch of XLA's client: {text}", one) for text, one in methods)
    return [*_patches.found(), *of_client, *(code for _, code in _passes)]


def add(inputs: Inputs) -> None:
    if _may_have_unseen_passes:
        raise Uncacheable("a pass may have been given to XLA before kernelcache.enable()")
    _patches.require_copies()
    for code in _found():
        code.add(inputs)


@contextlib.contextmanager
def running(inputs: Inputs) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for code in _found():
            stack.enter_context(code.running(inputs))
        yield
