"""A call of a Python function that compiles. A scan makes its key, so a hit does not run it."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, MutableMapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from kernelcache._engine import dsls
from kernelcache._engine.attempt import Attempt
from kernelcache._engine.compile import Artifact, Compile, Output, Policy
from kernelcache._engine.frame import Frame
from kernelcache._engine.memory import Slot
from kernelcache._functions import results
from kernelcache._host import debuggers, environment, modes
from kernelcache._host.messages import tolerated, warn_once
from kernelcache._host.settings.config import careful, setting
from kernelcache._inputs.arguments import Arguments
from kernelcache._inputs.files import roots
from kernelcache._inputs.inputs import Inputs
from kernelcache._inputs.kinds import ANSWER, LINK, PATHS, PLACE, Origin
from kernelcache._inputs.manifest import Manifest
from kernelcache._inputs.python import Packages, Recipe, outline
from kernelcache._inputs.python.internals import is_inert, opaque_package_of
from kernelcache._inputs.python.kept import Scans
from kernelcache._inputs.python.memo import Findings
from kernelcache._model.encoding import reference
from kernelcache._model.errors import CompileForbidden, Uncacheable, cause
from kernelcache._model.key import ARGUMENT, Key
from kernelcache._model.reason import Cause, Reason

if TYPE_CHECKING:
    from kernelcache._inputs.python.identity import Twins
    from kernelcache._inputs.python.reachable import PythonInputs

# Off for a mere look at the cache: then a call that has no shortcut raises CompileForbidden.
may_trace: ContextVar[bool] = ContextVar("may_trace", default=True)


def family_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return reference(function if hasattr(function, "__qualname__") else type(function))


def op_of(family: str) -> str:
    """`softmax.Softmax.compile` for `quack.softmax:Softmax.compile`."""
    module, _, qualname = family.partition(":")
    return f"{module.rpartition('.')[2]}.{qualname.replace('<locals>.', '')}"


def name_of(function: Any) -> str:
    """A function or a callable object, as events name it."""
    return op_of(family_of(function))


def _collectives() -> object:
    from kernelcache._host import ranks

    with tolerated("count the collectives of a cached function"):
        return ranks.collectives_begun() if ranks.has_several_ranks() else None
    return None


def _must_start_jax() -> bool:
    from kernelcache._host import ranks

    return ranks.must_start_jax_together()


class Call(Compile[Any]):
    """`identity` stands for the recipe's function, so that a scan from it can be kept.

    `is_foreign` says that the function was written for another cache. Its user then gets no
    advice, and an argument that has no encoding costs only the shortcut.
    """

    def __init__(
        self,
        frame: Frame,
        family: str,
        recipe: Recipe,
        identity: object,
        arguments: Arguments,
        run: Callable[[], Any],
        *,
        is_foreign: bool = False,
    ) -> None:
        self.frame, self.recipe, self.arguments = frame, recipe, arguments
        self.family, self.run, self.is_foreign = family, run, is_foreign
        owners = [opaque_package_of(root) if is_inert(root) else None for root in arguments.roots]
        own = [root for root, owner in zip(arguments.roots, owners, strict=True) if owner is None]
        packages = tuple(sorted(set(filter(None, owners))))
        self._subject: tuple[object, ...] = (packages, *own)
        self._scans = Scans(
            (recipe, Packages(packages), *own),
            identity and (identity, recipe.sources, packages, *map(id, own)),
            dsls.among,
        )
        self._found: Findings | None = None
        self._key: Key | None = None
        # Why there is no key, and why there is to be no shortcut even with one.
        self._no_key = Uncacheable("")
        self.no_shortcut = arguments.problem or ("" if recipe.shortcut else "shortcut=False")
        self._is_blind = self.did_run = self.has_talked = False
        self._module = str(getattr(recipe.function, "__module__", "__main__"))
        # The paths in its arguments that the key counts from a root, each with that root.
        self._paths: dict[str, str] = {}
        self._with_paths: list[str] = []
        self.twins: Twins | None = None

    def subject(self) -> str:
        """Tells its scan's memo from those of other calls."""
        return f"{self.family} {outline(self._subject)}"

    @property
    def found(self) -> Findings:
        subject = None if self.frame.settings.verify else self.subject
        return self._found or self._take(self._scans.quickest(subject))

    @property
    def scanned(self) -> PythonInputs:
        """A kept scan is enough to look for an entry, but running the function takes a new one."""
        if (fresh := self._scans.fresh()) is not self._found:
            self._take(fresh)
        return fresh

    def needs_callers_lock(self) -> bool:
        """By a scan that is not kept, since another thread is running the function."""
        from kernelcache._inputs.python import waits

        return waits.for_callers_lock(self._scans.new().scan)

    def shortcut_key(self) -> Key | None:
        """None if what the call depends on cannot be told."""
        return self._key if self.found else None

    def _take(self, found: Findings) -> Findings:
        self._found = found
        stored_as = results.CODEC if self.recipe.codec else results.BYTES
        self.frame.dsl = found.dsls[0].NAME if found.dsls else stored_as
        try:
            self._key = self._key_with(found.parts())
        except Uncacheable as error:
            # Its traceback would keep the caller's frames, and their tensors, in a cycle.
            self._key, self._no_key = None, error.with_traceback(None)
        return found

    def _key_with(self, parts: dict[str, str]) -> Key:
        (inputs := Inputs()).values(parts)
        self.key(inputs)
        return inputs.as_key(self.family)

    def key(self, inputs: Inputs) -> None:
        """The arguments. The scan supplies the other parts."""
        redact = environment.redactor().constant
        for name, value in self.found.arguments.items():
            inputs.value(name, value, shown=redact(value))
        exact, self._paths = self.arguments.portable(self._module)
        self._with_paths = [name for name in exact if exact[name] != self.arguments.parts[name]]
        for name, shown in self.arguments.shown().items():
            inputs.value(name, exact[name], shown=shown)
        if self.arguments.beyond_value:
            inputs.value("identity or order in the arguments", self.arguments.beyond_value)

    def state(self) -> str | None:
        """Changes with anything that the call reaches. None if a result may be stale anyway."""
        key = None if self._is_blind else self.shortcut_key()
        return key.address.digest if key else None

    def through(self, table: MutableMapping[Any, Any]) -> Any:
        """`result`, kept in memory by its key."""
        state = None if self.arguments.problem else self.state()
        if state is None:
            return self.result()
        with Slot(self.frame, table, state, self.state) as slot:
            found = slot.recall(self.needs_callers_lock)
            return slot.remember(self.result()) if found is None else found.value

    def result(self, missed: Callable[[str], None] | None = None) -> Any:
        """`missed` hears the name of an entry that is missing, before the function runs."""
        frame = self.frame
        if self.arguments.problem and not self.is_foreign:
            return self._uncached()
        # Where compiles are forbidden, a function that does more than trace must not run.
        if debuggers.attached() and (self.found.traces or frame.settings.on_compile != "error"):
            self.no_shortcut = self.no_shortcut or "a debugger or a coverage tool is attached"
        if "jax" in self.found.packages and _must_start_jax():
            self.no_shortcut = self.no_shortcut or "it may start JAX, which takes all processes"
        policy = Policy(
            work="trace" if self.found.traces else "compile",
            wait=dsls.may_wait(),
            verify=frame.settings.verify,
            remember_failure=self.is_foreign,
        )
        with Attempt(self, policy, frame, self._wanted_key) as attempt:
            if (found := attempt.peek()) is not None:
                return found.value
            if missed is not None and (key := self._wanted_key()) is not None:
                missed(key.address.digest)
            if not may_trace.get():
                raise CompileForbidden(frame.op, "it has no shortcut")
            self._prepare()
            if self._may_wait_for_others():
                attempt.never_wait()  # whoever has our lock may be waiting for this caller
            if (found := attempt.find()) is not None:
                return found.value
            frame.account.lost_shortcut = True
            return attempt.build()

    def _may_wait_for_others(self) -> bool:
        from kernelcache._inputs.python import waits

        return waits.for_ranks(self.scanned.scan) or waits.for_callers_lock(self.scanned.scan)

    def _wanted_key(self) -> Key | None:
        return None if self.no_shortcut else self.shortcut_key()

    def _prepare(self) -> None:
        """Scans afresh before the function runs, which may change the key."""
        from kernelcache._engine import reasons

        found = self.scanned
        frame, key = self.frame, self._key
        for dsl in {*found.dsls, *dsls.imported()}:
            dsl.activate()
        frame.notes = reasons.readable(key or self._key_with({})) | {"sources": found.digest}
        frame.sources = found.inputs
        if name := self.arguments.with_address():
            warn_once(
                ("address", frame.op, name),
                f"{name} of {frame.op} holds a memory address, so every run will miss. "
                "Pass a value that says what the object is.",
            )
        if self._wanted_key() is None:
            frame.refuse(Reason(Cause.NO_SHORTCUT, self.no_shortcut or str(self._no_key)))

    def _uncached(self) -> Any:
        frame, problem = self.frame, self.arguments.problem
        frame.refuse(problem, quiet=True)
        warn_once(
            ("argument", frame.op, problem.partition(":")[0]),
            f"{frame.op} compiles on every call, since {problem}. Pass plain "
            "values, such as a shape and a dtype, or give the object a __kernelcache_key__.",
        )
        self.shortcut_key()  # for the name of its DSL
        with frame.compiling(), setting(careful, True):
            return modes.real(self.run())

    def build(self, out: Output, inputs: Inputs) -> Any:
        frame, manifest, self.did_run = self.frame, inputs.manifest, True
        collectives = _collectives()
        # A cached function that this one calls must not answer from a stale memory.
        with setting(careful, True):
            result = self.scanned.run(self.run, manifest, self.arguments.strings())
        result = modes.real(result)
        if changes := manifest.changes():
            manifest.untracked.append(f"during the call, {changes}")
        if collectives != _collectives():
            from kernelcache._inputs.python import waits

            # Another thread's collective proves nothing about a call that is known to make none.
            if not manifest.untracked and waits.in_output():
                manifest.untracked.append("ranks have talked during the call")
            self.has_talked = bool(manifest.untracked)
        elif manifest.untracked:
            self.has_talked = self._may_have_talked_through_jax(manifest)
        self._is_blind = bool(manifest.untracked)
        if self.arguments.instances:
            self._look_for_twins(manifest)
        frame.include(manifest)
        if self.found.traces and frame.account.outcome is None and self.always_compiles():
            # Its DSL's back end never came into it.
            frame.check_policy()  # late, but it could not be told before
            frame.did_compile()
        if frame.store is not None and not frame.why_not_stored():
            try:
                self.pack(result, out)
                self._add_ties(result, out, manifest)
            except Uncacheable as error:
                out.discard()
                self._unstorable(str(error), error.quiet)
        return result

    def _may_have_talked_through_jax(self, manifest: Manifest) -> bool:
        """JAX does not count its collectives, and any program on a global array may be one."""
        from kernelcache._host import ranks

        uses_jax = "jax" in self.found.packages or any("jax" in why for why in manifest.untracked)
        return uses_jax and ranks.has_several_of_jax()

    def _add_ties(self, result: Any, out: Output, manifest: Manifest) -> None:
        """What else the result holds of this host. An error of ours must not fail the job."""
        try:
            self._tie_to_roots(out, manifest)
            self._tie_to_hash_seed(manifest)
            for path in results.texts_in(result, out):
                manifest.add_left_behind(path)
        except Uncacheable:
            raise
        except Exception as error:
            raise Uncacheable(f"looking at its result raised {cause(error)}") from None

    def _tie_to_roots(self, out: Output, manifest: Manifest) -> None:
        """The key lets a path move. That is right only if it was read, and not used as text."""
        from kernelcache._inputs.python import moves

        read = [
            os.path.abspath(one.subject)
            for one in manifest.inputs.values()
            if one.kind in PATHS - {LINK}
        ]
        tied = {
            root
            for path, root in self._paths.items()
            if not manifest.outputs.holds(path)
            and not any(roots.holds(path.rstrip("/"), r) for r in read)
        }
        parameters = [name.removeprefix(ARGUMENT).partition("[")[0] for name in self._with_paths]
        listed = (one for one in manifest.inputs.values() if one.origin == Origin.PROJECT)
        own = (one.subject for one in listed if one.kind in PATHS and one.subject[:1] == "/")
        folders, is_computed = moves.folders(self.scanned.scan, parameters, own)
        folders.update(map(roots.locate, self._paths.values()))
        data = out.payloads().values()
        project = roots.of_project([self._module, *manifest.modules])
        # Text such as a module's `repr` holds a path that no code has named.
        beside = {f"{f}/" for root, f in project.items() if root.startswith("beside ")}
        named = [f for f in folders | beside if any(os.fsencode(f) in part for part in data)]
        if named := named + [f for f in folders if is_computed and "-packages" not in f]:
            tied.update(name for folder in named for name in roots.holding(folder, project)[:1])
            tied.update(["cwd"] if project.get("cwd") in named else ())
        for root in tied:
            manifest.add(PLACE, root, "the place of the project")

    def _tie_to_hash_seed(self, manifest: Manifest) -> None:
        from kernelcache._inputs.python import set_order

        parts = self.arguments.parts.items()
        with_sets = [name.removeprefix(ARGUMENT) for name, text in parts if 'set",' in text]
        scan = self.scanned.scan
        if set_order.may_matter(scan, with_sets):
            seed = manifest.add(ANSWER, "hash", "PYTHONHASHSEED, which orders a set,")
            if seed != repr("random") and set_order.may_matter(scan, with_sets, only_earlier=True):
                raise Uncacheable(
                    "it may loop over a set of strings, whose order depends on how the set was "
                    "filled (sort it)"
                )

    def _look_for_twins(self, manifest: Manifest) -> None:
        from kernelcache._inputs.python.identity import Twins

        try:
            twins = Twins(self.scanned.scan, self.arguments.instances)
        except Exception as error:  # from a user's object
            manifest.untracked.append(f"looking at its arguments raised {cause(error)}")
            return
        if twins.found:
            name, self.twins = type(twins.found[0]).__name__, twins
            why = f"it may ask whether a {name} in its arguments `is` an equal one (use ==)"
            manifest.untracked.append(why)

    def always_compiles(self) -> bool:
        """Whether running the function is a compile, if no back end that we hook says so."""
        return True

    def pack(self, result: Any, out: Output) -> None:
        """Raises Uncacheable."""
        dsl = results.pack(result, self.recipe.codec, out)
        if dsl is not None and dsl not in self.found.dsls:
            unseen = f"it uses {dsl.NAME} in a way that we cannot follow"
            self.frame.refuse(Reason(Cause.NO_SHORTCUT, unseen))
        if why := self.frame.why_no_shortcut():
            # A kernel has its own entry, so only its trace is lost.
            raise Uncacheable(why.detail, quiet=dsl is not None or self._no_key.quiet)

    def _unstorable(self, why: str, quiet: bool) -> None:
        frame = self.frame
        if not (quiet or self.is_foreign):
            if not (frame.account.entry and self.found.traces):
                frame.refuse(why)
                return
            warn_once(("unstorable", frame.op), f"{frame.op} is traced in every process: {why}.")
        frame.refuse(Reason(Cause.NO_SHORTCUT, why))

    def load(self, artifact: Artifact) -> Any:
        return results.load(artifact, self.recipe.codec)

    def agrees(self, out: Output, stored: Artifact) -> bool:
        return results.are_same(out, stored)
