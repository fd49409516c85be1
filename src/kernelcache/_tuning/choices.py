"""A tuning that chooses from a list of candidates.

Beside the library's own result, its entry has the payload "candidates":

    {"winner": index, "call": digest, "may_wait": reason or "", "candidates": [candidate, ...]}
    candidate = {"id", "config", "ms", "timing", "effort", "entry", "failure", "is_settled"}

Its key names the exact call and the whole list. A shortcut under a looser key, which has neither,
leads to the latest such entry. So a winner also serves a call that the autotuner itself would not
tune again for, and a longer list needs only its newcomers timed.
"""

from __future__ import annotations

import contextlib
import json
from typing import Any, NamedTuple, TypeVar

from kernelcache._engine import fetch
from kernelcache._engine.artifact import Artifact, Output
from kernelcache._engine.lookup import Lookup
from kernelcache._inputs.inputs import Inputs
from kernelcache._model import entry as entries
from kernelcache._model.errors import Miss
from kernelcache._model.key import Key, to_json
from kernelcache._model.lazy import lazy
from kernelcache._tuning.rounds import FULL
from kernelcache._tuning.tuning import Tuning

_T = TypeVar("_T")

PAYLOAD = "candidates"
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


class Stored(NamedTuple):
    """A stored table in the order of the present list, and the library's own result."""

    table: Table
    data: Any


class Choice(Tuning[_T]):
    """`restore` gives a `Stored`, which `use` must turn into the result."""

    count: int
    # An entry for this call that lacks some of the candidates.
    _earlier: Table | None = None
    _table: Table | None = None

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

    @lazy
    def _listed(self) -> list[tuple[str, str]]:
        return self.listed()

    @lazy
    def _call(self) -> str:
        return self.call_digest()

    @lazy
    def _loose_key(self) -> Key:
        return self.key_from(self.loose_key, f"latest {self.family}")

    def find_related(self, lookup: Lookup) -> Any:
        def follow(shortcut: Artifact) -> Any:
            address, store = shortcut.header.points_to, lookup.store
            if address is None or store is None or (found := store.get(address)) is None:
                raise Miss
            lookup.entry = address.digest
            return self.load(Artifact(found.entry))

        try:
            key = self._loose_key
        except Exception:
            raise Miss from None
        return fetch.find(lookup, key, follow)

    def unpack(self, data: Any, artifact: Artifact) -> Any:
        is_exact = artifact.header.address == self.address
        if PAYLOAD not in artifact:
            raise Miss("an earlier release stored it")
        table = Table.decode(artifact[PAYLOAD])
        is_same_call = is_exact or table.call == self._call
        if not self.is_shared and (table.may_wait or not is_same_call):
            raise Miss(f"ranks do not share it: {table.may_wait or 'it was for another call'}")
        if not is_exact:
            table = self._in_present_order(table)
        if unsettled := [one for one in table.candidates if not one.is_settled]:
            if is_same_call and self._earlier is None:
                self._earlier = table
            raise Miss(f"the candidate {unsettled[0].config} has no time yet")
        return Stored(table, data)

    def _in_present_order(self, table: Table) -> Table:
        known, ids = {one.id: one for one in table.candidates}, [id for id, _ in self._listed]
        winner = table.candidates[table.winner].id
        if winner not in ids:
            raise Miss
        candidates = [known.get(id) or Candidate(id, is_settled=False) for id in ids]
        return table._replace(candidates=candidates, winner=ids.index(winner))

    def tune(self) -> tuple[_T, Any]:
        earlier = None if self.rejected else self._earlier
        known = dict(enumerate(earlier.candidates)) if earlier else {}
        indices = [
            index
            for index in range(self.count)
            if not (earlier and known[index].is_settled and index != earlier.winner)
        ]
        result, measured, winner = self.measure(indices)
        if earlier and measured.get(earlier.winner, Candidate()).failure:
            self._earlier = None  # the others lost to a winner that no longer runs
            return self.tune()
        may_wait = self.may_wait() or (earlier.may_wait if earlier else "")
        if winner is None or self.address is None:
            return result, None
        if may_wait and not self.is_shared:
            self.why_unstored = f"a kernel may wait for another rank: {may_wait}"
            return result, None
        try:
            candidates = [
                (known | measured)[index]._replace(id=id, config=text)
                for index, (id, text) in enumerate(self._listed)
            ]
            self._table = Table(candidates, winner, self._call, may_wait)
            return result, self.data_of(self._table)
        except Exception:
            return result, None

    def pack(self, out: Output) -> None:
        if self._table is not None:
            out.add(PAYLOAD, self._table.encode(), compress=True)

    def after_store(self, lookup: Lookup) -> None:
        out = Output(is_wanted=True)
        out.kind, out.meta["entry"] = entries.SHORTCUT, self.address and self.address.name
        out.add("entry", b"")
        with contextlib.suppress(Exception):
            fetch.keep(lookup, self._loose_key, out, Inputs(), lookup.elapsed_ms())
