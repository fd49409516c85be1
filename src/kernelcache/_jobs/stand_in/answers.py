"""The stand-in's answers, and what they mean for a shortcut.

Code that asks about the GPU has the GPU's model in its shortcut's key. We put the profile's model
there, so that the GPU's host hits with no trace. That is right only while each answer is the one
that the card would give. After a guess, the host must trace, and the exact key decides.
"""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Iterator, Mapping

from kernelcache._engine.frame import enclosing
from kernelcache._host import target
from kernelcache._host.environment import DEVICE
from kernelcache._host.profiles import Profile, of_target
from kernelcache._model.reason import Cause, Reason

# Those of `_inputs.process.DEVICE_QUERIES` that we answer, by the way that they come to us.
TORCH = ("get_device_properties", "mem_get_info")
IDENTITY = ("get_device_name", "get_device_capability", "is_bf16_supported", *TORCH)
DRIVER = (
    *("cuDeviceGetAttribute", "cudaDeviceGetAttribute", "cudaGetDeviceProperties"),
    *("get_device_attribute", "get_device_info", "HardwareInfo"),
)
_ANSWERED = {
    *IDENTITY,
    *DRIVER,
    *("cuDeviceGetName", "get_compute_capability_major_minor", "detect_gpu_arch"),
    *("get_current_target", "gcnArchName"),
}
# A cluster lies within one group of about this many multiprocessors, and each card has its own.
_GROUP = 16

# The queries that have led to a guess. A library may have kept that answer for later compiles.
_guessed: set[str] = set()
_given = os.environ.get(DEVICE, "")


def profile() -> Profile:
    return _profile(target.chosen)


@functools.cache
def _profile(chosen: str | None) -> Profile:
    """One with no name follows the target, which the program may change."""
    given = Profile.from_dict(json.loads(_given))
    return given if given.name else of_target(chosen) or given


def model(queries: set[str]) -> str | None:
    """For the key of code that names these queries. None: this host's own."""
    name = profile().name
    if queries & _guessed or (name and queries - _ANSWERED):
        return f"a guess at {name or profile().arch}"
    return name or None


def guess(what: str, queries: tuple[str, ...]) -> None:
    _guessed.update(queries)
    if (now := enclosing()) is not None:
        why = f"the GPU's {what.replace('_', ' ')} is only a guess"
        now.refuse(Reason(Cause.NO_SHORTCUT, why))


def value(name: str, queries: tuple[str, ...]) -> int | None:
    """None if the profile lacks it. The caller may then fall back on something else."""
    known = profile()
    if not known.name or name in known.approximate or name not in known.values:
        guess(name, queries)
    return known.values.get(name)


def device_name() -> str:
    if not profile().name:
        guess("name", IDENTITY)
    return profile().name or f"NVIDIA {profile().arch}"


def capability() -> tuple[int, int]:
    value("compute_capability_major", IDENTITY)
    return profile().capability


def clusters(size: int) -> int:
    """How many clusters of this size run at once, with one block on each multiprocessor."""
    name, queries = f"clusters of {size}", ("HardwareInfo",)
    count = value("multiprocessor_count", queries) or 0
    if size <= 2 and name not in profile().values:  # multiprocessors come in pairs
        return count // size
    found = value(name, queries)
    return (count - count % _GROUP) // size if found is None else found


class Properties(Mapping[str, int]):
    """A library's own names for the profile's values. Only one that is read can be a guess."""

    def __init__(self, names: Mapping[str, str], queries: tuple[str, ...]) -> None:
        self._names, self._queries = names, queries

    def __getitem__(self, key: str) -> int:
        found = value(self._names[key], self._queries)
        if found is None:
            raise KeyError(key)
        return found

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
