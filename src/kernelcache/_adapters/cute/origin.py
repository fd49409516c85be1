"""Where a compiled function came from."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from kernelcache._inputs.python.recipe import StandIn
from kernelcache._model.decoding import decode
from kernelcache._model.key import Address
from kernelcache.adapter import (
    Artifact,
)

if TYPE_CHECKING:
    from kernelcache._inputs.python.scan import Scan

STATE = "state"


class Origin(StandIn):
    """Marks a compiled function with its entry. `wrapper` is how tvm-ffi takes keywords."""

    __slots__ = ("address", "shortcut", "wrapper")
    COUNTED = ("address",)

    def __init__(
        self, address: Address, wrapper: Any = None, shortcut: Artifact | None = None
    ) -> None:
        self.address = address
        self.wrapper = wrapper
        self.shortcut = shortcut

    def describe_to(self, scan: Scan, name: str) -> object:
        scan.packages.add("cutlass")
        return self.address.name


def wrapper_arguments(call: dict[str, Any]) -> dict[str, Any]:
    return {
        "arg_names": call["names"],
        "arg_defaults": decode(call["defaults"]),
        "kwonly_names": call["keywords"],
        "kwonly_defaults": decode(call["keyword_defaults"]),
        "map_dataclass_to_tuple": call["dataclasses"],
    }
