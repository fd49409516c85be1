"""Which entries a command that moves them is to take."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import NamedTuple

from kernelcache._host import adapters
from kernelcache._host.settings import parse_target
from kernelcache._model.entry import SOURCES
from kernelcache._model.key import Address
from kernelcache._reports.entries import tiers
from kernelcache._reports.entries.names import matcher
from kernelcache._reports.failure import Failure
from kernelcache._store.local.directory import TOUCH_INTERVAL
from kernelcache._store.transfer import Transfer, with_companions

EXACTLY = "`kernelcache run --bundle FILE -- COMMAND` packs exactly what a job uses."


def _dsl(name: str) -> str:
    return adapters.named(name) or name.lower()


def _architecture(target: str) -> str:
    """Each DSL has its own spelling, and sm_90a runs where sm_90 does."""
    try:
        target = parse_target(target)
    except ValueError:
        return target
    return target.rstrip("af") if target.startswith("sm_") else target


class Selection(NamedTuple):
    """An entry must meet each option that is given, by any of its values."""

    names: tuple[str, ...]
    dsls: tuple[str, ...]
    targets: tuple[str, ...]
    used_within: float | None

    @property
    def is_everything(self) -> bool:
        return self == ((), (), (), None)

    def addresses(self, transfer: Transfer) -> list[Address]:
        """Of the cache folder and the layers."""
        among = [tiers.FolderTier(transfer.directory), *map(tiers.of_layer, transfer.layers)]
        found = [one for tier in among for one in tier.headers(tier.listed())]
        sound = {stored.address for stored, header in found if header}
        for stored, _ in found:
            if stored.address not in sound and self.is_everything:
                transfer.problems[stored.address] = "it is damaged: its header cannot be read"
        return self.among(found, " or ".join(tier.name for tier in among), "kernelcache ls")

    def among(self, found: Iterable[tiers.Described], place: str, lister: str) -> list[Address]:
        matchers = list(map(matcher, self.names))
        dsls, targets = set(map(_dsl, self.dsls)), set(map(_architecture, self.targets))
        # An entry's last use may be up to that interval later than its time says.
        since = time.time() - self.used_within - TOUCH_INTERVAL if self.used_within else 0.0
        headers, chosen = {}, []
        for stored, header in found:
            if header is None:
                continue
            headers[stored.address] = header
            target = header.inputs.get("target")
            if (
                # A list of sources has no DSL, and goes where its entries go.
                (header.kind != SOURCES or header.dsl)
                and (not matchers or any(matches(header.op) for matches in matchers))
                and (not dsls or _dsl(header.dsl) in dsls)
                # A tuning result may name only the GPU's model.
                and (not targets or not target or targets & {*map(_architecture, target.split())})
                and (not stored.used or stored.used >= since)
            ):
                chosen.append(stored.address)
        if not chosen and not self.is_everything:
            present = {header.dsl for header in headers.values()}
            present |= {header.parts.get("target", "") for header in headers.values()}
            raise Failure(
                f"no entry in {place} matches. `{lister}` lists them. "
                f"Their DSLs and targets: {', '.join(sorted(filter(None, present))) or 'none'}."
            )
        return with_companions(chosen, headers)
