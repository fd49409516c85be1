"""Everything that a call depends on apart from its arguments, as parts of a key."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from kernelcache._base import target
from kernelcache._base.errors import Uncacheable
from kernelcache._base.key import ARGUMENT, digest, to_json
from kernelcache._base.messages import cause
from kernelcache._inputs import packages
from kernelcache._inputs.manifest import Manifest
from kernelcache._inputs.process import ProcessInputs
from kernelcache._inputs.python import bytecode, local_imports, memos
from kernelcache._inputs.python.local_imports import Follower
from kernelcache._inputs.python.scan import Scan

# A scan is kept for each function and each set of functions and classes passed to it.
_MAX_KEPT = 256
_PYTHON = "{}.{}.{}".format(*sys.version_info) + " -O" * sys.flags.optimize

_T = TypeVar("_T")
_MACHINE = os.uname().machine

_kept: dict[object, PythonInputs] = {}


class Dsl(Protocol):
    """What a scan needs from the adapter of a DSL that traces. It must not import the DSL."""

    # The opaque packages that `key_parts` accounts for.
    PACKAGES: frozenset[str]

    def add_roots(self, scan: Scan) -> None:
        """Adds the monkeypatches in the DSL."""

    def key_parts(self) -> dict[str, str]:
        """The target, the toolchain and the settings, as a shortcut's key needs them."""


class PythonInputs:
    """One scan from named roots. `find_dsls` is given the packages that the scan came upon."""

    def __init__(
        self,
        roots: Mapping[str, object],
        find_dsls: Callable[[Collection[str]], Sequence[Dsl]] = lambda packages: (),
        **options: bool,
    ) -> None:
        self._again = functools.partial(PythonInputs, roots, find_dsls, **options)
        self.dsls: Sequence[Any] = ()
        # Whether the call may only trace, so that its DSL's back end is a second place to hit.
        self.traces = False
        self._held: dict[Any, set[int]] = {}
        self.scan = scan = Scan(Follower(), **options)
        with _collector_paused():
            try:
                self._scan_from(roots, find_dsls)
            except Exception as error:  # a user's object can raise anything when looked at
                scan.give_up(f"looking at what it reaches raised {cause(error)}")
        scan.close()
        self._memo_sizes = memos.sizes(scan)
        self._process = ProcessInputs(scan.names, scan.strings)
        self.is_reused = False
        # Scanned arguments are parts of the key, and not of the list behind its "sources".
        named = [name for name in scan.inputs if name.startswith(ARGUMENT)]
        self.arguments = {name: scan.inputs.pop(name) for name in named}
        self.inputs = scan.inputs
        self.digest = scan.digest()

    def _scan_from(
        self, roots: Mapping[str, object], find_dsls: Callable[..., Sequence[Dsl]]
    ) -> None:
        scan = self.scan
        for name, root in roots.items():
            scan.bind(name, root, "code")
        scan.run()
        self.dsls = find_dsls(scan.packages)
        # A dtype among its arguments does not make a function trace.
        is_named = scan.uncacheable or not scan.names.isdisjoint(("compile", "jit", "kernel"))
        self.traces = bool(self.dsls and (is_named or scan.dsl_modules))
        for dsl in self.dsls:
            dsl.add_roots(scan)
        scan.run()
        self._held = memos.count(scan, _state_of)

    def hold(self) -> bool:
        return self.scan.guards.hold() and self.scan.file_guards.hold()

    def changed(self) -> str | None:
        """Something that is no longer as this scan found it. Memos may have grown."""
        now = self._again()
        after = now.inputs | now.arguments
        for name, value in (self.arguments | self.inputs).items():
            if after.get(name) != value and not name.endswith(".cache"):
                return name.partition(" ")[2]
        return None

    def parts(self, *, of_host: bool = True) -> dict[str, str]:
        """Raises Uncacheable. Variables come with their raw values.

        Without `of_host`, the caller's key has the target and the compiler, and uses `inputs`.
        """
        if why := self.scan.uncacheable:
            raise Uncacheable(why)
        try:
            parts: dict[str, str] = {}
            owned = {packages.STANDARD}
            for dsl in self.dsls:
                parts |= dsl.key_parts()
                owned |= dsl.PACKAGES
            if of_host:
                parts |= {"sources": self.digest, "python": _PYTHON, "host": _MACHINE}
                parts["target"] = parts.get("target") or target.current() or "no GPU"
            for package in self.scan.packages - owned:
                if package not in packages.COMPILERS:
                    parts[f"package {package}"] = packages.identity(package)
                elif of_host:
                    parts[f"compiler {package}"] = packages.identity(package)
            return self._process.inputs() | parts
        except Uncacheable:
            raise
        except Exception as error:
            raise Uncacheable(f"its toolchain is unknown ({cause(error)})") from None

    def run(
        self, function: Callable[[], _T], manifest: Manifest, words: Collection[str] = ()
    ) -> _T:
        """Calls the scanned code. The manifest gets what it reads, and why that may not be all."""
        from kernelcache._inputs import observations, observer

        scan, generation, untracked = self.scan, target.generation, manifest.untracked
        states = {memo: _state_of(memo) for memo in self._held}
        codes = set()
        for memo in (*self._held, *local_imports.memos_of(scan)):
            codes.add(code := getattr(inspect.unwrap(memo), "__code__", None))
            if code and not memo.cache_info().currsize:
                observations.memo_reads.pop(code, None)
        manifest.is_declared = scan.lists_sources
        with contextlib.ExitStack() as stack:
            observing = observer.observe(manifest, scan, words=words, memos=codes)
            seen = stack.enter_context(observing)
            for recipe in scan.recipes:  # the cached functions that it calls check their memory
                recipe.callers.append(self)
                stack.callback(recipe.callers.remove, self)
                recipe.forget()
            result = observations.call(function)
        if hidden := local_imports.hidden(scan, seen):
            untracked.append(f"it {hidden}")
        untracked += filter(None, [local_imports.unexpected(scan)])
        if not (scan.file_guards.hold() and scan.loaded_file_guards.hold()):
            untracked.append("a file that it depends on changed during the call")
        for name in sorted(scan.guards.rebound()):
            if not any(bytecode.assigns(code, name) for code in scan.codes):
                untracked.append(f"{name} was reassigned during the call")
        if generation != target.generation:
            untracked.append("the target changed during the call")
        if not untracked:
            with contextlib.suppress(Exception):
                local_imports.settle(scan)
                # A module that this call imported may have filled a memo of its own.
                for memo in local_imports.memos_of(scan):
                    code = getattr(inspect.unwrap(memo), "__code__", None)
                    if code and code not in codes and memo.cache_info().currsize:
                        observations.memo_reads[code] = manifest
                if memos.sizes(scan) != self._memo_sizes:
                    memos.learn(self._held, states, _state_of)
        return result


def _state_of(memo: Any) -> str | None:
    scan = Scan(Follower())
    try:
        scan.bind("root", memo.__wrapped__)
        scan.run()
        scan.close()
        inputs = ProcessInputs(scan.names, scan.strings).inputs()
    except Exception:
        return None
    return None if scan.uncacheable else digest(scan.digest() + to_json(inputs))


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """A scan makes many small objects, and a collection in a torch process takes 100 ms."""
    if not gc.isenabled():  # perhaps by another scan, which may enable it at any moment
        yield
        return
    _pauses.add(pause := object())
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        _pauses.discard(pause)


def _resume_in_child() -> None:
    if _pauses:
        _pauses.clear()
        gc.enable()


_pauses: set[object] = set()
os.register_at_fork(after_in_child=_resume_in_child)


def scanned(identity: object, scan: Callable[[], PythonInputs], *, fresh: bool) -> PythonInputs:
    """Unless `fresh`, an earlier scan with the same `identity` serves while nothing has changed."""
    known = None if fresh else _kept.get(identity)
    if known is not None and known.hold():
        known.is_reused = True
        return known
    if len(_kept) >= _MAX_KEPT:
        _kept.clear()
    known = _kept[identity] = scan()
    if identity is None or known.scan.is_weak:
        _kept.pop(identity, None)
    return known
