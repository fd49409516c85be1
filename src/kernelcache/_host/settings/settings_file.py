"""Finds and reads the project's kernelcache.toml, or [tool.kernelcache] in its pyproject.toml."""

from __future__ import annotations

import codecs
import functools
import os
import re
import stat
import sys
from typing import Any, NamedTuple

from kernelcache._host.environment import SETTINGS_FILE
from kernelcache._model.errors import cause

_OWN, _SHARED = "kernelcache.toml", "pyproject.toml"
_MAX_SIZE = 1 << 20
# Most pyproject.toml files name us only as a dependency, and then no parser is imported.
_MAY_HAVE_TABLE = rb"""(?im)^[\s\[]*(["']?tool["']?\s*\.\s*)?["']?kernelcache["']?\s*[]=.]"""


class SettingsFile(NamedTuple):
    """`table` is None if the file does not parse, and `error` then says why.

    `text` is empty if it cannot even be decoded.
    """

    path: str
    table: dict[str, Any] | None
    text: str = ""
    error: str = ""


class Search(NamedTuple):
    found: SettingsFile | None
    # The files that were passed over, each with the reason.
    ignored: dict[str, str]


@functools.cache
def search() -> Search:
    """The nearest file from the working folder upwards, or else the one that `run` has found.

    A process looks once, so that its cache does not move when it changes its folder.
    """
    paths, ignored = [], {}
    try:
        folder = os.getcwd()
    except OSError:
        folder = ""
    while folder:
        paths += [f"{folder.rstrip('/')}/{name}" for name in (_OWN, _SHARED)]
        folder = "" if folder == "/" else os.path.dirname(folder)
    for path in (*paths, os.environ.get(SETTINGS_FILE, "")):
        if not os.access(path, os.F_OK, follow_symlinks=False):
            continue
        try:
            data, distrust = _read(path)
        except OSError as error:
            data, distrust = b"", f"it cannot be read ({cause(error)})"
        if path.endswith(_SHARED) and not (
            b"kernelcache" in data.lower()
            and re.search(_MAY_HAVE_TABLE, data.removeprefix(codecs.BOM_UTF8))
        ):
            continue
        if distrust:
            ignored[path] = distrust
        elif found := _parsed(path, data):
            return Search(found, ignored)
    return Search(None, ignored)


def _read(path: str) -> tuple[bytes, str]:
    """Its content, and why it must not be used. Settings choose the entries, and those are code."""
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_SIZE:
            return b"", "it is not a small text file"
        data = file.read()
    if others := {status.st_uid, os.lstat(path).st_uid} - {os.geteuid()}:
        return data, f"it belongs to another user (uid {min(others)})"
    return data, "any user can change it" if status.st_mode & stat.S_IWOTH else ""


def _lower(table: object) -> dict[str, Any]:
    """Headings count in any letter case."""
    items = table.items() if isinstance(table, dict) else ()
    return {name.lower() if isinstance(value, dict) else name: value for name, value in items}


def _parsed(path: str, data: bytes) -> SettingsFile | None:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        return SettingsFile(path, None, "", f"line {line} is not UTF-8; save the file as UTF-8")
    try:
        if sys.version_info >= (3, 11):
            import tomllib
        else:
            import tomli as tomllib
        document = tomllib.loads(text)
    except (ValueError, RecursionError, ImportError, OSError) as error:
        return SettingsFile(path, None, text, f"it cannot be read as TOML ({error})")
    document = _lower(document)
    table = _lower(document.get("tool")).get("kernelcache")
    if table is None and path.endswith(_SHARED):
        table = document.get("kernelcache")  # with the heading of kernelcache.toml
    if path.endswith(_OWN):  # with the other file's heading, or with none
        table = table if document.keys() == {"tool"} and table is not None else document
        table = (
            table["kernelcache"] if type(table) is dict and [*table] == ["kernelcache"] else table
        )
    if table is None:
        return None
    if not isinstance(table, dict):
        return SettingsFile(path, None, text, "its kernelcache must be a table of settings")
    return SettingsFile(path, table)
