"""A call of a Python function that compiles. A scan makes its key, so a hit does not run it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, MutableMapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from kernelcache._engine import fetch, memory
from kernelcache._engine.artifact import Artifact, Output
from kernelcache._engine.compiles import Compile
from kernelcache._engine.lookup import Lookup
from kernelcache._functions import results, tracers
from kernelcache._host import environment, modes
from kernelcache._host.messages import warn_once
from kernelcache._host.settings.config import careful, setting
from kernelcache._inputs.arguments import Arguments
from kernelcache._inputs.files import roots
from kernelcache._inputs.inputs import Inputs
from kernelcache._inputs.kinds import PATHS, PLACE
from kernelcache._inputs.manifest import Manifest
from kernelcache._inputs.python.found import Found
from kernelcache._inputs.python.kept import Scans
from kernelcache._inputs.python.ownership import opaque_package_of
from kernelcache._inputs.python.recipe import Recipe, StandIn, outline
from kernelcache._model import explain
from kernelcache._model.errors import CompileForbidden, Miss, Uncacheable
from kernelcache._model.key import Key

if TYPE_CHECKING:
    from kernelcache._inputs.python.reachable import PythonInputs
    from kernelcache._inputs.python.scan import Scan

# Off for a mere look at the cache: then a call that has no shortcut raises CompileForbidden.
may_trace: ContextVar[bool] = ContextVar("may_trace", default=True)


class _Packages(StandIn):
    """The opaque packages that arguments came from. A new dtype then needs no new scan."""

    __slots__ = ("names",)
    COUNTED = __slots__

    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = names

    def describe_to(self, scan: Scan, name: str) -> object:
        scan.packages.update(self.names)
        return None


class Call(Compile[Any]):
    """`identity` stands for the recipe's function, so that a scan from it can be kept."""

    # Whether the function was written for another cache. Its user then gets no advice, and an
    # argument that has no encoding costs only the shortcut.
    is_foreign = False

    def __init__(
        self,
        lookup: Lookup,
        family: str,
        recipe: Recipe,
        identity: object,
        arguments: Arguments,
        run: Callable[[], Any],
    ) -> None:
        self.lookup, self.recipe, self.arguments = lookup, recipe, arguments
        self.family, self.run = family, run
        owners = [opaque_package_of(root) for root in arguments.roots]
        own = [root for root, owner in zip(arguments.roots, owners, strict=True) if owner is None]
        packages = tuple(sorted(set(filter(None, owners))))
        self._subject: tuple[object, ...] = (packages, *own)
        self._scans = Scans(
            (recipe, _Packages(packages), *own),
            identity and (identity, recipe.sources, packages, *map(id, own)),
            tracers.among,
        )
        self._found: Found | None = None
        self._key: Key | None = None
        # Why there is no key, and why there is to be no shortcut in any case.
        self._no_key, self._forgone = "", "" if recipe.shortcut else "shortcut=False"
        self._is_blind = False
        self._module = str(getattr(recipe.function, "__module__", "__main__"))
        # The paths in its arguments that the key counts from a root, each with that root.
        self._paths: dict[str, str] = {}

    def forgo_shortcut(self, why: str) -> None:
        self._forgone = why

    def missed(self) -> None:
        """For subclasses: no shortcut was found, and the function is about to run."""

    def subject(self) -> str:
        """Tells its scan's memo from those of other calls."""
        return f"{self.family} {outline(self._subject)}"

    @property
    def found(self) -> Found:
        subject = None if self.lookup.settings.verify else self.subject
        return self._found or self._take(self._scans.quickest(subject))

    @property
    def scanned(self) -> PythonInputs:
        """A kept scan is enough for a lookup, but running the function takes a new one."""
        if (fresh := self._scans.fresh()) is not self._found:
            self._take(fresh)
        return fresh

    def shortcut_key(self) -> Key | None:
        """None if what the call depends on cannot be told."""
        return self._key if self.found else None

    def _take(self, found: Found) -> Found:
        self._found = found
        stored_as = results.CODEC if self.recipe.codec else results.BYTES
        self.lookup.dsl = found.dsls[0].NAME if found.dsls else stored_as
        try:
            self._key = self._key_with(found.parts())
        except Uncacheable as error:
            self._key, self._no_key = None, str(error)
        return found

    def _key_with(self, parts: dict[str, str]) -> Key:
        inputs, redact = Inputs(), environment.redactor().constant
        inputs.values(parts)
        for name, value in self.found.arguments.items():
            inputs.value(name, value, shown=redact(value))
        exact, self._paths = self.arguments.portable(self._module)
        for name, shown in self.arguments.shown().items():
            inputs.value(name, exact[name], shown=shown)
        return inputs.as_key(self.family)

    def state(self) -> str | None:
        """Changes with anything that the call reaches. None if a result may be stale anyway."""
        key = None if self._is_blind else self.shortcut_key()
        return key.address.digest if key else None

    def through(self, table: MutableMapping[Any, Any]) -> Any:
        """`result`, kept in memory by its key."""
        state = None if self.arguments.problem else self.state()
        if state is None:
            return self.result()
        return memory.through(self.lookup, table, state, self.result, state=self.state)

    def result(self) -> Any:
        lookup = self.lookup
        if self.arguments.problem and not self.is_foreign:
            return self._uncached()
        self._forgone = self.arguments.problem or self._forgone
        key, earlier = self.shortcut_key(), None
        if key is not None and not self._forgone:
            with contextlib.suppress(Miss):
                if not lookup.settings.verify:
                    return fetch.find(lookup, key, self.load)
                earlier = key.address, fetch.find(lookup, key, lambda artifact: artifact)
            self.missed()
        if not may_trace.get():
            raise CompileForbidden(lookup.op, "it has no shortcut")
        key, traces = self._prepare(), self.found.traces
        if earlier is not None and key is not None and earlier[0] == key.address:
            return self._verify(earlier[1])
        if key is None:
            with lookup.timing("trace") if traces else lookup.compiling():
                result = self.build(Output(is_wanted=False), Inputs())
        else:
            may_wait = tracers.may_wait()
            result = fetch.fetch(lookup, key, self, compiles=not traces, may_wait=may_wait)
        if lookup.reason == explain.FIRST and not lookup.compiled:
            lookup.reason = "" if lookup.untracked else "traced: first call with this key"
        elif lookup.reason and not lookup.compiled:
            lookup.reason = f"traced again: {lookup.reason}"
        return result

    def _prepare(self) -> Key | None:
        """Before the function runs. Returns the key to store under, if any."""
        found = self.scanned
        lookup, key = self.lookup, self._key
        for tracer in {*found.dsls, *tracers.imported()}:
            tracer.activate()
        lookup.notes = fetch.readable(key or self._key_with({})) | {"sources": found.digest}
        lookup.sources = found.inputs
        if name := self.arguments.with_address():
            warn_once(
                ("address", lookup.op, name),
                f"{name} of {lookup.op} holds a memory address, so every run will miss. "
                "Pass a value that says what the object is.",
            )
        if key is None or self._forgone:
            lookup.forgo_shortcut(self._forgone or self._no_key)
            return None
        return key

    def _uncached(self) -> Any:
        lookup, problem = self.lookup, self.arguments.problem
        lookup.cannot_store(problem, quiet=True)
        warn_once(
            ("argument", lookup.op, problem.partition(":")[0]),
            f"{lookup.op} compiles on every call, since {problem}. Pass plain "
            "values, such as a shape and a dtype, or give the object a __kernelcache_key__.",
        )
        self.shortcut_key()  # for the name of its DSL
        with lookup.compiling(), setting(careful, True):
            return modes.real(self.run())

    def build(self, out: Output, inputs: Inputs) -> Any:
        lookup, manifest = self.lookup, inputs.manifest
        # A cached function that this one calls must not answer from a stale memory.
        with setting(careful, True):
            words = self.arguments.strings()
            result = self.scanned.run(self.run, manifest, words) if lookup.store else self.run()
        result = modes.real(result)
        if changes := manifest.changes():
            manifest.untracked.append(f"during the call, {changes}")
        self._is_blind = bool(manifest.untracked)
        lookup.manifest.include(manifest)
        if self.found.traces and lookup.outcome is None and self.always_compiles():
            # Its DSL's back end never came into it.
            lookup.check_policy()  # late, but it could not be told before
            lookup.did_compile()
        if lookup.store is not None and not lookup.uncacheable:
            try:
                self.pack(result, out)
                self._tie_to_roots(out, manifest)
                for path in results.texts_in(result, out):
                    manifest.add_left_behind(path)
            except Uncacheable as error:
                out.discard()
                self._unstorable(str(error), error.quiet)
        return result

    def _tie_to_roots(self, out: Output, manifest: Manifest) -> None:
        """The key lets a path move. That is right only if it was read, and not used as text."""
        read = [
            os.path.abspath(one.subject) for one in manifest.inputs.values() if one.kind in PATHS
        ]
        tied = {
            root
            for path, root in self._paths.items()
            if not manifest.outputs.holds(path)
            and not any(roots.holds(path.rstrip("/"), r) for r in read)
        }
        folders = {*map(roots.locate, self._paths.values()), *self.scanned.scan.values.folders}
        data = out.payloads().values()
        if named := [f for f in folders if any(os.fsencode(f) in part for part in data)]:
            project = roots.of_project([self._module, *manifest.modules])
            tied.update(name for folder in named for name in roots.holding(folder, project)[:1])
        for root in tied:
            manifest.add(PLACE, root, "the place of the project")

    def always_compiles(self) -> bool:
        """Whether running the function is a compile, if no back end that we hook says so."""
        return True

    def pack(self, result: Any, out: Output) -> None:
        """Raises Uncacheable."""
        tracer, untracked = results.pack(result, self.recipe.codec, out), self.lookup.untracked
        if tracer is not None and tracer not in self.found.dsls:
            untracked.append(f"it uses {tracer.NAME} in a way that we cannot follow")
        if untracked:  # a kernel has its own entry, so only its trace is lost
            raise Uncacheable(untracked[0], quiet=tracer is not None)

    def _unstorable(self, why: str, quiet: bool) -> None:
        lookup = self.lookup
        if not (quiet or self.is_foreign):
            if not (lookup.entry and self.found.traces):
                lookup.cannot_store(why)
                return
            warn_once(("unstorable", lookup.op), f"{lookup.op} is traced in every process: {why}.")
        lookup.forgo_shortcut(why)

    def load(self, artifact: Artifact) -> Any:
        return results.load(artifact, self.recipe.codec, self.lookup)

    def _verify(self, earlier: Artifact) -> Any:
        lookup, address, out = self.lookup, earlier.header.address, Output(is_wanted=True)
        lookup.outcome, lookup.found_ms, lookup.entry = None, 0.0, ""
        with lookup.timing("trace" if self.found.traces else "compile"):
            result = self.build(out, Inputs())
        if not self.found.traces:
            lookup.did_compile()
        agrees = results.are_same(out, earlier)
        lookup.entry = lookup.entry or address.digest
        lookup.reason = "verified" if agrees else "KERNELCACHE_VERIFY found a stale shortcut"
        if not agrees and lookup.store is not None:
            lookup.store.remove(address)
            warn_once(
                address,
                f"KERNELCACHE_VERIFY found a mismatch: the shortcut of {lookup.op}"
                f"({self.arguments.text()}) was stale, and is dropped. The function depends on "
                "something that a shortcut cannot see. Name it with depends_on(), or use "
                "shortcut=False.",
            )
        return result
