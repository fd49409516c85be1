"""Hooks into imports: callbacks around a module, copies after a compiler's, and their time."""

from __future__ import annotations

import _thread
import builtins
import os
import sys
import time

# This module loads in every process below `kernelcache run`, so it does without `typing`.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    # Called with the module and a function that executes it, which it must call once.
    Around = Callable[[ModuleType, Callable[[], None]], None]

_hooks: dict[str, list[Around]] = {}
_before_search: dict[str, Callable[[], None]] = {}
# How the names of the modules start that are copied, the compiler of each, and by thread the
# imports of those.
_copied: tuple[str, ...] = ()
_compilers: dict[str, str] = {}
_running: dict[int, list[_Import]] = {}
# Import hooks that only find files.
_PLAIN_FINDERS = (
    *("_distutils_hack", "_virtualenv", "__editable__", "six", "importlib_metadata"),
    *("_numba_cuda_redirector", "pkg_resources.extern", "setuptools.extern", "_pytest."),
    *("urllib3.packages.six", "botocore.vendored.six", "tvm.script", "kernelcache."),
)


def around_import(name: str, hook: Around) -> None:
    """`hook` wraps each future execution of the module `name`."""
    hooks = _hooks.setdefault(name, [])
    if hook not in hooks:
        hooks.append(hook)
    _go_first()


def before_search(name: str, callback: Callable[[], None]) -> None:
    """Calls back once, when Python next looks for the module `name`, which need not exist."""
    _before_search[name] = callback
    _go_first()


def _go_first() -> None:
    if sys.meta_path[0] is not _finder:
        sys.meta_path[:] = [_finder, *(other for other in sys.meta_path if other is not _finder)]


def when_imported(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Calls back now if `name` is imported, and otherwise right after it has run."""

    def hook(module: ModuleType, execute: Callable[[], None]) -> None:
        execute()
        callback(module)

    if sys.modules.get(name) is not None:
        __import__(name)  # waits for another thread that is still running the module
        callback(sys.modules[name])
    else:
        around_import(name, hook)


def copy_modules(packages: Sequence[str]) -> None:
    """From now on, the modules in these are copied right after their import.

    They are parts of one compiler, so what one of them does to another as it loads is no patch.
    """
    global _copied
    _compilers.update({f"{one}.": packages[0].partition(".")[0] for one in packages})
    _copied = tuple(_compilers)
    _go_first()


def is_unfinished(name: str) -> bool:
    """Whether the module still runs, or is part of an import that does."""
    spec = object.__getattribute__(sys.modules[name], "__dict__").get("__spec__")
    running = (one for each in list(_running.values()) for one in each)
    return getattr(spec, "_initializing", False) or any(name in one.own for one in running)


class _Import:
    """The outermost running import of a compiler's modules, on one thread."""

    def __init__(self, compiler: str) -> None:
        self.compiler = compiler
        # The modules that it has looked for: the package's, and those that may be plug-ins.
        self.own, self.others = list[str](), list[str]()
        # Whether no import hook has had the chance to patch the package before the copy.
        self.is_plain = True

    def run(self, module: ModuleType, execute: Callable[[], None]) -> None:
        from kernelcache._host import copies, messages

        running = _running.setdefault(_thread.get_ident(), [])
        running.append(self)
        try:
            with copies.Watch() as watch:
                execute()
        finally:
            running.remove(self)
        if self.is_plain and _nothing_comes_first():
            with messages.tolerated(f"copy the modules of {self.compiler}"):
                prefixes = tuple(one for one in _copied if _compilers[one] == self.compiler)
                watch.take(prefixes, self.own, self.others)


def _is_plain(finder: object) -> bool:
    home = str(finder.__module__)
    return home.partition(".")[0] in sys.stdlib_module_names or home.startswith(_PLAIN_FINDERS)


def _nothing_comes_first() -> bool:
    """Whether our finder sees what the other import hooks do."""
    ahead = sys.meta_path[: sys.meta_path.index(_finder)] if _finder in sys.meta_path else []
    return isinstance(builtins.__import__, type(len)) and all(map(_is_plain, ahead))


def _search(name: str, path: Sequence[str] | None) -> tuple[object, ModuleSpec | None]:
    for finder in sys.meta_path:
        if finder is not _finder and hasattr(finder, "find_spec"):
            spec = finder.find_spec(name, path, None)
            if spec is not None:
                return finder, spec
    return None, None


def find_spec(name: str, path: Sequence[str] | None = None) -> ModuleSpec | None:
    """Like importlib's, but it imports no parent package and ignores `sys.modules`."""
    return _search(name, path)[1]


def find_dotted(name: str) -> ModuleSpec | None:
    """`find_spec` for a submodule too."""
    from importlib.machinery import ModuleSpec

    parent = name.rpartition(".")[0]
    if not parent:
        return find_spec(name)
    if parent in sys.modules:
        path = getattr(sys.modules[parent], "__dict__", {}).get("__path__")
    else:
        above = find_dotted(parent)
        path = above.submodule_search_locations if above else None
    try:
        return find_spec(name, path) if path else None
    except (KeyError, ModuleNotFoundError):  # a namespace package asks for its unimported parent
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [
            f"{folder}/{name.rpartition('.')[2]}" for folder in path or ()
        ]
        return spec


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, spec: ModuleSpec, copying: _Import | None) -> None:
        self._spec, self._copying = spec, copying
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        hooks = list(_hooks.get(self._spec.name, ()))
        if self._copying:
            hooks.insert(0, self._copying.run)

        def execute() -> None:
            if hooks:
                hooks.pop()(module, execute)
            else:
                self._loader.exec_module(module)

        execute()


class _Finder:
    def __init__(self) -> None:
        # Another hook of this kind may ask all finders in turn, and so us again.
        self._asking: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if callback := _before_search.pop(name, None):
            callback()
        running = _running.get(_thread.get_ident(), ())
        is_copied = f"{name}.".startswith(_copied) and target is None
        for one in () if f"{name}.".startswith(_copied) else running:
            one.others.append(name)
        if not (is_copied or name in _hooks) or name in self._asking:
            return None
        self._asking.add(name)
        try:
            finder, spec = _search(name, path)
        finally:
            self._asking.discard(name)
        if spec is None or not hasattr(spec.loader, "exec_module"):
            return spec
        new = None
        if is_copied:
            compiler = next(_compilers[one] for one in _copied if f"{name}.".startswith(one))
            outer = next((one for one in running if one.compiler == compiler), None)
            copying = outer or (new := _Import(compiler))
            copying.own.append(name)
            copying.is_plain &= _is_plain(finder) and _nothing_comes_first()
        if new or name in _hooks:
            spec.loader = _Loader(spec, new)  # type: ignore[assignment]
        return spec


_finder = _Finder()


class _Timer:
    """Seconds that the main thread has spent importing. `began` is 0 unless it is on."""

    def __init__(self) -> None:
        self.began = self._total = self._since = 0.0
        self._thread = 0
        # The lock of the outermost import that is running, and those of all.
        self._outermost: object = None
        self._held: set[object] = set()

    def start(self) -> None:
        """Python holds a lock for each import, so its `with` shows the beginning and the end.

        A wrapper around the import would stay on the stack, and change what warnings point to.
        """
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        importlib = vars(sys.modules["_frozen_importlib"])
        for name in importlib.keys() & {"_ModuleLockManager", "_HierarchicalLockManager"}:
            importlib[name] = self._timing(importlib[name])

    def _reset(self) -> None:
        self.began, self._thread = time.time(), _thread.get_ident()
        self._total, self._outermost = 0.0, None

    def _timing(self, manager: Any) -> type:
        timer, enter, leave = self, manager.__enter__, manager.__exit__

        class Timed(manager):  # type: ignore[misc]
            def __enter__(self) -> object:
                entered = enter(self)
                timer._held.add(self)
                if timer._outermost is None:
                    timer.resume(self)
                return entered

            def __exit__(self, *error: object) -> object:
                timer._held.discard(self)
                if timer._outermost is self:
                    timer.pause()
                return leave(self, *error)

        return Timed

    def read(self) -> float:
        return self._total + (time.perf_counter() - self._since if self._outermost else 0)

    def pause(self) -> object:
        """For a compile that a module starts as it is imported. Give the result to `resume`."""
        if (paused := self._outermost) is None or _thread.get_ident() != self._thread:
            return None
        self._total, self._outermost = self.read(), None
        return paused

    def resume(self, paused: object) -> None:
        if not self._outermost and paused in self._held and _thread.get_ident() == self._thread:
            self._since, self._outermost = time.perf_counter(), paused


timer = _Timer()


def _forget_unfinished_imports() -> None:
    """Lets a forked child import what another thread of its parent was importing.

    Python leaves such a module locked for a thread that the child does not have. We import much on
    first use, so the child's first cached call would hang: it does at two of the four points at
    which tests/test_soak.py forks. No public function releases such a lock.
    """
    locks = getattr(sys.modules.get("_frozen_importlib"), "_module_locks", {})
    for name, reference in list(locks.items()):
        top = name.partition(".")[0]
        # The program's own modules are not ours to run twice.
        is_ours = top in ("kernelcache", "cryptography") or top in sys.stdlib_module_names
        if is_ours and getattr(reference(), "owner", None) != _thread.get_ident():
            locks.pop(name, None)
            if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
                del sys.modules[name]


os.register_at_fork(after_in_child=_forget_unfinished_imports)
