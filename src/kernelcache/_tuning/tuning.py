"""Tuning results: small entries of plain data, for any library's autotuner.

A kernel that communicates hangs if one rank benchmarks while another waits or hits. So in a job of
several ranks nobody waits, and a result is used only if its kernels show no way to wait for
another rank. The kernels that `share_tuning` names are treated as in a job of one.
"""

from __future__ import annotations

import contextlib
import fnmatch
import json
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from kernelcache._engine import finding
from kernelcache._engine.attempt import Attempt
from kernelcache._engine.compile import Artifact, Compile, Output, Policy
from kernelcache._engine.frame import Frame
from kernelcache._host import target
from kernelcache._host.messages import warn_once
from kernelcache._host.modes import is_compile_only
from kernelcache._host.ranks import has_several_ranks
from kernelcache._host.settings.config import settings
from kernelcache._inputs.inputs import Inputs
from kernelcache._model import lazy
from kernelcache._model.errors import CompileForbidden, Miss, cause
from kernelcache._model.key import Key, to_json
from kernelcache._model.reason import TUNING, Cause, Reason
from kernelcache._store.opening import open_store
from kernelcache._tuning.choices import Choices
from kernelcache._tuning.tuner import CODEC, FULL, PAYLOAD, Table, Tuner

if TYPE_CHECKING:
    from kernelcache._engine.progress import Step

_T = TypeVar("_T")
_RESULT = "result"


def tune(tuner: Tuner[_T]) -> _T:
    """The tuner's result, found once across processes and hosts."""
    # A tuner holds the kernel's tensors. A cycle would keep them until the next garbage collection,
    # and torch's CUDA graphs raise if a tensor outlives its call.
    tuning: Tuning[_T] = Tuning(weakref.proxy(tuner))
    tuner.tuning = tuning
    return tuning.result()


def is_shared(name: str) -> bool:
    """Whether the tuning results of the kernel `module.function` are reused whatever it does."""
    now = settings()
    spellings = (name, name.rpartition(".")[2])
    is_named = any(
        fnmatch.fnmatchcase(spelling, pattern)
        for pattern in now.share_tuning
        for spelling in spellings
    )
    return (is_named or not has_several_ranks()) and open_store(now) is not None


def gpu_model() -> str:
    """Of the GPU that a benchmark would run on."""
    cuda: Any = sys.modules.get("torch.cuda")
    if cuda is not None and cuda.is_initialized():
        return str(cuda.get_device_name())
    return target.gpu_model()


class _Tuned(NamedTuple):
    """What this process found by its own benchmark."""

    result: Any


class _Loaded(NamedTuple):
    data: Any
    table: Table | None


class Tuning(Compile["_Tuned | _Loaded"], Generic[_T]):
    """A compile whose build is a benchmark, and whose artifact is plain data."""

    def __init__(self, tuner: Tuner[_T]) -> None:
        self._tuner, self.op, self.dsl = tuner, TUNING + tuner.name, tuner.dsl
        self.family, self.memory = f"tuning {tuner.dsl} {tuner.subject or tuner.name}", tuner.memory
        self._choices = Choices(tuner) if tuner.count else None
        self.has_key = self.has_tuned = False
        self.is_shared = not has_several_ranks() if tuner.is_off else is_shared(tuner.name)
        self._policy = Policy(work="other", wait=self.is_shared, settings=tuner.settings)
        self._key: Key | None = None
        self._where_found = ""
        # Why each stored result that was tried is of no use, and the last one that was loaded.
        self._rejected: dict[bytes, str] = {}
        self._loaded = b""

    def result(self) -> _T:
        tuner, has_store = self._tuner, open_store(self._tuner.settings or settings()) is not None
        if not tuner.is_off and (self.is_shared or (has_store and not tuner.has_hooks())):
            self._key = self._key_from(tuner.key, self.family)
        self.has_key = self._key is not None
        if is_compile_only():
            return self._stored_or_untuned()
        if self.has_key:
            return self._use(self._find_or_tune())
        self.has_tuned = True
        return self._search()[0]

    def _key_from(self, add: Callable[[Inputs], None], family: str) -> Key | None:
        try:
            add(inputs := Inputs())
            if self._tuner.is_on_gpu:
                inputs.value("GPU model", gpu_model())
            return inputs.as_key(family)
        except Exception as error:
            warn_once(self.family, f"the {self.op} is not stored ({cause(error)}).")
            return None

    @lazy
    def _loose_key(self) -> Key | None:
        is_listed = self._choices is not None
        return self._key_from(self._tuner.loose_key, f"latest {self.family}") if is_listed else None

    def _stored_or_untuned(self) -> _T:
        self.memory = None
        with Attempt(self, self._policy._replace(report=False), key=lambda: self._key) as attempt:
            found = attempt.peek()
        try:
            if found is not None and isinstance(found.value, _Loaded):
                return self._tuner.use(*found.value)
        except CompileForbidden:
            raise
        except Exception:  # the winner does not compile here, which a real run will report
            pass
        return self._tuner.untuned()

    def _find_or_tune(self) -> _Tuned | _Loaded:
        frame = self._frame = Frame(self.op, self.dsl, self._policy, function=self._tuner.function)
        frame.key = self._key
        with frame, Attempt(self, self._policy, frame, lambda: self._key) as attempt:
            if (found := attempt.peek()) is not None:
                return found.value
            if self._loose_key is not None:
                with contextlib.suppress(Miss):
                    latest = finding.find(frame, self._loose_key, lambda a: self.load(a.linked()))
                    return attempt.remember(latest)
            if (found := attempt.find()) is not None:
                return found.value
            tuned = attempt.build()
            if frame.account.entry and self._key is not None and self._loose_key is not None:
                self._store_link(self._key, self._loose_key)
            return tuned

    def _store_link(self, key: Key, loose_key: Key) -> None:
        link = Attempt(self, self._policy, self._frame, lambda: loose_key)
        out = link.new_output()
        out.link(key.address.name)
        out.add("entry", b"")
        link.store(out, Inputs(), self._frame.elapsed_ms())

    def _use(self, found: _Tuned | _Loaded) -> _T:
        """Outside the frame, since what a compile raises must not pass for a damaged entry."""
        if isinstance(found, _Tuned):
            return found.result  # type: ignore[no-any-return]
        try:
            return self._tuner.use(*found)
        except CompileForbidden:
            raise
        except Exception as error:
            why = cause(error)
        return self.without_stored_winner(why)

    def without_stored_winner(self, why: str) -> _T:
        """Tunes again, unless another process has done so meanwhile."""
        self._rejected[self._loaded], self.memory = f"the stored winner failed ({why})", None
        return self._use(self._find_or_tune())

    def found_elsewhere(self, where: str) -> None:
        self._where_found = where

    @contextlib.contextmanager
    def benchmark(self, count: int = 0) -> Iterator[Step]:
        from kernelcache._engine import progress
        from kernelcache._engine.workers import pool

        with pool.quiet(), progress.shown("timed", count) as step:
            yield step

    def time(
        self,
        indices: list[int],
        measure: Callable[[list[int], float], list[Any]],
        *,
        may_shorten: bool,
        kernel_of: Callable[[int], Hashable] = int,
    ) -> dict[int, tuple[Any, float]]:
        from kernelcache._tuning import rounds

        if may_shorten and not settings().full_tuning:
            return rounds.shortened(indices, measure, kernel_of)
        timings = measure(indices, FULL)
        return {index: (timing, FULL) for index, timing in zip(indices, timings, strict=True)}

    def load(self, artifact: Artifact) -> _Loaded:
        if self._tuner.again:
            raise Miss(Reason(Cause.FORCED, "tuning was forced"))
        content = b"".join(artifact[name] for name in artifact.names())
        if content in self._rejected:
            raise Miss(self._rejected[content])
        table = None
        if self._choices is not None:
            if PAYLOAD not in artifact:
                raise Miss("an earlier release stored it")
            is_exact = self._key is not None and artifact.header.address == self._key.address
            table = Table.decode(artifact[PAYLOAD])
            table = self._choices.usable(table, is_exact=is_exact, is_shared=self.is_shared)
        found = _Loaded(self._tuner.restore(json.loads(artifact[_RESULT])), table)
        self._loaded = content
        return found

    def _search(self) -> tuple[_T, dict[str, bytes] | Reason]:
        """The result, and its payloads or why it has none."""
        unusable, table = Reason(Cause.NOT_STORED, "tuning gave no usable result"), None
        if self._choices is None:
            result, data = self._tuner.search()
        else:
            if self._rejected:
                self._choices.incomplete = None
            result, measured, winner, may_wait = self._choices.measure()
            if may_wait and not self.is_shared:
                why = f"a kernel may wait for another rank: {may_wait}"
                return result, Reason(Cause.NOT_STORED, why)
            if winner is None or not self.has_key:
                return result, unusable
        try:
            if self._choices is not None and winner is not None:
                table = self._choices.table(measured, winner, may_wait)
                data = self._tuner.data_of(table)
            if data is None:
                return result, unusable
            listed = {PAYLOAD: table.encode()} if table else {}
            return result, {_RESULT: to_json(data).encode(), **listed}
        except Exception as error:
            why = f"it is not plain data ({cause(error)})"
            warn_once(self.family, f"the {self.op} is not stored: {why}.")
            return result, Reason(Cause.NOT_STORED, why)

    def build(self, out: Output, inputs: Inputs) -> _Tuned:
        frame, compiles = self._frame, self._tuner.compiles
        if compiles:
            frame.check_policy()
        try:
            # Candidates that pass through the cache report their own time.
            with frame.timing("compile") if compiles else contextlib.nullcontext():
                result, payloads = self._search()
        except Miss:
            frame.put_off()
            raise
        self.has_tuned = True
        if self._where_found:
            frame.found_elsewhere(self._where_found)
        else:
            frame.did_compile()
        if isinstance(payloads, Reason):
            frame.refuse(payloads, quiet=True)
        else:
            out.codec = CODEC
            for name, payload in payloads.items():
                out.add(name, payload, compress=name == PAYLOAD)
        return _Tuned(result)
