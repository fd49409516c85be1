"""Python's own bytecode, for modules that were installed with no .pyc file.

Python calls its loader's `source_to_code` only if it has found no valid .pyc, so we hook that.
This module loads in every process, and imports nothing until such a module comes along.
"""

from __future__ import annotations

import builtins
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType, FrameType, ModuleType
    from typing import Any

# importlib.machinery has the same classes, but importing it takes a millisecond.
_IMPORTLIB: Any = sys.modules["_frozen_importlib_external"]
_STANDARD_LIBRARY = os.path.dirname(getattr(os, "__file__", "")) + "/"
# What a lookup may import. While one of these is half imported, the cache must not be asked.
_USED_BY_LOOKUPS = {
    *("kernelcache", "tomli", "cryptography", "cffi", "typing_extensions"),
    *sys.stdlib_module_names,
}

_packs: ModuleType | None = None
_has_failed = False
_holds_packages: dict[str, bool] = {}


def install(_: object) -> None:
    if "source_to_code" not in vars(_IMPORTLIB.SourceFileLoader):  # or another tool has hooked it
        _IMPORTLIB.SourceFileLoader.source_to_code = _SourceToCode()


class _SourceToCode:
    """A descriptor, so that the traceback of a user's syntax error has no frame of ours."""

    def __get__(self, loader: Any, owner: type) -> Any:
        bound_to = owner if loader is None else loader
        original = super(_IMPORTLIB.SourceFileLoader, bound_to).source_to_code  # type: ignore[misc]
        name, path = getattr(loader, "name", None), getattr(loader, "path", None)
        is_usual = type(name) is type(path) is str and _is_pythons_own(original)
        if _has_failed or not is_usual or not (package := _package_of(str(name), str(path))):
            return original

        def source_to_code(*args: Any, **kwargs: Any) -> CodeType:
            # py_compile passes options, and a tool that rewrites code may pass a syntax tree.
            if kwargs or len(args) < 2 or type(args[0]) is not bytes or args[1] != path:
                return original(*args, **kwargs)  # type: ignore[no-any-return]
            return _code(package, str(name), args, original)

        return source_to_code


def _is_pythons_own(source_to_code: Any) -> bool:
    """A tool that has replaced either function may compile the same source to other code."""
    is_importlibs = getattr(source_to_code, "__globals__", None) is vars(_IMPORTLIB)
    return is_importlibs and isinstance(builtins.compile, type(len))


def _package_of(name: str, path: str) -> str:
    """The group whose packs may hold this module. Empty for the user's own code."""
    is_package = path.endswith("/__init__.py")
    if "-packages/" not in path:
        if path.startswith(_STANDARD_LIBRARY) and _STANDARD_LIBRARY != "/":
            return "python"
        if not _is_install_target(path.rsplit("/", name.count(".") + 1 + is_package)[0]):
            return ""
    return name.partition(".")[0] if is_package or "." in name else "single modules"


def _is_install_target(folder: str) -> bool:
    if folder not in _holds_packages:
        try:
            _holds_packages[folder] = any(one.endswith(".dist-info") for one in os.listdir(folder))
        except OSError:
            return False
    return _holds_packages[folder]


def _code(package: str, name: str, args: tuple[Any, ...], original: Any) -> CodeType:
    global _packs, _has_failed
    may_ask = _may_ask_cache(name)
    if _packs is None and may_ask:
        try:
            from kernelcache._adapters.bytecode import packs
        except Exception as error:  # such as no free descriptor, so `logging` may not load either
            _has_failed = True
            if sys.stderr:
                print(f"kernelcache: bytecode is not cached ({error!r}).", file=sys.stderr)
        else:
            _packs = packs
    if _packs is None:
        return original(*args)  # type: ignore[no-any-return]
    return _packs.code(package, name, *args[:2], lambda: original(*args), may_ask)  # type: ignore[no-any-return]


def _may_ask_cache(name: str) -> bool:
    """Whether this thread is importing nothing that a lookup needs, `name` included."""
    importing = [name]
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "<module>":
            importing.append(str(frame.f_globals.get("__name__")))
        frame = frame.f_back
    return not any(map(_is_used_by_lookups, importing))


def _is_used_by_lookups(name: str) -> bool:
    is_other_adapter = name.startswith("kernelcache._adapters.") and not name.startswith(__name__)
    return name.partition(".")[0] in _USED_BY_LOOKUPS and not is_other_adapter
