"""From a call to its key, and through memory. Every adapter's compile starts here.

call -> key -> memory -> fetch.py (tiers, lock, compile, store) -> lookup.py (one event)
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, Generic, TypeVar

from kernelcache._engine import fetch, memory, progress
from kernelcache._engine.artifact import Artifact, Output
from kernelcache._engine.lookup import Lookup
from kernelcache._inputs.inputs import Inputs
from kernelcache._model.errors import Uncacheable, cause
from kernelcache._model.key import Key

_T = TypeVar("_T")


class Compile(Generic[_T]):
    """One request to a compiler. A subclass says what its inputs are, and how to build and load."""

    # The names of the kernel and of its compiler, as events show them.
    op: str
    dsl: str
    # Compiles of one family explain each other's misses. By default it is `dsl` and `op`.
    family = ""
    # Where loaded results stay for this process, if anywhere. Clearing it frees them.
    memory: MutableMapping[Any, Any] | None = None

    def key(self, inputs: Inputs) -> None:
        """Adds the inputs that are known beforehand. If it raises, the compile is not cached."""
        raise NotImplementedError

    def build(self, out: Output, inputs: Inputs) -> _T:
        """Compiles. It puts the artifact in `out`, and what it comes to read in `inputs`."""
        raise NotImplementedError

    def load(self, artifact: Artifact) -> _T:
        """Makes the result that `build` returned. If it raises, the entry is not used."""
        raise NotImplementedError

    def describe(self) -> Mapping[str, str]:
        """Readable inputs behind a digest in the key. `get` asks on a miss, for the reason."""
        return {}


def cached(compile: Compile[_T]) -> _T:
    """The result, loaded or built once across threads, processes and hosts."""
    with Lookup(compile.op, compile.dsl) as lookup:
        return serve(lookup, compile)


def serve(
    lookup: Lookup, compile: Compile[_T], *, may_wait: bool = True, compiles: bool = True
) -> _T:
    """`cached`, as part of a lookup that the caller has begun. The options are `fetch`'s."""
    key = key_of(lookup, compile)
    if key is None:
        phase = lookup.compiling() if compiles else lookup.timing("trace")
        with progress.shown(f"waiting for {lookup.op}"), phase:
            return compile.build(Output(is_wanted=False), Inputs())

    from_store = functools.partial(fetch.fetch, may_wait=may_wait, compiles=compiles)
    return remembered(lookup, key, compile, lambda: from_store(lookup, key, compile))


def remembered(lookup: Lookup, key: Key, compile: Compile[_T], compute: Callable[[], _T]) -> _T:
    """Through the compile's memory, if it has one. What could not be stored may be stale."""
    if compile.memory is None:
        return compute()
    identity = (key.address, key.places, lookup.settings.dir)
    state = lambda: not lookup.uncacheable or None  # noqa: E731
    return memory.through(lookup, compile.memory, identity, compute, state=state)


def key_of(lookup: Lookup, compile: Compile[Any]) -> Key | None:
    """None if there is none. The lookup then knows why."""
    inputs = Inputs()
    try:
        compile.key(inputs)
        lookup.key = inputs.as_key(compile.family or f"{compile.dsl} {compile.op}")
    except Uncacheable as error:
        lookup.cannot_store(str(error), quiet=error.quiet)
        return None
    except Exception as error:  # if the call itself is wrong, the compiler will say so
        lookup.cannot_store(f"it has no key ({cause(error)})")
        return None
    lookup.manifest.include(inputs.manifest)
    lookup.untracked += inputs.no_shortcut
    return lookup.key
