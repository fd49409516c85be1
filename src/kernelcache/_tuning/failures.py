"""Remembers the candidates of a tuning that do not compile.

An autotuner passes over those, so a warm cache must be able to say so without a compile. A failure
is an entry of its own beside the kernel's key, and only a candidate looks for one. Any other call
compiles, and gets the compiler's own error.
"""

from __future__ import annotations

import builtins
import contextlib
import json
import re
import subprocess
from collections.abc import Iterator
from typing import Any, TypeVar

from kernelcache._engine import compiles, fetch
from kernelcache._engine import lookup as lookups
from kernelcache._engine.artifact import Artifact, Output
from kernelcache._engine.compiles import Compile
from kernelcache._engine.lookup import Lookup
from kernelcache._host import environment
from kernelcache._host.settings.config import setting
from kernelcache._inputs.inputs import Inputs
from kernelcache._model.errors import CompileForbidden, Miss
from kernelcache._model.key import Key, to_json
from kernelcache._model.patterns import pattern

_T = TypeVar("_T")

CODEC = "failure"
# A compiler's last words name the cause. What comes before may be the whole source.
_MAX_TEXT = 2000
_HOST_ERRORS = (OSError, MemoryError, ImportError, subprocess.TimeoutExpired, CompileForbidden)
_HOST_WORDS = pattern(
    r"no space|quota|file too large|read-only|permission denied|input/output error|no such file"
    r"|too many open|temporarily unavailable|out of memory|out_of_memory|memory allocation"
    r"|cannot allocate|bad_alloc|killed|died with|terminated|\bsignal \d|interrupt|timed out"
    r"|not_initialized|could not (?:be )?(?:open|writ)|(?:code|status):? (?:-\d+|1[3-9]\d)\b",
    re.IGNORECASE,
)


def is_hosts_fault(error: BaseException | str) -> bool:
    """Whether it shows a sign of a full disk, a kill or the like, which may not happen again."""
    seen: list[Any] = [error]
    for one in seen:
        if isinstance(one, _HOST_ERRORS) or _HOST_WORDS.search(str(one)):
            return True
        earlier = getattr(one, "__cause__", None) or getattr(one, "__context__", None)
        seen += [earlier] if earlier is not None and earlier not in seen else []
    return False


class Trial:
    """What became of one candidate. `is_own` says that its error would come again."""

    def __init__(self) -> None:
        self.entry, self.is_own = "", True
        self.error: Exception | None = None

    def fail(self, error: Exception, *, is_own: bool) -> None:
        if error is not self.error:
            self.error, self.is_own = error, is_own


current = lookups.trial.get


def trying(trial: Trial | None) -> contextlib.AbstractContextManager[None]:
    """The compiles in this block are those of a candidate."""
    return setting(lookups.trial, trial)


class Fallible(Compile[_T]):
    """A compile that may be a candidate."""

    def is_own_fault(self, error: Exception) -> bool:
        """Whether the same inputs would fail again, on any host."""
        return not is_hosts_fault(error)

    def error_like(self, classes: list[str], text: str) -> Exception:
        """For a remembered failure. It must be caught by whatever caught the first."""
        kinds = (getattr(builtins, name, None) for name in classes)
        for kind in kinds:
            if isinstance(kind, type) and issubclass(kind, Exception):
                with contextlib.suppress(TypeError):
                    return kind(text)
        return Exception(text)


def serve(lookup: Lookup, compile: Fallible[_T]) -> _T:
    """`compiles.serve`, which for a candidate also looks for a failure, and stores one."""
    if current() is None:
        return compiles.serve(lookup, compile)

    def from_store(key: Key) -> _T:
        with contextlib.suppress(Miss):
            return fetch.find(lookup, key, compile.load)
        raise_if_known(lookup, key, compile)
        return fetch.fetch(lookup, key, _Remembering(lookup, key, compile))

    with reported(lookup, compile):
        if (key := compiles.key_of(lookup, compile)) is None:
            return compiles.serve(lookup, compile)
        return compiles.remembered(lookup, key, compile, lambda: from_store(key))


@contextlib.contextmanager
def reported(lookup: Lookup, compile: Fallible[Any]) -> Iterator[None]:
    """Tells the trial how the lookup ends. The compiles inside it are no candidates."""
    trial = current() or Trial()
    try:
        with trying(None):
            yield
    except Exception as error:
        trial.fail(error, is_own=lookup.has_known_failure or compile.is_own_fault(error))
        raise
    trial.entry = lookup.entry


def _beside(key: Key) -> Key:
    return Key(f"failure of {key.address.family}", key.parts, key.shown)


def raise_if_known(lookup: Lookup, key: Key, compile: Fallible[Any]) -> None:
    def load(artifact: Artifact) -> Exception:
        return compile.error_like(**json.loads(artifact[CODEC]))

    try:
        error = fetch.find(lookup, _beside(key), load)
    except Miss:
        return
    lookup.has_known_failure = True
    raise error


@contextlib.contextmanager
def remembering(lookup: Lookup, key: Key, compile: Fallible[Any], inputs: Inputs) -> Iterator[None]:
    """Around a candidate's build."""
    try:
        yield
    except Exception as error:
        is_tracked = not (lookup.untracked or inputs.manifest.untracked)
        if is_tracked and not lookup.has_known_failure and compile.is_own_fault(error):
            text = environment.redactor().text(str(error))[-_MAX_TEXT:]
            classes = [kind.__name__ for kind in type(error).__mro__]
            out = Output(is_wanted=True)
            out.add(CODEC, to_json({"classes": classes, "text": text}).encode())
            out.codec, lookup.has_known_failure = CODEC, True
            fetch.keep(lookup, _beside(key), out, inputs, lookup.elapsed_ms())
        raise


class _Remembering(Compile[_T]):
    def __init__(self, lookup: Lookup, key: Key, compile: Fallible[_T]) -> None:
        self._lookup, self._key, self._compile = lookup, key, compile

    def load(self, artifact: Artifact) -> _T:
        return self._compile.load(artifact)

    def build(self, out: Output, inputs: Inputs) -> _T:
        # Another process may have tried it while this one waited for the lock.
        raise_if_known(self._lookup, self._key, self._compile)
        with remembering(self._lookup, self._key, self._compile, inputs):
            return self._compile.build(out, inputs)
