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
from typing import Any

from kernelcache._engine import finding
from kernelcache._engine.compile import Artifact, Compile, Output
from kernelcache._engine.frame import Frame, Trial, Trying
from kernelcache._host import environment
from kernelcache._inputs.inputs import Inputs
from kernelcache._model import pattern
from kernelcache._model.errors import CompileForbidden, Miss
from kernelcache._model.key import Key, to_json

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


class CandidateCompile:
    """The part of an attempt that only a candidate has."""

    def __init__(self, frame: Frame, compile: Compile[Any]) -> None:
        self._frame, self._compile = frame, compile

    def _is_own_fault(self, error: Exception) -> bool:
        return not is_hosts_fault(error) and self._compile.is_own_fault(error)

    @contextlib.contextmanager
    def reported_to(self, trial: Trial) -> Iterator[None]:
        """Tells the trial how the attempt ends. The compiles inside it are no candidates."""
        account = self._frame.account
        try:
            with Trying(None):
                yield
        except Exception as error:
            trial.fail(error, is_own=account.has_known_failure or self._is_own_fault(error))
            raise
        trial.entry = account.entry

    def raise_if_known(self, key: Key) -> None:
        try:
            error = finding.find(self._frame, _beside(key), self._load)
        except Miss:
            return
        self._frame.account.has_known_failure = True
        raise error

    def _load(self, artifact: Artifact) -> Exception:
        stored = json.loads(artifact[CODEC])
        return self._compile.error_like(**stored) or _builtin_like(**stored)

    @contextlib.contextmanager
    def remembering(self, key: Key, inputs: Inputs) -> Iterator[None]:
        """Around the build."""
        try:
            yield
        except Exception as error:
            frame = self._frame
            is_tracked = not (frame.why_no_shortcut() or inputs.manifest.untracked)
            if is_tracked and not frame.account.has_known_failure and self._is_own_fault(error):
                from kernelcache._engine import storing

                text = environment.redactor().text(str(error))[-_MAX_TEXT:]
                classes = [kind.__name__ for kind in type(error).__mro__]
                out = Output(is_wanted=True)
                out.add(CODEC, to_json({"classes": classes, "text": text}).encode())
                out.codec, frame.account.has_known_failure = CODEC, True
                storing.keep(frame, _beside(key), out, inputs, frame.elapsed_ms())
            raise


def _beside(key: Key) -> Key:
    return Key(f"failure of {key.address.family}", key.parts, key.shown)


def _builtin_like(classes: list[str], text: str) -> Exception:
    """The nearest builtin class, so that whatever caught the first error catches this one."""
    for kind in (getattr(builtins, name, None) for name in classes):
        if isinstance(kind, type) and issubclass(kind, Exception):
            with contextlib.suppress(TypeError):
                return kind(text)
    return Exception(text)
