"""The attributes that a program has set on Triton's objects. A kernel can read any of them."""

from __future__ import annotations

import functools
from collections.abc import Set
from typing import Any

from triton import language
from triton.runtime import jit

# What Triton itself keeps in a JIT function: its definition, and the state of its launches.
_USUAL = {
    *("fn", "signature", "raw_src", "_src", "starting_line_number", "_fn_name", "module"),
    *("file_name", "def_file_line_number", "def_file_col_number", "params", "arg_names"),
    *("constexprs", "noinline", "do_not_specialize", "do_not_specialize_on_alignment"),
    *("hash", "_hash_lock", "used_global_vals", "device_caches", "kernel", "pre_run_hooks"),
    *("repr", "_repr", "launch_metadata", "CompiledKernel", "compile", "ASTSource"),
    *("__doc__", "__qualname__", "__globals__", "__module__", "__orig_class__", "__wrapped__"),
}
_CLASSES = (language.tensor, language.dtype, jit.JITCallable, jit.JITFunction)
_PLAIN = (bool, int, float, str, tuple, list, dict, language.dtype)
_ABSENT = object()


def of_function(function: Any) -> dict[str, Any]:
    """Of a JIT function or a `constexpr_function`, and of the Python function inside it."""
    first = {"debug": None, "version": None, "__name__": function.fn.__name__}
    return {
        prefix + name: fields[name]
        for prefix, fields in (("", vars(function)), ("fn.", getattr(function.fn, "__dict__", {})))
        for name in sorted(fields.keys() - _USUAL)
        if fields[name] is not first.get(name, _ABSENT)
    }


def of_types(words: Set[str]) -> dict[str, Any]:
    """Those with these names that any value leads to, as in `x.dtype.limit`.

    A method that was added to one of the classes counts as a monkeypatch.
    """
    found = {
        f"tl.{kind.__name__}.{name}": value
        for kind in _CLASSES
        for name in sorted(words & vars(kind).keys())
        if isinstance(value := vars(kind)[name], _PLAIN)
    }
    for dtype, first in _dtypes():
        if (fields := vars(dtype)) != first:
            changed = (n for n in words & fields.keys() if fields[n] != first.get(n, _ABSENT))
            found |= {f"tl.{dtype}.{name}": fields[name] for name in sorted(changed)}
    return found


@functools.cache
def _dtypes() -> list[tuple[Any, dict[str, Any]]]:
    """Each with the fields of a new one."""
    shared = {id(one): one for one in vars(language.core).values() if type(one) is language.dtype}
    return [(one, vars(language.dtype(one.name))) for one in shared.values()]
