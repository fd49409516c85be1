"""Keeps ranks apart where the rank may have shaped a graph, and together where they talk.

Ranks that talk during a compile would wait for ever for one that has a hit. So such a compile is
stored nowhere, and they all make it again.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist

from kernelcache.adapter import Kind, collectives_begun, torchs_groups

# With one of these options, a graph with no collective may still compile differently in a group.
_OPTIONS = re.compile(r"distributed|rank|collective|comm(s|_|$)|spmd", re.IGNORECASE)


def _place(name: str) -> str:
    """Of this process in a group, which by default is that of all."""
    groups = torchs_groups()
    group = groups.get(name) if name or not groups else dist.group.WORLD
    if group is None:
        return ""
    members = dist.get_process_group_ranks(group) if name else dist.get_world_size()
    return f"{dist.get_rank()} of {members} on {dist.get_backend(group)}"


RANK = Kind("torch rank", _place)


def groups_named_by(node: Any) -> set[str]:
    """For a collective. Inductor's passes put the rank into such a graph, as an offset."""
    names = {one for one in (*node.args, *node.kwargs.values()) if type(one) is str}
    return {"", *(names & torchs_groups().keys())}


def for_options(names: Iterable[str]) -> dict[str, str]:
    """Key parts, given the names of the options and variables that are set."""
    if torchs_groups() and any(map(_OPTIONS.search, names)):
        return {"the number of ranks": f"{dist.get_world_size()} on {dist.get_backend()}"}
    return {}


class Talk:
    """Listens from now until `stop`."""

    # How many compiles have talked. A training graph's entry waits for its backward compile.
    _count = 0

    def __init__(self) -> None:
        self._earlier, self._before = Talk._count, collectives_begun()
        self._is_listening = True

    def has_happened(self, *, may_have: bool = False) -> bool:
        """With `may_have`, a backend that does not count its collectives is taken to have."""
        if self._is_listening:
            now = collectives_begun()
            is_blind = may_have and not all(now.values()) and dist.get_backend() != "fake"
            Talk._count += now != self._before or is_blind
        return Talk._count != self._earlier

    def stop(self) -> None:
        self.has_happened()
        self._is_listening = False
