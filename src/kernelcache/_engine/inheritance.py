"""Brings the caller's settings into the threads and processes of a library's pools."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from kernelcache._engine import activation
from kernelcache._host import adapters
from kernelcache._host.settings import config


def with_settings(function: Callable[..., Any], *leave_out: str) -> functools.partial[Any]:
    """For a process pool. Workers live long: they may be older than `enable` or `override`."""
    variables = config.as_variables(leave_out=leave_out)
    if not adapters.enabled:
        variables[f"{config.PREFIX}ADAPTERS"] = "none"
    return functools.partial(_in_worker, variables, function)


def for_children(variables: Mapping[str, str], *leave_out: str) -> dict[str, str]:
    """The variables for a Python that a library starts with a PYTHONPATH of its own."""
    paths = filter(None, (activation.SITE, variables.get("PYTHONPATH")))
    return {**variables, **config.as_variables(leave_out=leave_out), "PYTHONPATH": ":".join(paths)}


def _in_worker(variables: Mapping[str, str], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    config.adopt(variables)
    activation.start()
    return function(*args, **kwargs)
