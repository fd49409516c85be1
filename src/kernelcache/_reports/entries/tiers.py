"""The tiers as commands see them: folders and bundles here, and the remote in `remote_tier`.

Looking makes nothing, and does not count as a use.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from kernelcache._host.settings.config import settings
from kernelcache._model.blob import Data
from kernelcache._model.entry import Entry, Header, parse_header
from kernelcache._model.errors import BadEntry, cause
from kernelcache._model.key import Address
from kernelcache._reports import terminal
from kernelcache._reports.entries import folder
from kernelcache._reports.failure import Failure
from kernelcache._store import layers
from kernelcache._store.bundle import BadBundle, Bundle, why_not
from kernelcache._store.local import listing
from kernelcache._store.local.directory import ENTRIES, Directory
from kernelcache._store.signing import Keys


class Stored(NamedTuple):
    """An entry in a tier's listing."""

    tier: Tier
    address: Address
    size: int
    used: float

    @property
    def name(self) -> str:
        return self.address.name


# The header is None if it is damaged.
Described = tuple[Stored, Header | None]


class Tier(Protocol):
    name: str

    def listed(self) -> list[Stored]: ...

    def headers(self, among: Sequence[Stored]) -> Iterator[Described]:
        """An entry that has gone meanwhile is left out."""

    def get(self, address: Address) -> Data | None:
        """Not yet verified. Raises BadEntry or OSError."""

    def path_of(self, address: Address) -> str: ...


class FolderTier:
    def __init__(self, directory: Directory) -> None:
        self.directory, self.name = directory, directory.path

    def listed(self) -> list[Stored]:
        files = listing.with_latest_use(self.directory, [*folder.files(self.directory)])
        entries = [file for file in files if file.kind == ENTRIES]
        return [Stored(self, folder.address_of(file), file.size, file.used) for file in entries]

    def headers(self, among: Sequence[Stored]) -> Iterator[Described]:
        for stored in terminal.progress(among, "Reading entries"):
            try:
                yield stored, self.directory.header(stored.address)
            except FileNotFoundError:
                continue
            except (OSError, BadEntry):
                yield stored, None

    def get(self, address: Address) -> Data | None:
        return self.directory.get(address, touch=False)

    def path_of(self, address: Address) -> str:
        return f"{self.name}/{Directory.relative(address)}"


class BundleTier:
    def __init__(self, bundle: Bundle) -> None:
        self.bundle, self.name = bundle, bundle.path

    def listed(self) -> list[Stored]:
        """A bundle holds no times, so the file's own stands for them."""
        bundle = self.bundle
        return [Stored(self, one, bundle.size(one), bundle.status.st_mtime) for one in bundle]

    def headers(self, among: Sequence[Stored]) -> Iterator[Described]:
        for stored in terminal.progress(among, "Reading entries"):
            try:
                data = self.get(stored.address) or b""
                if isinstance(data, bytes):
                    yield stored, Entry(data, stored.address).header
                else:  # too large to verify for a listing
                    yield stored, parse_header(data)[0]
            except (BadEntry, OSError):
                yield stored, None

    def get(self, address: Address) -> Data | None:
        return self.bundle.get(address)

    def path_of(self, address: Address) -> str:
        return self.name

    def problems(self, keys: Keys) -> dict[str, str]:
        """What is wrong with each entry that is damaged or untrusted, by its digest."""
        found = {}
        for address in terminal.progress(list(self.bundle), "Verifying"):
            try:
                entry = Entry(self.get(address) or b"", address)
                if objection := keys.objection(entry):
                    found[address.digest] = f"it {objection}"
                else:
                    entry.check_payloads()
            except (BadEntry, OSError) as error:
                found[address.digest] = cause(error) if isinstance(error, OSError) else str(error)
        return found


def open_bundle(path: str) -> Bundle:
    try:
        return Bundle(path)
    except (BadBundle, OSError) as error:
        raise Failure(f"cannot read the bundle {path}: {why_not(error)}.") from None


def local() -> list[Tier]:
    """The cache folder and the read-only layers, in the order of a lookup."""
    now = settings()
    found = layers.usable(now.read_only, checks_signatures=bool(now.trusted_keys))
    return [
        FolderTier(folder.current()),
        *(BundleTier(one) if isinstance(one, Bundle) else FolderTier(one) for one in found),
    ]


def listed(tiers: Iterable[Tier]) -> list[Stored]:
    """An entry that several have is listed for the first."""
    found: dict[Address, Stored] = {}
    for tier in tiers:
        for stored in tier.listed():
            found.setdefault(stored.address, stored)
    return list(found.values())


def described(among: Sequence[Stored]) -> Iterator[Described]:
    for tier in dict.fromkeys(stored.tier for stored in among):
        yield from tier.headers([stored for stored in among if stored.tier is tier])
