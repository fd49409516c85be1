"""Finds and stores bytecode in packs, each of which holds many modules of one package.

A module is known by its name and the digest of its source. A pack's key is its first module. So
when a module is in no pack that this process has loaded, we look for the pack that begins with it.
After one miss we stop asking about that package, and collect what Python compiles for a new pack.
The next process imports in the same order, and so asks for exactly that pack.
"""

from __future__ import annotations

import _imp
import atexit
import contextlib
import marshal
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import CodeType

from kernelcache import __version__
from kernelcache.adapter import (
    Artifact,
    Compile,
    Inputs,
    Output,
    Policy,
    cached,
    cause,
    digest,
    is_on,
    may_run,
    peek,
    settings,
    warn_once,
)

_NAME = "bytecode"
# A lookup needs the standard library and us, so we cannot ask as one of their modules is imported.
# Their first packs are loaded in advance, and so begin with a fixed name that is no module.
_IN_ADVANCE = {"python": "python", "kernelcache": f"kernelcache {__version__}"}
_POLICY = Policy(work="other", report=False, helper=True)
# A process that is killed never stores what it has collected last. So it stores on the way too:
# early at first, and then in steps of about a second's compiling, which keeps the packs few.
_FIRST_STEP, _LARGEST_STEP = 1 << 20, 8 << 20
# Options such as -X no_debug_ranges show in the line table of any code.
_INTERPRETER = [
    sys.implementation.cache_tag,
    sys.hexversion,
    sys.modules["_frozen_importlib_external"].MAGIC_NUMBER.hex(),
    compile("f(x)", "", "exec").co_linetable.hex(),
]

Modules = dict[str, bytes]


class _Pack(Compile[Modules]):
    dsl = _NAME

    def __init__(self, package: str, first: str, modules: Modules | None = None) -> None:
        self.op, self._modules = f"bytecode of {package}", modules or {}
        # A family of its own, or a miss would read other large packs to explain itself.
        self.family = f"{_NAME} {first}"

    def key(self, inputs: Inputs) -> None:
        inputs.values({"python": _INTERPRETER, "optimisation level": sys.flags.optimize})

    def build(self, out: Output, inputs: Inputs) -> Modules:
        out.add("modules", marshal.dumps(self._modules))
        return self._modules

    def load(self, artifact: Artifact) -> Modules:
        return marshal.loads(artifact["modules"])  # type: ignore[no-any-return]


class _Process:
    """What this process has loaded and collected."""

    def __init__(self) -> None:
        self.is_active = False
        self.loaded: Modules = {}
        self.missed: set[str] = set()  # packages
        self.seen: set[str] = set()
        self.forget_unstored()
        self._unstored |= {package: {first: b""} for package, first in _IN_ADVANCE.items()}

    def forget_unstored(self) -> None:
        """Also for a forked child, since its parent stores these."""
        self._lock = threading.Lock()
        self.asking_thread: int | None = None
        # By package, in the order of their imports.
        self._unstored: dict[str, Modules] = {}
        self._size, self._step = 0, _FIRST_STEP
        self._stores_at_exit = False

    @contextlib.contextmanager
    def _asking(self, timeout: float = 0) -> Iterator[bool]:
        """Whether the block may use the cache. An import never waits for another thread's."""
        if not self._lock.acquire(timeout=timeout):
            yield False
            return
        try:
            self.asking_thread = threading.get_ident()
            yield True
        except Exception as error:
            warn_once(_NAME, f"some bytecode is not cached ({cause(error)}).")
        finally:
            self.asking_thread = None
            self._lock.release()

    def prepare(self, package: str, module: str) -> None:
        """Loads the pack that has this module if there is one, and stores what is due."""
        with self._asking() as may_ask:
            if not may_ask:
                return
            self.is_active = is_on(_NAME) and not settings().disable and may_run(_NAME)
            if not self.is_active:
                return
            # These were imported at a time when the cache could not be asked.
            for other, modules in list(self._unstored.items()):
                while modules and self._look_up(other, next(iter(modules))):
                    _drop(modules, self.loaded)
            if module not in self.loaded:
                self._look_up(package, module)
            if self._size > self._step:
                self._size, self._step = 0, min(2 * self._step, _LARGEST_STEP)
                self._store(self._unstored.keys() - _IN_ADVANCE.keys())

    def _look_up(self, package: str, first: str) -> bool:
        if package not in self.missed:
            self.missed.add(package)
            if first in (found := peek(_Pack(package, first), _POLICY) or {}):
                self.missed.discard(package)
                self.loaded.update(found)
        return package not in self.missed

    def collect(self, package: str, module: str, data: bytes) -> None:
        self._unstored.setdefault(package, {})[module] = data
        self._size += len(data)
        if not self._stores_at_exit:
            # After the first lookup, so that this runs before the wait for uploads.
            self._stores_at_exit = True
            atexit.register(self._store_at_exit)
            if finalize := getattr(sys.modules.get("multiprocessing.util"), "Finalize", None):
                finalize(None, self._store_at_exit, exitpriority=1)  # its children skip atexit

    def _store_at_exit(self) -> None:
        with self._asking(timeout=1) as may_ask:
            if may_ask and is_on(_NAME):
                self._store(list(self._unstored))

    def _store(self, packages: Iterable[str]) -> None:
        for package in packages:
            modules = self._unstored[package]
            while any(modules.values()):
                # Another process may have stored a pack that begins alike, and lacks some of ours.
                ours = dict(modules)
                first = next(iter(ours))
                stored = cached(_Pack(package, first, ours), _POLICY)
                _drop(modules, {first: b"", **stored})


def _drop(modules: Modules, stored: Modules) -> None:
    for module in list(modules):
        if module in stored:
            del modules[module]


_process = _Process()
os.register_at_fork(after_in_child=_process.forget_unstored)


def code(
    package: str,
    name: str,
    source: bytes,
    path: str,
    compile_source: Callable[[], CodeType],
    may_ask: bool,
) -> CodeType:
    module = f"{name} {digest(source)}"
    if module in _process.seen:  # its first import failed, or it is reloaded
        return compile_source()
    _process.seen.add(module)
    if may_ask:
        _process.prepare(package, module)
    if not _process.is_active:
        return compile_source()
    if (data := _process.loaded.pop(module, None)) is not None:
        found: CodeType = marshal.loads(data)
        # As Python does for a .pyc file that has moved.
        _imp._fix_co_filename(found, path)  # type: ignore[attr-defined]
        return found
    compiled = compile_source()
    # What a lookup imports differs between hosts, and so must not begin a pack.
    if _process.asking_thread != threading.get_ident():
        with contextlib.suppress(ValueError):  # nested too deeply to marshal
            _process.collect(package, module, marshal.dumps(compiled))
    return compiled
