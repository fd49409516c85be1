"""Which entries `rm` and `gc --remote` delete."""

from __future__ import annotations

from collections.abc import Iterable

from kernelcache._model.entry import Header, stages_address
from kernelcache._model.key import Address
from kernelcache._reports.entries import folder
from kernelcache._reports.entries.names import matcher
from kernelcache._reports.entries.tiers import Stored
from kernelcache._reports.failure import Failure
from kernelcache._store.local import listing, trim
from kernelcache._store.local.directory import ENTRIES

# A shorter word, such as "add", is a mistyped name sooner than a key.
_MIN_KEY = 4


def named(
    place: str, files: list[listing.File], headers: Iterable[Header], names: Iterable[str]
) -> list[listing.File]:
    """The entries that the names and keys mean, and the shortcuts that would then dangle."""
    by_op: dict[str, list[str]] = {}
    targets: dict[str, str] = {}
    for header in headers:
        by_op.setdefault(header.op, []).append(header.address.name)
        if header.points_to:
            targets[header.address.name] = header.points_to.name
    chosen: set[str] = set()
    for name in names:
        ops = [name] if name in by_op else list(filter(matcher(name, strict=True), by_op))
        if ops:
            own = [entry for op in ops for entry in by_op[op]]
            # Another function may have compiled the same kernel first, and named it.
            chosen.update(own, (targets[entry] for entry in own if entry in targets))
        elif len(name) >= _MIN_KEY and (found := folder.with_key(name, files)):
            chosen.add(found.name)
        else:
            similar = sorted(filter(matcher(name), by_op))[:5]
            raise Failure(
                f"no function or key in {place} matches {name!r}. Nothing was deleted.",
                *([f"Similar functions: {', '.join(similar)}"] if similar else []),
            )
    chosen |= {stages_address(one).name for one in map(Address.parse, chosen) if one}
    return [file for file in files if file.name in chosen or targets.get(file.name) in chosen]


def newest_that_fit(found: list[Stored], max_size: int, max_files: int) -> list[Stored]:
    try:
        trim.check_fit([listing.File(s.used, s.size, ENTRIES, s.name) for s in found], max_size)
    except trim.TooSmall as error:
        raise Failure(f"{error}. Nothing was deleted. Give a size such as 10G.") from None
    kept: list[Stored] = []
    size = 0
    # One entry that could never fit must not take all older ones with it.
    for stored in (stored for stored in found if stored.size <= max_size):
        size += stored.size
        if size > max_size or len(kept) == max_files:
            break
        kept.append(stored)
    return kept
