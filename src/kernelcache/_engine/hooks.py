"""Wrapping a DSL's private names, or stepping aside if they are not there."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

from kernelcache._host import adapters, imports
from kernelcache._host.messages import warn_once
from kernelcache._host.settings.config import on_change, settings
from kernelcache._model.errors import Unsupported, cause

# Seconds. Installing takes a few milliseconds.
_INSTALL_TIMEOUT = 10

installed: list[Callable[..., Any]] = []
# By the id of each stub that stands in during an install: its function, and how to wait.
_standing_in: dict[int, tuple[Any, Callable[[], None]]] = {}


def require(owner: Any, path: str, parameters: Iterable[str] = ()) -> Any:
    """The attribute at a dotted path, which must take the named parameters."""
    found = owner
    for name in path.split("."):
        found = getattr(found, name, None)
        if found is None:
            raise Unsupported(
                f"it has no {getattr(owner, '__name__', type(owner).__name__)}.{path}"
            )
        found = _standing_in.get(id(found), (found,))[0]
    if parameters:
        taken = inspect.signature(found).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in taken.values())
        for name in parameters:
            if name not in taken and not takes_any:
                raise Unsupported(f"its {path} takes no {name}")
    return found


def wrap(owner: Any, name: str, wrapper: Callable[..., Any], *, binds: bool = False) -> None:
    """Replaces a function by `wrapper(original, *args, **kwargs)`.

    `binds` says that the wrapper finds arguments by the signature of `original`. If the program has
    put a function of its own there, that runs uncached, with a warning.
    """
    original = getattr(owner, name)
    original, wait = _standing_in.get(id(original), (original, None))
    module = str(owner.__module__ if isinstance(owner, type) else owner.__name__) if binds else ""
    if binds and not _is_from(module.partition(".")[0], original):
        wrapper = functools.partial(_uncached, f"{owner.__name__}.{name}")

    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        if _standing_in and wait:  # the adapter's other hooks may still be missing
            wait()
        return wrapper(original, *args, **kwargs)

    adapters.mark_as_hook(hooked, original)
    is_static = isinstance(inspect.getattr_static(owner, name, None), staticmethod)
    setattr(owner, name, staticmethod(hooked) if is_static and isinstance(owner, type) else hooked)
    installed.append(hooked)


def _is_from(package: str, function: Any) -> bool:
    names = getattr(inspect.unwrap(function), "__globals__", {})
    return str(names.get("__name__")).partition(".")[0] == package


def _uncached(name: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    from kernelcache._engine.frame import enclosing

    why = f"the program has replaced {name} by a function of its own"
    advice = "Give that function `functools.wraps`."
    warn_once(("replaced", name), f"{why}, so what it compiles is not cached. {advice}")
    if (frame := enclosing()) is not None:
        frame.refuse(why, quiet=True)
    return original(*args, **kwargs)


def is_on(adapter: str) -> bool:
    """Whether `kernelcache run` or `enable()` wants this adapter now."""
    is_wanted = adapters.enabled and adapter in (now := settings()).adapters
    return is_wanted and (adapter not in adapters.stepped_aside or now.untested)


def step_aside(adapter: str, why: object) -> None:
    """Warns once that the adapter does not fit the installed library."""
    warn_once(
        ("unsupported", adapter),
        f"the {adapter} adapter does not fit the installed version ({why}), so those kernels "
        "are not cached. Try a newer kernelcache.",
    )


def guarded(adapter: str, hook: Callable[[Any], None], module: Any) -> None:
    """Calls `hook(module)`. The library's import must succeed whatever we do."""
    try:
        if adapter not in adapters.stepped_aside or settings().untested:
            hook(module)
    except Exception as error:
        step_aside(adapter, error if isinstance(error, Unsupported) else cause(error))


def when_imported(adapter: str, module: str, hook: Callable[[Any], None]) -> None:
    """Calls `hook(module)` now, or right after its import. An error costs one warning.

    It is not called for a release that the adapter was not tested on.
    """
    from kernelcache._host import releases

    def if_tested(imported: Any) -> None:
        if releases.may_run(adapter, module):
            hook(imported)

    imports.when_imported(module, functools.partial(guarded, adapter, if_tested))


class FirstUse:
    """Puts off `install` until the library is really used, so that importing it costs nothing.

    Each place is a module, whose import counts as a use, or "module:function" with a dotted name.
    Such a function is replaced by a stub until then, and a stub that was imported by name or
    wrapped meanwhile leads to the hook. Other threads wait in a stub while `install` runs.
    `require` and `wrap` give `install` the function behind it.
    The place "the target" counts as used as soon as the `target` setting has a value.
    """

    # Those that have not installed yet.
    waiting: ClassVar[list[FirstUse]] = []

    def __init__(self, adapter: str, places: Iterable[str], install: Callable[[], None]) -> None:
        self._adapter, self._install = adapter, install
        self._lock, self._has_begun, self._is_stuck = threading.RLock(), False, False
        # By owner and name: the stub, and the function that it leads to.
        self._stubs: dict[tuple[Any, str], Any] = {}
        self._targets: dict[tuple[Any, str], Any] = {}
        self.waiting.append(self)
        for place in places:
            module, _, path = place.partition(":")
            if place == "the target":
                on_change.append(self._install_for_target)
                self._install_for_target()
            else:
                imports.when_imported(module, functools.partial(self._add_stub, path))

    @classmethod
    def install_now(cls, adapter: str) -> None:
        for waiting in [one for one in cls.waiting if one._adapter == adapter]:
            waiting.install()

    def _install_for_target(self) -> None:
        if not self._has_begun and adapters.enabled and settings().target:
            self.install()

    def _add_stub(self, path: str, owner: Any) -> None:
        *parents, name = path.split(".")
        for parent in parents:
            owner = getattr(owner, parent, None)
        original = getattr(owner, "__dict__", {}).get(name)
        if self._has_begun or not inspect.isroutine(original) or not callable(original):
            self.install()  # a module, or a release that the adapter itself must judge
            return

        @functools.wraps(original)
        def stub(*args: Any, **kwargs: Any) -> Any:
            if self in self.waiting and adapters.enabled:
                self.install()
            return self._targets[owner, name](*args, **kwargs)

        adapters.mark_as_hook(stub, original)
        self._stubs[owner, name], self._targets[owner, name] = stub, original
        setattr(owner, name, stub)

    def install(self) -> None:
        # The thread that installs may be waiting for an import that this one is running.
        if not self._lock.acquire(timeout=0 if self._is_stuck else _INSTALL_TIMEOUT):
            self._is_stuck = True
            warn_once(
                ("installing", self._adapter),
                f"another thread is still loading the {self._adapter} adapter, so compiles may go "
                "uncached until then. Import the library before starting threads.",
            )
            return
        try:
            if not self._has_begun:
                self._has_begun = True
                self._install_in_place_of_stubs()
                self.waiting.remove(self)
        finally:
            self._lock.release()

    def _install_in_place_of_stubs(self) -> None:
        outermost = {place: vars(place[0]).get(place[1]) for place in self._stubs}
        originals = dict(self._targets)
        stand_ins = {place: self._stand_in(*place) for place in originals}
        for place, stand_in in stand_ins.items():
            _standing_in[id(stand_in)] = originals[place], self.install
            setattr(place[0], place[1], stand_in)
        guarded(self._adapter, lambda _: self._install(), None)
        for place, stub in self._stubs.items():
            now = getattr(*place)
            self._targets[place] = originals[place] if now is stand_ins[place] else now
            if outermost[place] is not stub:  # someone has wrapped or replaced the stub
                setattr(*place, outermost[place])
            elif now is stand_ins[place]:
                setattr(*place, originals[place])
        for stand_in in stand_ins.values():
            del _standing_in[id(stand_in)]

    def _stand_in(self, owner: Any, name: str) -> Callable[..., Any]:
        """A second stub, since a hook that `wrap` did not make may keep it as the original."""
        original = self._targets[owner, name]

        @functools.wraps(original)
        def stub(*args: Any, **kwargs: Any) -> Any:
            was_in_place = vars(owner).get(name) is stub
            if self in self.waiting:
                self.install()
            now = vars(owner).get(name)
            if now is not stub and (was_in_place or self._targets[owner, name] in installed):
                return (now if was_in_place else self._targets[owner, name])(*args, **kwargs)
            return original(*args, **kwargs)

        adapters.mark_as_hook(stub, original)
        return stub


def rebind(replaced: Mapping[Any, object], package: str = "") -> None:
    """Replaces functions in the modules of `package`, or all, that have imported them by name."""
    by_name = {getattr(original, "__name__", ""): original for original in replaced}
    for name, module in list(sys.modules.items()):
        names = getattr(module, "__dict__", {}) if name.startswith(package) else {}
        for attribute in by_name.keys() & names.keys():
            if names[attribute] is by_name[attribute]:
                names[attribute] = replaced[by_name[attribute]]
