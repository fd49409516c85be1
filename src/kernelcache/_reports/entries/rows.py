"""An entry as a listing shows it."""

from __future__ import annotations

from typing import NamedTuple

from kernelcache._model.entry import Header
from kernelcache._model.key import arguments_in
from kernelcache._reports.entries.tiers import Stored

# The kind of an entry whose header cannot be read.
DAMAGED = "damaged"


class Row(NamedTuple):
    """An entry in a listing. The fields are those of `ls --json`."""

    entry: str
    kind: str
    op: str
    dsl: str
    key: str
    target: str
    bytes: int
    cost_ms: float
    used: float
    # The cache folder, a layer, a bundle or the remote.
    tier: str

    @classmethod
    def of(cls, stored: Stored, header: Header | None) -> Row:
        header = header or Header(stored.address, kind=DAMAGED)
        key, target = arguments_in(header.inputs), header.inputs.get("target", "")
        about = (header.kind, header.op, header.dsl, key, target)
        return cls(
            stored.address.digest,
            *about,
            stored.size,
            header.cost_ms,
            stored.used,
            stored.tier.name,
        )
