"""The cache folder as commands see it. Looking makes nothing, and does not count as a use."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from typing import Protocol, TypeVar

from kernelcache._host.settings.config import settings
from kernelcache._model.entry import RESULT, Header
from kernelcache._model.errors import BadEntry, cause
from kernelcache._model.key import ARGUMENTS_LENGTH, FAMILY_LENGTH, Address
from kernelcache._reports import terminal
from kernelcache._reports.failure import Failure, refuse_bad_variables
from kernelcache._store.local import listing
from kernelcache._store.local.directory import ENTRIES, Directory
from kernelcache._store.tiers import directory_of

# The first digits depend on the arguments alone, so they do not tell keys apart.
SHORT_KEY = ARGUMENTS_LENGTH + 8
_MAX_CANDIDATES = 10
# A header's fields are sorted, so nothing of the user's comes before this one.
_KIND = re.compile(rb',"kind":"(\w+)"')
_KIND_WITHIN = 512
# So many reads are asked for at once, since a cold disk is slow to answer one by one.
_BATCH = 64
_READ = os.O_RDONLY | os.O_NONBLOCK


class _Named(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def used(self) -> float: ...


_N = TypeVar("_N", bound=_Named)


def current() -> Directory:
    """A missing folder is an empty one."""
    refuse_bad_variables("dir")
    directory = directory_of(settings())
    try:
        os.scandir(directory.path).close()
    except FileNotFoundError:
        pass
    except OSError as error:
        raise Failure(
            f"cannot read the cache folder {directory.path} ({cause(error)}). "
            "Set KERNELCACHE_DIR to a folder that you can read."
        ) from None
    return directory


def files(directory: Directory) -> Iterator[listing.File]:
    return listing.files_in(
        directory, terminal.progress(listing.folders(directory), "Listing files")
    )


def entry_files(directory: Directory) -> list[listing.File]:
    return [file for file in files(directory) if file.kind == ENTRIES]


def path_of(directory: Directory, file: listing.File) -> str:
    return f"{directory.path}/{file.folder}/{file.name}"


def address_of(file: listing.File) -> Address:
    return Address(file.name[:FAMILY_LENGTH], file.name[FAMILY_LENGTH + 1 :])


def count_results(directory: Directory, among: list[listing.File]) -> int:
    """Several times faster than parsing the headers."""
    kinds: list[bytes] = []
    batches = [among[start : start + _BATCH] for start in range(0, len(among), _BATCH)]
    for batch in terminal.progress(batches, "Reading entries"):
        descriptors: list[int] = []
        try:
            for file in batch:
                with contextlib.suppress(OSError):
                    descriptors.append(os.open(path_of(directory, file), _READ))
                    os.posix_fadvise(descriptors[-1], 0, _KIND_WITHIN, os.POSIX_FADV_WILLNEED)
            for descriptor in descriptors:
                with contextlib.suppress(OSError):
                    kinds += _KIND.findall(os.read(descriptor, _KIND_WITHIN))[:1]
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
    return kinds.count(RESULT.encode())


def headers(
    directory: Directory, among: list[listing.File]
) -> Iterator[tuple[listing.File, Header | None]]:
    """None for a header that cannot be read. A file that has gone meanwhile is left out."""
    for file in terminal.progress(among, "Reading entries"):
        try:
            yield file, directory.header(address_of(file))
        except FileNotFoundError:
            continue
        except (OSError, BadEntry):
            yield file, None


def with_key(key: str, among: Iterable[_N]) -> _N | None:
    """KEY is a digest, a file's name or path, or the start of one. Raises if it is ambiguous."""
    start = os.path.basename(key.strip()).lower()
    found = [
        file
        for file in among
        if start and (file.name.startswith(start) or file.name.startswith(start, FAMILY_LENGTH + 1))
    ]
    if len(found) > 1:
        raise Failure(
            f"the key {key} is ambiguous: {len(found):,} entries start so. Give more digits:",
            *(
                f"  {file.name[FAMILY_LENGTH + 1 :]}"
                for file in sorted(found, key=lambda file: file.used)[-_MAX_CANDIDATES:]
            ),
        )
    return found[0] if found else None
