"""What an adapter says about a library's autotuner. `tuning.py` stores and shares the result."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Hashable, MutableMapping
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar

from kernelcache._model.key import to_json

if TYPE_CHECKING:
    from kernelcache._engine.progress import Step
    from kernelcache._host.settings import Settings
    from kernelcache._inputs.inputs import Inputs

_T = TypeVar("_T")

# The codec of a tuning's entry, and the payload that holds its `Table`. The payload "result" is
# the library's own JSON. A candidate that does not compile has an entry with the codec "failure".
CODEC, PAYLOAD = "tuning", "candidates"
# The share of the library's own benchmark that a candidate was timed with.
FULL = 1.0
NOT_KNOWN = "what its kernels do is not known"


class Candidate(NamedTuple):
    """`ms` is None if it failed, or if its library does not tell."""

    id: str = ""
    config: str = ""
    ms: float | None = None
    # As the library has it, such as three quantiles, and from which share of a full benchmark.
    timing: Any = None
    effort: float = FULL
    # The digest of its kernel's entry, as events have it.
    entry: str = ""
    failure: str = ""
    # False if the host was at fault. The next process then tries it again.
    is_settled: bool = True


class Table(NamedTuple):
    """Stored as the JSON object {"winner": index, "call", "may_wait", "candidates": [...]}."""

    candidates: list[Candidate]
    winner: int
    call: str = ""
    # Why one of the candidates might wait for another rank.
    may_wait: str = NOT_KNOWN

    def encode(self) -> bytes:
        listed = [candidate._asdict() for candidate in self.candidates]
        return to_json({**self._asdict(), "candidates": listed}).encode()

    @classmethod
    def decode(cls, data: bytes) -> Table:
        fields = json.loads(data)
        candidates = [
            Candidate(*(one[name] for name in Candidate._fields)) for one in fields["candidates"]
        ]
        return cls(candidates, fields["winner"], fields["call"], fields["may_wait"])


class RunningTuning(Protocol):
    """What a tuner can ask of the tuning that it serves."""

    # Whether ranks may divide the work, and whether the result will be stored at all.
    is_shared: bool
    has_key: bool
    # False after a hit.
    has_tuned: bool

    def found_elsewhere(self, where: str) -> None:
        """In `search`: the library's own cache had the result."""

    def benchmark(self, count: int = 0) -> contextlib.AbstractContextManager[Step]:
        """A block in which none of our compiles disturbs the timings, with a progress line."""

    def time(
        self,
        indices: list[int],
        measure: Callable[[list[int], float], list[Any]],
        *,
        may_shorten: bool,
        kernel_of: Callable[[int], Hashable] = int,
    ) -> dict[int, tuple[Any, float]]:
        """Each candidate's timing and its effort. `measure` times some with a given effort."""

    def without_stored_winner(self, why: str) -> Any:
        """The stored winner failed when it was used. Tunes again, and returns the new result."""


class Tuner(Generic[_T]):
    """One call that needs tuning. A subclass writes `key`, `use`, and `search` or `measure`."""

    # The kernel as `module.function`, and its compiler.
    name: str
    dsl: str
    # Tells this tuning from others of that name, if the name does not.
    subject = ""
    # The user's kernel, by which an instrumented launch knows its own tuning.
    function: object = None
    memory: MutableMapping[Any, Any] | None = None
    settings: Settings | None = None
    # Whether to replace a stored result, and whether to leave the cache out altogether.
    again = is_off = False
    # Whether candidates compile past the cache, so that `on_compile` applies to the whole search.
    compiles = False
    # Whether the GPU's model is an input.
    is_on_gpu = True
    # The length of the list that it chooses from. With none, `search` is called.
    count = 0
    # Set by `tune`.
    tuning: RunningTuning

    def key(self, inputs: Inputs) -> None:
        raise NotImplementedError

    def search(self) -> tuple[_T, Any]:
        """Benchmarks. Returns the result, and JSON data for it or None to store nothing.

        If it raises Miss, so does `tune`, and there is no event.
        """
        raise NotImplementedError

    def restore(self, data: Any) -> Any:
        """Checks stored data, and converts it for `use`. Raises Miss to pass over it."""
        return data

    def use(self, data: Any, table: Table | None) -> _T:
        """The result from what was stored. Raises if the winner does not compile or load."""
        return data  # type: ignore[no-any-return]

    def untuned(self) -> _T:
        """Stands in for a benchmark in compile-only mode."""
        return self.search()[0]

    def has_hooks(self) -> bool:
        """Whether code of the user's may run in the benchmark, and so may call a collective."""
        return True

    def listed(self) -> list[tuple[str, str]]:
        """For each candidate, a digest of what it is, and its configuration as text."""
        raise NotImplementedError

    def loose_key(self, inputs: Inputs) -> None:
        """`key`, without the list and the arguments for which the library would not tune again."""
        raise NotImplementedError

    def call_digest(self) -> str:
        """Of the arguments that `key` has and `loose_key` lacks."""
        return ""

    def measure(self, indices: list[int]) -> tuple[_T, dict[int, Candidate], int | None]:
        """Benchmarks these. Returns the result, what became of each, and the winner if it ran."""
        raise NotImplementedError

    def may_wait(self) -> str:
        """After `measure`: why one of those candidates might wait for another rank."""
        return NOT_KNOWN

    def data_of(self, table: Table) -> Any:
        """The result in the library's own terms, as JSON data."""
        raise NotImplementedError
