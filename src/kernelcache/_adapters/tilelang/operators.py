"""The attributes of TVM's operators, such as the rule that lowers `exp` for CUDA.

They are read from TVM, so a change from before our import counts too. TVM does not tell which
Python function is behind a rule, so with one of the user's no kernel is cached.
"""

from __future__ import annotations

import functools
import sys
from itertools import compress, repeat
from operator import is_not
from typing import Any

import tvm_ffi
from tilelang import tvm

from kernelcache._adapters.tilelang import callbacks
from kernelcache.adapter import Inputs, Uncacheable, collector_paused, digest, wrap

_TARGETS = ("default", "cuda", "c", "llvm", "llvm.aarch64")
# All that a pass or a code generator asks for. A test compares them with TileLang's source.
ATTRIBUTES = (
    *(f"{target}.{rule}" for target in _TARGETS for rule in ("FLowerIntrinsic", "FLegalize")),
    *("TCallEffectKind", "TGlobalSymbol", "TVectorizable", "cuda.need_warp_shuffle"),
    *("TLOpBuilder", "TLOpBlockAnnotationHandler"),
)
_SETTERS = ("RegisterOpAttr", "RegisterOpLowerIntrinsic", "OpSetAttr", "OpResetAttr")
_unhooked: set[str] = set()


def install() -> None:
    for name in _SETTERS:
        wrap(tvm.ir._ffi_api, name, _set)
    wrap(tvm_ffi.core, "_get_global_func", _get)


def _get(original: Any, name: str, *args: Any) -> Any:
    """A program that takes a setter from TVM's registry calls it past our hook."""
    if str(name).removeprefix("ir.") in _SETTERS:
        _unhooked.add(name)
    return original(name, *args)


def _set(original: Any, *args: Any) -> Any:
    try:
        return original(*args)
    finally:
        _state.cache_clear()


def add(inputs: Inputs) -> None:
    """Raises Uncacheable."""
    state, users_rule = _state.__wrapped__() if _unhooked else _state()
    if users_rule:
        raise Uncacheable(f"the program has registered {users_rule} with TVM")
    inputs.value("attributes of TVM's operators", state)


@functools.cache
@collector_paused()
def _state() -> tuple[str, str]:
    """A digest of them all, or else the name of a rule that is not TVM's."""
    api = tvm.ir._ffi_api
    names = sorted(api.ListOpNames())
    operators = list(map(api.GetOp, names))
    # A native rule counts by where it is first used, so that one in another's place shows.
    rules: dict[int, str] = {}
    found = []
    for attribute in ATTRIBUTES:
        if not api.OpHasAttr(operators[0], attribute):
            continue
        values = list(map(api.OpGetAttr, operators, repeat(attribute)))
        is_set = map(is_not, values, repeat(None))
        for name, value in compress(zip(names, values, strict=True), is_set):
            place = f"{attribute} of {name}"
            if not isinstance(value, tvm_ffi.Function):
                found.append(f"{place}={getattr(value, 'value', value)}")
            elif callbacks.is_native(value) or _is_tvms(value, place):
                found.append(f"{place}={rules.setdefault(value.__chandle__(), place)}")
            else:
                return "", place
    return digest("\n".join(found))[:32], ""


def _is_tvms(rule: Any, place: str) -> bool:
    """TVM has one rule in Python for these targets. Importing its module would register it."""
    own = getattr(sys.modules.get("tvm.target.intrin"), "_rule_float_suffix", None)
    is_that = own is not None and place == "default.FLowerIntrinsic of tirx.exp"
    return is_that and callbacks.leads_to(rule, own)
