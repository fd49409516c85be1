"""From a call that memory did not serve, to its result: by a shortcut, or by running it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from kernelcache import _cache, _modes, _registry
from kernelcache._arguments import Arguments
from kernelcache._cache import Miss, Record
from kernelcache._config import careful, setting
from kernelcache._core import entry as entries
from kernelcache._core import explain
from kernelcache._core.entry import Entry
from kernelcache._core.errors import BadEntry, CompileForbidden, Unencodable
from kernelcache._core.key import Key
from kernelcache._core.redact import shown_variable
from kernelcache._lookup import Lookup
from kernelcache._runtime import environment
from kernelcache._runtime.messages import cause, warn_once
from kernelcache._sources import programs
from kernelcache._sources.dependencies import Dependencies, Unknown, dependencies
from kernelcache._sources.ownership import opaque_package_of
from kernelcache._sources.recipe import Recipe, StandIn
from kernelcache._sources.walk import Walk

BYTES, CODEC = "bytes", "codec"
_DATA, _PROGRAMS = "data", "programs"

# Off for a mere look at the cache: then a call that has no shortcut raises CompileForbidden.
may_trace: ContextVar[bool] = ContextVar("may_trace", default=True)


class _Packages(StandIn):
    """The opaque packages that arguments came from. A new dtype then needs no new walk."""

    __slots__ = ("names",)

    def __init__(self, names: frozenset[str]) -> None:
        self.names = names

    def describe_to(self, walk: Walk, name: str) -> object:
        walk.packages |= self.names
        return None


class Call:
    """`identity` stands for the recipe's function, so that a walk from it can be kept."""

    # Whether running the function is a compile, if no back end that we hook says otherwise.
    always_compiles = True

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
        self._family, self._run = family, run
        owners = [opaque_package_of(root) for root in arguments.roots]
        own = [root for root, owner in zip(arguments.roots, owners, strict=True) if owner is None]
        packages = frozenset(filter(None, owners))
        self._roots = (recipe, _Packages(packages), *own)
        self._identity = identity and (identity, tuple(recipe.sources), packages, *map(id, own))
        self._dependencies: Dependencies | None = None
        self._key: Key | None = None
        self._unknown = ""
        # Why the key may lack something that the function read when it ran.
        self.unseen: list[str] = []
        self._forgone = "" if recipe.shortcut else "shortcut=False"

    def forgo_shortcut(self, why: str) -> None:
        self._forgone = why

    def key(self) -> Key | None:
        """The shortcut's key, or None if what the call depends on cannot be told."""
        if self._dependencies is None:
            self._walk(fresh=False)
        return self._key

    def _walk(self, *, fresh: bool) -> Dependencies:
        found = self._dependencies = dependencies(self._identity, self._roots, fresh=fresh)
        self.lookup.dsl = (
            found.adapters[0].NAME if found.adapters else CODEC if self.recipe.codec else BYTES
        )
        try:
            parts = found.parts(self.arguments.values.values())
        except Unknown as unknown:
            self._key, self._unknown = None, str(unknown)
            return found
        shown = {
            name: shown_variable(name.removeprefix("variable "), value)
            for name, value in parts.items()
            if name.startswith("variable ")
        }
        self._key = self._key_with(found, parts, shown)
        return found

    def _key_with(self, found: Dependencies, parts: dict[str, str], shown: dict[str, str]) -> Key:
        redactor = environment.redactor()
        walked = {name: redactor.constant(value) for name, value in found.arguments.items()}
        arguments = self.arguments
        return Key(
            self._family,
            parts | found.arguments | arguments.parts,
            shown | walked | arguments.shown(),
        )

    def result(self) -> Any:
        return self._uncached() if self.arguments.problem else self._through_store()

    def _missed(self) -> None:
        """No shortcut was found, and the function is about to run."""

    def _through_store(self) -> Any:
        lookup = self.lookup
        key, earlier = self.key(), None
        if key is not None and not self._forgone:
            with contextlib.suppress(Miss):
                if not lookup.settings.verify:
                    return _cache.find(lookup, key, self._load)
                earlier = _cache.find(lookup, key, lambda entry: entry)
            self._missed()
        if not may_trace.get():
            raise CompileForbidden(lookup.op, "it has no shortcut")
        # A walk that was only checked is good enough to read by, but not to write by.
        found = self._dependencies
        if found is None or found.is_reused:
            found = self._walk(fresh=True)
        key = self._prepare(found)
        traces = found.traces
        if earlier is not None and key is not None and earlier.header.address == key.address:
            return self._verify(found, earlier, traces)
        if key is None:
            with lookup.timing("trace") if traces else lookup.compiling():
                result, _ = self._build(found, traces)
        else:
            may_wait = not any(adapter.holds_lock() for adapter in _registry.imported_adapters())
            result = _cache.fetch(
                lookup,
                key,
                self._load,
                lambda: self._build(found, traces),
                compiles=not traces,
                may_wait=may_wait,
            )
        if lookup.reason and not lookup.compiled:
            is_first = lookup.reason == explain.FIRST
            if is_first and lookup.doubts:
                lookup.reason = ""
                return result
            lookup.reason = (
                "traced: first call with this key" if is_first else f"traced again: {lookup.reason}"
            )
        return result

    def _prepare(self, found: Dependencies) -> Key | None:
        """Before the function runs. Returns the key to store under, if any."""
        lookup, key = self.lookup, self._key
        for adapter in {*found.adapters, *_registry.imported_adapters()}:
            adapter.activate()
        plain = key or self._key_with(found, {}, {})
        lookup.notes = _cache.readable(plain) | {"sources": found.digest}
        lookup.sources = found.facts
        name = self.arguments.with_address()
        if name:
            warn_once(
                ("address", lookup.op, name),
                f"{name} of {lookup.op} holds a memory address, so every run will miss. "
                "Pass a value that says what the object is.",
            )
        if key is None or self._forgone:
            lookup.doubts.append(self._forgone or self._unknown)
            return None
        return key

    def _uncached(self) -> Any:
        lookup = self.lookup
        lookup.uncacheable = self.arguments.problem
        warn_once(
            ("argument", lookup.op, self.arguments.problem.partition(":")[0]),
            f"{lookup.op} compiles on every call, since {self.arguments.problem}. Pass plain "
            "values, such as a shape and a dtype, or give the object a __kernelcache_key__.",
        )
        self._walk(fresh=False)  # for the name of its DSL
        with lookup.compiling(), setting(careful, True):
            return _modes.real(self._run())

    def _build(self, found: Dependencies, traces: bool) -> tuple[Any, Record | None]:
        lookup = self.lookup
        if lookup.store is None:
            watching: contextlib.AbstractContextManager[list[str]] = contextlib.nullcontext([])
        else:
            watching = found.watching(lookup.programs)
        # A cached function that this one calls must not answer from a stale memory.
        with watching as doubts, setting(careful, True):
            result = _modes.real(self._run())
        self.unseen = doubts
        lookup.doubts += doubts
        if traces and lookup.outcome is None and self.always_compiles:
            # Its DSL's back end never came into it.
            lookup.check_policy()  # late, but it could not be told before
            lookup.did_compile()
        if lookup.store is None or lookup.uncacheable:
            return result, None
        try:
            record = self._record(result, found)
        except Unencodable as error:
            self._unstorable(str(error), traces)
            return result, None
        if record is not None and lookup.programs:
            record = record._replace(meta={**record.meta, _PROGRAMS: lookup.programs})
        return result, record

    def _unstorable(self, why: str, traces: bool) -> None:
        lookup = self.lookup
        if lookup.entry and traces:
            warn_once(("unstorable", lookup.op), f"{lookup.op} is traced in every process: {why}.")
            lookup.doubts.append(why)
        else:
            _cache.cannot_store(lookup, why)

    def _record(self, result: Any, found: Dependencies) -> Record | None:
        codec, doubts = self.recipe.codec, self.lookup.doubts
        if codec is None and type(result) is not bytes:
            for adapter in _registry.imported_adapters():
                pointer = adapter.shortcut_to(result)
                if pointer is not None:
                    if adapter not in found.adapters:
                        doubts.append(f"it uses {adapter.NAME} in a way that we cannot follow")
                    address, meta, payloads = pointer
                    meta = {**meta, "entry": address.name}
                    record = Record(adapter.NAME, payloads, meta, kind=entries.SHORTCUT)
                    return None if doubts else record
            raise Unencodable(f"a {type(result).__qualname__} cannot be stored without codec=")
        if doubts:
            raise Unencodable(doubts[0])
        if codec is None:
            return Record(BYTES, {_DATA: result})
        try:
            return Record(CODEC, {_DATA: bytes(memoryview(codec.encode(result)))})
        except Exception as error:
            raise Unencodable(f"its codec raised {cause(error)}") from None

    def _load(self, entry: Entry) -> Any:
        header, codec, store = entry.header, self.recipe.codec, self.lookup.store
        if _PROGRAMS in header.meta:
            if name := programs.changed(header.meta[_PROGRAMS]):
                raise Miss(f"compiler {name} or its variables changed")
            self.lookup.programs |= header.meta[_PROGRAMS]
        if header.kind == entries.RESULT:
            return codec.decode(entry.payload(_DATA)) if codec else entry.payload(_DATA)
        address = header.points_to
        if address is None or store is None:
            raise BadEntry("it points nowhere")
        found = store.get(address)
        if found is None:
            raise Miss(explain.EVICTED)
        self.lookup.entry = address.digest
        result = _registry.adapter(header.codec).follow(entry, found.entry)
        self.lookup.reached(found.outcome)
        return result

    def _verify(self, found: Dependencies, earlier: Entry, traces: bool) -> Any:
        lookup = self.lookup
        lookup.outcome, lookup.found_ms, lookup.entry = None, 0.0, ""
        with lookup.timing("trace" if traces else "compile"):
            result, record = self._build(found, traces)
        if not traces:
            lookup.did_compile()
        agrees = (
            record is not None
            and record.meta.get("entry") == earlier.header.meta.get("entry")
            and record.meta.get("call") == earlier.header.meta.get("call")
            and (
                record.kind == entries.SHORTCUT or record.payloads[_DATA] == earlier.payload(_DATA)
            )
        )
        lookup.entry = lookup.entry or earlier.header.address.digest
        lookup.reason = "verified" if agrees else "KERNELCACHE_VERIFY found a stale shortcut"
        if not agrees and lookup.store is not None:
            lookup.store.remove(earlier.header.address)
            warn_once(
                earlier.header.address,
                f"KERNELCACHE_VERIFY found a mismatch: the shortcut of {lookup.op}"
                f"({self.arguments.text()}) was stale, and is dropped. The function depends on "
                "something that a shortcut cannot see. List it in sources=, or use shortcut=False.",
            )
        return result
