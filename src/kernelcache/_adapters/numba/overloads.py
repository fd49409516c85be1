"""One overload, which is a function compiled for some types, on any of numba's targets."""

from __future__ import annotations

import contextlib
import importlib.util
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

from numba.core import config, entrypoints, errors, sigutils
from numba.core.compiler_lock import global_compiler_lock

from kernelcache._adapters.numba import extensions
from kernelcache._adapters.numba.sources import Source, Sources, is_dispatcher
from kernelcache.adapter import (
    Artifact,
    Compile,
    Frame,
    Inputs,
    Output,
    Policy,
    SplitLookup,
    Uncacheable,
    cached,
    cause,
    is_on,
    settings,
)

_HISTORY = "_kernelcache_history"
# With one of these, the user wants to see the compile or what it leaves.
_WATCHING = (
    *("DEBUG", "DUMP_", "ANNOTATE", "HTML", "DIFF_IR", "TRACE", "PARALLEL_DIAGNOSTICS"),
    *("JIT_COVERAGE", "LLVM_PASS_TIMINGS"),
)
# These differ between hosts, and change no code. Every other setting is an input.
_NOT_INPUTS = (
    *("CACHE_DIR", "CACHE_LOCATOR_CLASSES", "NUMBA_NUM_THREADS", "NUMBA_DEFAULT_NUM_THREADS"),
    *("THREADING_LAYER", "THREADING_LAYER_PRIORITY", "COLOR_SCHEME", "CHROME_TRACE"),
    *("CUDA_DRIVER", "CUDA_INCLUDE_PATH", "CUDA_LOG_LEVEL", "GDB_BINARY"),
)
# The states of the extensions when numba could first have compiled them.
_frozen_extensions: dict[int, Source] = {}
# The code of the overloads that numba has compiled for their callers.
_compiled_inside: set[Any] = set()
# The monkeypatches that were in place at each compile.
_earlier_patches: set[str] = set()


class Compiled(NamedTuple):
    """How one of a dispatcher's overloads came about."""

    source: Source
    # Its declared result type, and the options that it may have from its first caller.
    declared: str
    inherited: str


class Handover:
    """Stands in for numba's own cache during one call, to give it a result or to get one."""

    cache_path = None

    def __init__(self, result: Any = None) -> None:
        self.result = result

    def load_overload(self, signature: Any, context: Any) -> Any:
        return self.result

    def save_overload(self, signature: Any, result: Any) -> None:
        self.result = result


def history_of(dispatcher: Any) -> dict[Any, Compiled]:
    return vars(dispatcher).setdefault(_HISTORY, {})  # type: ignore[no-any-return]


def is_wanted(adapter: str) -> bool:
    if not is_on(adapter) or settings().disable:
        return False
    config.reload_config()
    return not any(
        value not in (None, 0, "", "none")
        for name, value in vars(config).items()
        if name.startswith(_WATCHING) and not name.startswith(("DEBUGINFO", "DEBUG_CACHE"))
    )


class Overload(Compile[Any]):
    """`owner` is a dispatcher, or else a plain function. `run` calls the hooked method."""

    # The attribute of `holder` in which numba keeps its own cache.
    cache_name = "_cache"
    # Those that are in progress, the outermost first. numba's lock lets one thread compile.
    running: ClassVar[list[Overload]] = []

    def __init__(self, owner: Any, signature: Any, run: Callable[[], Any], context: Any) -> None:
        self.owner = self.holder = owner
        self.function = getattr(owner, "py_func", owner)
        self.op = self.function.__name__
        self.family = f"{self.dsl} {self.function.__qualname__}"
        self.args, self.return_type = sigutils.normalize_signature(signature)
        self.signature = tuple(self.args), self.return_type
        self.run, self.context = run, context
        self.returned: Any = None
        self.reach: Sources | None = None
        self.is_stored = False
        self._known: dict[int, Source] = self.running[0]._known if self.running else {}
        self._inputs = Inputs()

    # For each target

    def options(self) -> Any:
        """What counts besides the owner's own options."""
        return ()

    def add_target(self, inputs: Inputs) -> None:
        raise NotImplementedError

    def add_history(self, inputs: Inputs, called: list[Source]) -> None:
        """Adds what earlier compiles of the callees change about this one."""

    def inherited(self) -> str:
        return ""

    def has_lines(self) -> bool:
        """Whether the code names its files and lines."""
        raise NotImplementedError

    def pack(self, result: Any, out: Output, reach: Sources) -> None:
        """Raises Uncacheable."""
        raise NotImplementedError

    def unpack(self, artifact: Artifact, reach: Sources) -> Any:
        raise NotImplementedError

    def is_from_numbas_cache(self) -> bool:
        """After `run`."""
        raise NotImplementedError

    def call(self, handover: Handover) -> None:
        """Runs the hooked method, with `handover` for a cache."""
        own = getattr(self.holder, self.cache_name)
        setattr(self.holder, self.cache_name, handover)
        try:
            self.returned = self.run()
        finally:
            setattr(self.holder, self.cache_name, own)

    # The key

    def _find_reach(self, known: dict[int, Source]) -> Sources:
        reach = Sources([self.owner, (self.signature, self.options())], known)
        helpers = [one for one in reach.sources if one.runs and not is_dispatcher(one.node)]
        for source in helpers:
            _frozen_extensions.setdefault(id(source.node), source)
        for source in helpers:
            _require_no_values(source, is_called=id(source.node) in reach.named)
        for source in reach.called():
            history = history_of(source.node)
            for result in source.node.overloads.values():
                earlier = history.get(tuple(result.signature.args))
                if earlier is None:
                    why = f"it calls {source.name}, which was compiled without kernelcache"
                    raise Uncacheable(why, quiet=True)
                _require_unchanged(source, earlier.source)
        return reach

    def _make_key(self) -> None:
        entrypoints.init_all()
        if extensions.llvm_options:
            raise Uncacheable(f"LLVM's {extensions.llvm_options[0]}", quiet=True)
        if not self.running:
            extensions.update(self._contexts())
        inputs, reach = self._inputs, self._find_reach(self._known)
        for source in reach.sources:
            _require_unchanged(source, _frozen_extensions.get(id(source.node), source))
        reach.add_to(inputs, with_lines=self.has_lines() or bool(config.FULL_TRACEBACKS))
        inputs.argument("types", self._text())
        self.add_history(inputs, reach.called())
        self.add_target(inputs)
        extensions.patches.add(inputs)
        for name, value in vars(config).items():
            is_for_gpu = "CUDA" in name and self.dsl == "numba"
            if name.isupper() and name[0] != "_" and name not in _NOT_INPUTS and not is_for_gpu:
                inputs.value(f"numba's setting {name}", repr(value))
        for package in ("numba", "llvmlite", "numpy"):
            inputs.package(package)
        inputs.value("python", sys.version.split()[0] + " -O" * sys.flags.optimize)
        # numba's own `np.convolve`, for one, calls BLAS if SciPy is there.
        inputs.value("SciPy is installed", importlib.util.find_spec("scipy") is not None)
        self.reach = reach

    def _contexts(self) -> tuple[Any, ...]:
        return self.context, self.context.typing_context

    def key(self, inputs: Inputs) -> None:
        inputs.values(self._inputs.as_key(self.family).parts)

    def describe(self) -> Mapping[str, str]:
        assert self.reach is not None
        return {name: text for one in self.reach.sources for name, text in one.constants.items()}

    # Hits and misses

    def load(self, artifact: Artifact) -> Any:
        assert self.reach is not None
        result = self.unpack(artifact, self.reach)
        self.is_stored = True
        return result

    def build(self, out: Output, inputs: Inputs) -> Any:
        assert self.reach is not None
        sources, handover = self.reach.sources, Handover()
        runs = [code for source in sources for code in source.runs]
        observing = inputs.observe(runs, memo="numba") if runs else contextlib.nullcontext()
        if _has_other_patches():
            self._frame.refuse("numba may reuse helpers that it compiled with other monkeypatches")
        with self.compiling(), extensions.patches.running(inputs), observing:
            self.call(handover)
        self.note_compiled()
        if out.is_wanted:
            try:
                for source in self._find_reach({}).sources:
                    if is_dispatcher(source.node):
                        _require_unchanged(source, self._known.get(id(source.node), source))
                self.pack(handover.result, out, self.reach)
                self.is_stored = True
            except Uncacheable as refusal:
                self._frame.refuse(str(refusal), quiet=refusal.quiet)
            except Exception as error:
                out.discard(f"numba cannot save it ({cause(error)})")
        self._is_built = True
        return handover.result

    def agrees(self, out: Output, stored: Artifact) -> bool:
        return bool(out.meta.get("code") == stored.meta["code"])

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        self.running.append(self)
        try:
            yield
        finally:
            self.running.pop()
            if not self.running:
                extensions.update(self._contexts(), after_compile=True)

    def is_part_of_caller(self) -> bool:
        """numba compiles its own helpers, overloads and inner functions for the caller alone."""
        if not self.running:
            return False
        reach = self.running[-1].reach
        if reach is not None and self.owner not in reach:
            return True
        is_overload = reach is None and "no_cpython_wrapper" in getattr(
            self.owner, "targetoptions", ()
        )
        return is_overload or not extensions.is_outside(self.function)

    def get(self) -> Any:
        """What the hooked method returns."""
        with global_compiler_lock:
            if self.is_part_of_caller():
                _compiled_inside.add(getattr(self.function, "__code__", None))
                return self.run()
            try:
                self._make_key()
            except Exception as error:
                return self._without_us(error)
            # Two processes could each hold the lock of a function that the other's calls.
            policy = Policy(wait=not self.running, verify=settings().verify)
            self._frame, self._is_built = Frame(self.op, self.dsl, policy, text=self._text), False
            with self._frame, self._steering(self._frame):
                result = cached(self, policy, self._frame)
            self.finish(result, is_loaded=not self._is_built)
            return self.returned

    def finish(self, result: Any, *, is_loaded: bool) -> None:
        if is_loaded:
            self.call(Handover(result))
            self.note_compiled()

    def _text(self) -> str:
        return re.sub(r" at 0x[0-9a-f]+", "", f"({', '.join(map(str, self.args))})")

    @contextlib.contextmanager
    def _steering(self, frame: Frame) -> Iterator[None]:
        """numba tries types that do not fit, and starts again when it needs a literal."""
        try:
            yield
        except errors.NumbaError as error:
            if self.running or isinstance(error, errors.ForceLiteralArg):
                frame.put_off()
            raise

    def _without_us(self, error: Exception) -> Any:
        """With `cache=True`, numba's own cache may still answer."""
        why = str(error) if isinstance(error, Uncacheable) else f"it has no key ({cause(error)})"
        own = type(getattr(self.holder, self.cache_name, None)).__name__
        with SplitLookup(self.op, self.dsl) as lookup, self._steering(lookup.frame):
            lookup.frame.describe_key = self._text
            lookup.frame.refuse(why, quiet=getattr(error, "quiet", False))
            if own in ("NullCache", "NoneType"):
                lookup.compiling()
            _has_other_patches()
            with self.compiling():
                self.returned = self.run()
            if self.is_from_numbas_cache():
                lookup.found_elsewhere("from numba's own cache")
                return self.returned
            lookup.compiling()
        self.note_compiled()
        return self.returned

    def note_compiled(self) -> None:
        if is_dispatcher(self.owner):
            with contextlib.suppress(Uncacheable):  # its callers are then refused too
                source = self._known.get(id(self.owner)) or Source(self.owner)
                compiled = Compiled(source, str(self.return_type or ""), self.inherited())
                history_of(self.owner)[tuple(self.args)] = compiled


def _has_other_patches() -> bool:
    """Call it before each compile. numba compiles its own helpers once, for all later ones."""
    inputs = Inputs()
    try:
        # An extension that has been registered since leaves those helpers as they would be.
        for patch in (one for one in extensions.patches.found() if not one.is_registered):
            patch.add(inputs)
        _earlier_patches.add(inputs.as_key("").address.digest)
    except Exception:  # the key says what is wrong with it
        _earlier_patches.add("unknown")
    return len(_earlier_patches) > 1


def _require_no_values(helper: Source, *, is_called: bool) -> None:
    """numba compiles a helper once for all its callers, with the values that it reads then.

    A hit would leave it uncompiled, and the next caller would get the values of a later time.
    """
    if helper.values and (is_called or not helper.codes.isdisjoint(_compiled_inside)):
        why = f"its helper {helper.name} reads {helper.values[0]}, which a hit would not freeze"
        raise Uncacheable(why, quiet=True)


def _require_unchanged(now: Source, then: Source) -> None:
    if not now.is_like(then):
        raise Uncacheable(f"a value that {now.name} reads changed after numba had compiled it")
