"""A scan from a call's roots, and the call itself, run with what the scan found in mind."""

from __future__ import annotations

import contextlib
import functools
import inspect
import stat
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from operator import ne
from typing import Any, TypeVar

from kernelcache._host import target
from kernelcache._host.collector import collector_paused
from kernelcache._host.messages import tolerated
from kernelcache._host.ranks import has_several_ranks
from kernelcache._inputs.kinds import ANSWER
from kernelcache._inputs.manifest import Manifest
from kernelcache._inputs.process import ProcessInputs
from kernelcache._inputs.python import effects, in_effect, internals, local_imports, outline
from kernelcache._inputs.python.bytecode import uses
from kernelcache._inputs.python.guards import Guards
from kernelcache._inputs.python.local_imports import Follower
from kernelcache._inputs.python.memo import Dsl, Findings
from kernelcache._inputs.python.scan import Scan, library_patches, memos, walk, without_key
from kernelcache._model.errors import cause
from kernelcache._model.key import ARGUMENT, digest, to_json

_T = TypeVar("_T")


class PythonInputs(Findings):
    """One scan from named roots. `find_dsls` is given the packages that the scan came upon."""

    def __init__(
        self,
        roots: Mapping[str, object],
        find_dsls: Callable[[Collection[str]], Sequence[Dsl]] = lambda packages: (),
        **options: Any,
    ) -> None:
        self._again = functools.partial(PythonInputs, roots, find_dsls, **options)
        super().__init__()
        self._held: dict[Any, set[int]] = {}
        # Whether the call may have found modules by names that only a run can tell.
        self._goes_by_name = False
        self.scan = scan = walk.begin(Follower(), **options)
        with collector_paused():
            try:
                self._scan_from(roots, find_dsls)
            except Exception as error:  # a user's object can raise anything when looked at
                scan.give_up(f"looking at what it reaches raised {cause(error)}")
                with contextlib.suppress(Exception):  # a DSL's back end can still hit
                    self.dsls = find_dsls(scan.packages)
                    self.traces = bool(self.dsls)
        scan.queue.clear()
        self._memo_sizes = memos.sizes(scan)
        self.process, self.packages = ProcessInputs(scan.names, scan.strings), scan.packages
        self.guards, self.uncacheable = (scan.guards, scan.file_guards), scan.uncacheable
        named = [name for name in scan.inputs if name.startswith(ARGUMENT)]
        self.arguments = {name: scan.inputs.pop(name) for name in named}
        self.inputs, self.is_weak = scan.inputs, scan.is_weak
        namespaces = (thing for _, thing in scan.labelled() if type(thing) is dict)
        self.has_project_code = any(map(internals.is_projects, namespaces))
        self.digest = scan.digest()

    def _scan_from(
        self, roots: Mapping[str, object], find_dsls: Callable[..., Sequence[Dsl]]
    ) -> None:
        scan = self.scan
        for name, root in roots.items():
            scan.bind(name, root, "code")
        walk.finish(scan)
        self.dsls = find_dsls(scan.packages)
        # A dtype among its arguments does not make a function trace.
        is_named = scan.uncacheable or not scan.names.isdisjoint(("compile", "jit", "kernel"))
        self.traces = bool(self.dsls and (is_named or scan.dsl_modules))
        for dsl in self.dsls:
            for name, patch in scan.guards.ask(dsl.patches):
                # A module that counts by its file adds these only once a miss has imported it.
                if not scan.unimported.get(getattr(patch, "__module__", "")):
                    scan.bind(name, patch, "code")
            if why := scan.guards.ask(dsl.obstacle):
                scan.give_up(why)
        walk.finish(scan)
        # A memo may hold code that uses a library, and a patch of that library may use a memo.
        self._held = memos.count(scan, _state_of)
        if scan.by_file and not scan.uncacheable:
            library_patches.add(scan)
            walk.finish(scan)
            self._held |= memos.count(scan, _state_of)
        if scan.by_file and scan.uncacheable:
            self._goes_by_name = without_key.goes_by_name(scan)
            self._read_more(by_name=self._goes_by_name)

    def _read_more(self, *, by_name: bool) -> None:
        if by_name:
            without_key.add_modules(self.scan)
        without_key.add_undescribed(self.scan)

    def _guards_for_edits(self) -> Sequence[Guards]:
        return (*self.guards, local_imports.guards_of_imported(self.scan))

    def _guards_after_call(self, has_made_objects: bool) -> Sequence[Guards]:
        if not (has_made_objects or self._goes_by_name):
            return ()
        now = self._again()
        if self._goes_by_name and not now._goes_by_name:
            with collector_paused():
                now._read_more(by_name=True)
        return now._guards_for_edits()

    def changed(self) -> str | None:
        """Something that is no longer as this scan found it. Memos may have grown."""
        now = self._again()
        after = now.inputs | now.arguments
        for name, value in (self.arguments | self.inputs).items():
            if after.get(name) != value and not name.endswith(".cache"):
                return name.partition(" ")[2]
        return None

    def run(
        self, function: Callable[[], _T], manifest: Manifest, words: Collection[str] = ()
    ) -> _T:
        """Calls the scanned code. The manifest gets what it reads, and why that may not be all."""
        from kernelcache._inputs.observe import observations, observer
        from kernelcache._inputs.python import calls, equal_arguments, waits

        scan, generation, untracked = self.scan, target.generation, manifest.untracked
        # Each memo takes scans of its own, which are in vain if nothing can be stored.
        states = {memo: _state_of(memo) for memo in self._held if not self.uncacheable}
        codes, counts = set(), {memo: memo.cache_info() for memo in self._held}
        for memo in (*self._held, *local_imports.memos_of(scan)):
            codes.add(code := getattr(inspect.unwrap(memo), "__code__", None))
            if code and not memo.cache_info().currsize:
                observations.memo_reads.pop(code, None)
        manifest.is_declared, modules = scan.lists_sources, set(sys.modules)
        use = equal_arguments.MemoUse((*self._held, *local_imports.memos_of(scan)))
        with contextlib.ExitStack() as stack:
            observing = observer.observe(manifest, scan, words=words, memos=codes)
            seen = stack.enter_context(observing)
            for recipe in scan.recipes:  # the cached functions that it calls check their memory
                recipe.callers.append(self)
                stack.callback(recipe.callers.remove, self)
                recipe.forget()
            has_torch = "torch" in scan.packages
            generators = in_effect.torchs_generators() if has_torch else []
            with calls.watching(scan, seen), use:
                result = observations.call(function)
        hidden, unexpected = local_imports.hidden(scan, seen), local_imports.unexpected(scan)
        self._goes_by_name |= bool(hidden or unexpected)
        if self.uncacheable:
            untracked.append(self.uncacheable)
            return result
        untracked += filter(None, [hidden and f"it {hidden}", unexpected])
        written = manifest.outputs.remaining()
        pipes = (path for path, kind in written.items() if kind == stat.S_IFIFO)
        untracked += (f"it writes to the pipe {path}, whose reader would wait" for path in pipes)
        # No rank waits in vain for a call that leaves no file behind.
        if scan.by_file and waits.for_files(scan, in_doubt=bool(written)):
            manifest.add(ANSWER, "several ranks", "whether there are several ranks")
            if has_several_ranks():
                untracked.append("it has a loop that may wait until another rank has run it")
        if not (scan.file_guards.hold() and scan.loaded_file_guards.hold()):
            untracked.append("a file that it depends on changed during the call")
        for name in sorted(scan.guards.rebound()):
            if not any(uses.assigns(code, name) for code in scan.codes):
                untracked.append(f"{name} was reassigned during the call")
        try:
            untracked += self._changes(counts)
            untracked += filter(None, [library_patches.registered_codec(seen.words)])
            self._add_memo_arguments(use.inputs, manifest)
        except Exception as error:  # from a user's object
            untracked.append(f"looking at what it has changed raised {cause(error)}")
        # A tensor's method may be called by a computed name, which no line shows.
        if has_torch and any(map(ne, generators, in_effect.torchs_generators())):
            untracked.append("it may draw from torch's random generator")
        if generation != target.generation:
            untracked.append("the target changed during the call")
        if not untracked:
            with tolerated("note what a call has memoised"):
                local_imports.settle(scan)
                library_patches.note_imported(sys.modules.keys() - modules)
                # A module that this call imported may have filled a memo of its own.
                for memo in local_imports.memos_of(scan):
                    code = getattr(inspect.unwrap(memo), "__code__", None)
                    if code and code not in codes and memo.cache_info().currsize:
                        observations.memo_reads[code] = manifest
                if memos.sizes(scan) != self._memo_sizes:
                    memos.learn(self._held, states, _state_of)
        return result

    def _add_memo_arguments(self, inputs_of: Callable[[Any], Manifest], manifest: Manifest) -> None:
        from kernelcache._inputs.observe.observations import memo_reads

        reached = {*self._held, *local_imports.memos_of(self.scan)}
        used = {
            memo: found for memo in reached if (found := inputs_of(memo)).inputs or found.untracked
        }
        for found in used.values():
            manifest.include(found)
        # One memo may keep what another has answered, and then a later call does not ask that one.
        for memo in (memo for memo in reached if used and memo.cache_info().currsize):
            code, own = getattr(inspect.unwrap(memo), "__code__", None), _scan_of(memo)
            for inner in used.keys() & {inner for _, inner in own.memos} if own and code else ():
                memo_reads.setdefault(code, Manifest()).inputs.update(used[inner].inputs)

    def _changes(self, counts: Mapping[Any, object]) -> Iterator[str]:
        """Those of a call that forbid a shortcut. `counts` are the memos' from before it."""
        for scan in (self.scan, *local_imports.as_imported(self.scan)):
            if changed := effects.of_call(scan):
                yield f"it changes {changed}, and a hit would skip that"
        for memo in (*self._held, *local_imports.memos_of(self.scan)):
            is_used = (info := memo.cache_info()).currsize and info != counts.get(memo)
            own = _scan_of(memo) if is_used else None
            if own and (read := memos.changed_around(self.scan, own)):
                yield f"it may change {read}, which the memo {outline(memo.__wrapped__)} reads"


def _scan_of(memo: Any) -> Scan | None:
    scan = walk.begin(Follower())
    try:
        scan.bind("root", memo.__wrapped__)
        return walk.finish(scan)
    except Exception:  # from a user's object
        return None


def _state_of(memo: Any) -> str | None:
    if (scan := _scan_of(memo)) is None:
        return None
    try:
        inputs = ProcessInputs(scan.names, scan.strings).inputs()
    except Exception:  # the GPU is unknown. The memo's contents then count.
        return None
    return None if scan.uncacheable else digest(scan.digest() + to_json(inputs))
