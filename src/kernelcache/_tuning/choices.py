"""The part of a tuning that chooses from a list of candidates.

Its key names the exact call and the whole list. A shortcut under a looser key, which has neither,
leads to the latest such entry. So a winner also serves a call that the autotuner itself would not
tune again for, and a longer list needs only its newcomers timed.
"""

from __future__ import annotations

from typing import Generic, TypeVar

from kernelcache._model import lazy
from kernelcache._model.errors import Miss
from kernelcache._tuning.tuner import Candidate, Table, Tuner

_T = TypeVar("_T")


class Choices(Generic[_T]):
    def __init__(self, tuner: Tuner[_T]) -> None:
        self._tuner = tuner
        # A stored table for this call that lacks some of the candidates.
        self.incomplete: Table | None = None

    @lazy
    def _listed(self) -> list[tuple[str, str]]:
        return self._tuner.listed()

    @lazy
    def _call(self) -> str:
        return self._tuner.call_digest()

    def usable(self, table: Table, *, is_exact: bool, is_shared: bool) -> Table:
        """A stored table, in the order of the present list. Raises Miss."""
        is_same_call = is_exact or table.call == self._call
        if not is_shared and (table.may_wait or not is_same_call):
            raise Miss(f"ranks do not share it: {table.may_wait or 'it was for another call'}")
        if not is_exact:
            table = self._in_present_order(table)
        if unsettled := [one for one in table.candidates if not one.is_settled]:
            if is_same_call and self.incomplete is None:
                self.incomplete = table
            raise Miss(f"the candidate {unsettled[0].config} has no time yet")
        return table

    def _in_present_order(self, table: Table) -> Table:
        known, ids = {one.id: one for one in table.candidates}, [id for id, _ in self._listed]
        winner = table.candidates[table.winner].id
        if winner not in ids:
            raise Miss
        candidates = [known.get(id) or Candidate(id, is_settled=False) for id in ids]
        return table._replace(candidates=candidates, winner=ids.index(winner))

    def measure(self) -> tuple[_T, dict[int, Candidate], int | None, str]:
        """Times those that have no time yet, and the earlier winner beside them.

        Returns the result, all candidates, the winner, and why one might wait for another rank.
        """
        earlier = self.incomplete
        known = dict(enumerate(earlier.candidates)) if earlier else {}
        indices = [
            index
            for index in range(self._tuner.count)
            if not (earlier and known[index].is_settled and index != earlier.winner)
        ]
        result, measured, winner = self._tuner.measure(indices)
        if earlier and measured.get(earlier.winner, Candidate()).failure:
            self.incomplete = None  # the others lost to a winner that no longer runs
            return self.measure()
        may_wait = self._tuner.may_wait() or (earlier.may_wait if earlier else "")
        return result, known | measured, winner, may_wait

    def table(self, measured: dict[int, Candidate], winner: int, may_wait: str) -> Table:
        candidates = [
            measured[index]._replace(id=id, config=text)
            for index, (id, text) in enumerate(self._listed)
        ]
        return Table(candidates, winner, self._call, may_wait)
