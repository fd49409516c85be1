"""The readable key of an instrumented call."""

from __future__ import annotations

import contextlib
import reprlib
from collections.abc import Callable
from typing import Any

from kernelcache._model.encoding import Encoder, show

KeyFn = Callable[..., object] | None


def custom_key(key_fn: KeyFn, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """None if there is no `key_fn`, or it fails."""
    with contextlib.suppress(Exception):  # the user's error, and the arguments then are the key
        if key_fn is not None:
            return str(key_fn(*args, **kwargs))
    return None


def default_key(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    named = (f"{name}={_shown(value)}" for name, value in sorted(kwargs.items()))
    return ", ".join([*map(_shown, args), *named])


def _shown(value: Any) -> str:
    with contextlib.suppress(Exception):  # a value of the user's need have no encoding
        return show(Encoder().encode(value))
    with contextlib.suppress(Exception):  # printing a tensor would wait for the GPU
        return f"{type(value).__name__}({value.dtype}, {tuple(value.shape)})"
    return reprlib.repr(value)
