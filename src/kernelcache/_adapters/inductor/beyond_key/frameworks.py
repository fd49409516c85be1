"""Frameworks that put too much code into torch for a scan to follow. They count by their files."""

from __future__ import annotations

import functools
from types import FunctionType
from typing import Any

from kernelcache._adapters.inductor.beyond_key.owners import home
from kernelcache.adapter import Inputs

# vLLM's own keys hold the settings that its ops, passes and patches of torch read.
_FRAMEWORKS = ("vllm",)


def _is_not_python(name: str) -> bool:
    return "." in name and not name.endswith(".py")


@functools.cache
def state_of(package: str) -> str:
    """Without its native libraries, which are large, and hold kernels that a graph only calls."""
    return Inputs().package(package, skip=_is_not_python)


def owns(thing: Any) -> bool:
    return home(thing).partition(".")[0] in _FRAMEWORKS


def stand_in(thing: Any) -> Any:
    """What a scan is to describe in place of `thing`."""
    if not owns(thing):
        return thing
    named = thing if isinstance(thing, FunctionType | type) else type(thing)
    return state_of(home(thing).partition(".")[0]), home(thing), named.__qualname__


def without_theirs(code: list[Any]) -> list[Any]:
    """Of nested lists. What is left is observed while it runs."""
    return [without_theirs(one) if type(one) is list else one for one in code if not owns(one)]
