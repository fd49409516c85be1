"""A complete adapter, for tinycc.py. It belongs in kernelcache itself: see docs/adapters.md."""

from __future__ import annotations

import functools
import os
import subprocess
from collections.abc import Callable
from types import ModuleType

from kernelcache import _cache
from kernelcache._adapters import compilers, hooks
from kernelcache._core.key import ARGUMENT, Key, digest
from kernelcache._lookup import Lookup
from kernelcache._sources import files

NAME = "tinycc"
_LIBRARY = "library"


def check(tinycc: ModuleType) -> None:
    hooks.require(tinycc, "build", ("name", "source", "level"))


def install(tinycc: ModuleType) -> None:
    # Now, while its file is still what was imported.
    version = files.hash_file(str(tinycc.__file__))
    hooks.wrap(tinycc, "build", functools.partial(_build, version))


def _build(
    version: str, original: Callable[..., bytes], name: str, source: str, level: int = 2
) -> bytes:
    if not hooks.is_on(NAME):
        return original(name, source, level)
    with Lookup(name, NAME, lambda: f"level={level}") as lookup:
        try:
            with lookup.timing("trace"):
                text = _preprocessed(source, level)
            key = _key(name, text, level, version)
        except Exception as error:  # the library will say what is wrong, if anything is
            lookup.uncacheable = f"it has no key ({error})"
            with lookup.compiling():
                return original(name, source, level)

        def build() -> tuple[bytes, _cache.Record]:
            # From the text in the key, so that a header edited just now cannot get in.
            library = original(name, text, level)
            return library, _cache.Record(NAME, {_LIBRARY: library})

        return _cache.fetch(lookup, key, lambda entry: entry.payload(_LIBRARY), build)


def _preprocessed(source: str, level: int) -> str:
    """With its headers, and without comments or paths."""
    command = ["cc", "-x", "c", "-fPIC", f"-O{level}", "-E", "-P", "-"]
    return subprocess.run(command, input=source, text=True, capture_output=True, check=True).stdout


def _key(name: str, text: str, level: int, version: str) -> Key:
    parts = {
        ARGUMENT + "level": str(level),
        "source": digest(text),
        "compiler cc": compilers.identify("cc").digest,
        "compiler tinycc": version,
        "host": os.uname().machine,
    }
    return Key(f"{NAME} {name}", parts)
