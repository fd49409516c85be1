"""The tiers as commands see them: folders and bundles here, and the remote in `remote_tier`.

Looking makes nothing, and does not count as a use.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from kernelcache._host.settings import Settings, urls
from kernelcache._host.settings.config import settings
from kernelcache._model.blob import Data
from kernelcache._model.entry import Entry, Header, parse_header
from kernelcache._model.errors import BadEntry, cause
from kernelcache._model.key import Address
from kernelcache._reports import terminal
from kernelcache._reports.entries import folder
from kernelcache._reports.failure import Failure, refuse_bad_variables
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
        self.bundle, self.name = bundle, bundle.name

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


def _copy_of(url: str, now: Settings, *, afresh: bool = False) -> Bundle:
    from kernelcache._store.urls import download

    return download.for_command(url, now, afresh=afresh)


def parse_source(text: str) -> str:
    """A path, or a URL as the settings hold it."""
    try:
        return urls.parse(text) if "://" in text else text
    except ValueError as error:
        raise Failure(f"bad URL: {error}.") from None


def open_bundle(text: str, *, afresh: bool = False) -> Bundle:
    """By its path or URL. With `afresh`, this host's copy of a URL does not count."""
    source = parse_source(text)
    try:
        if "://" not in source:
            return Bundle(source)
        refuse_bad_variables("dir", "http_token", "trusted_keys")
        return _copy_of(source, settings(), afresh=afresh)
    except (BadBundle, OSError) as error:
        raise Failure(f"cannot read the bundle {urls.shown(source)}: {why_not(error)}.") from None


def open_layers(
    complain: layers.Complain = layers.warn_unusable, sources: tuple[str, ...] | None = None
) -> list[layers.Layer]:
    """Those of the settings, unless others are given."""
    now = settings() if sources is None else settings()._replace(read_only=sources)
    return list(layers.usable(now, complain, _copy_of))


def refuse_layer(name: str, why: str) -> None:
    """For a command whose result would be incomplete without the layer."""
    raise Failure(f"cannot read {name}: {why}.")


def of_layer(layer: layers.Layer) -> Tier:
    return BundleTier(layer) if isinstance(layer, Bundle) else FolderTier(layer)


def named(text: str, *, afresh: bool = False) -> list[Tier]:
    """The bundle at a path or URL, or all that a folder holds."""
    if not os.path.isdir(text):
        return [BundleTier(open_bundle(text, afresh=afresh))]
    return list(map(of_layer, open_layers(refuse_layer, (os.path.abspath(text),))))


def local() -> list[Tier]:
    """The cache folder and the read-only layers, in the order of a lookup."""
    return [FolderTier(folder.current()), *map(of_layer, open_layers())]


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
