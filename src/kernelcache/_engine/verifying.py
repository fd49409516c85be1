"""KERNELCACHE_VERIFY: builds what is stored already, and compares."""

from __future__ import annotations

from typing import TypeVar

from kernelcache._engine.compile import Artifact, Compile, Output, Policy
from kernelcache._engine.frame import Frame
from kernelcache._host.messages import warn_once
from kernelcache._inputs.inputs import Inputs
from kernelcache._model.reason import Cause, Reason

_T = TypeVar("_T")


def build(frame: Frame, compile: Compile[_T], policy: Policy, stored: Artifact) -> _T:
    """Returns the new result. An entry that differs from it is removed."""
    out = Output(is_wanted=True, refuse=frame.refuse)
    # The user asked for this compile, so `on_compile` does not apply to it.
    with frame.timing("compile" if policy.work == "compile" else "trace"):
        value = compile.build(out, Inputs())
    if policy.work == "compile":
        frame.did_compile()
    report(frame, stored, agrees=compile.agrees(out, stored))
    return value


def report(frame: Frame, stored: Artifact, *, agrees: bool) -> None:
    account, address = frame.account, stored.header.address
    account.entry = account.entry or address.digest
    account.reason = Reason(Cause.VERIFIED if agrees else Cause.STALE)
    if not agrees and frame.store is not None:
        frame.store.remove(address)
        warn_once(
            address,
            f"KERNELCACHE_VERIFY found a mismatch: the shortcut of {frame.op}({frame.text()}) was "
            "stale, and is dropped. The function depends on something that a shortcut cannot see. "
            "Name it with depends_on(), or use shortcut=False.",
        )
