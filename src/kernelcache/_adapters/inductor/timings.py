"""max-autotune's timings of its candidates.

torch keeps them in one file that no remote cache and no Mega-Cache carries. What that file
supplies is used but not stored, so for a bundle we time the candidates again.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch._inductor import codecache

from kernelcache._adapters.inductor.benchmark import InductorTuner, is_wanted
from kernelcache.adapter import Miss, digest, is_bundling, require, tune, wrap

# A model asks twice for each of its layers.
_known: dict[tuple[object, ...], dict[str, float]] = {}


def check() -> None:
    require(codecache, "PersistentCache.lookup", ("choices", "op", "inputs", "benchmark"))


def install() -> None:
    wrap(codecache.PersistentCache, "lookup", _lookup)


class _Timings(InductorTuner):
    """`ask` is torch's own lookup. It calls its argument on a miss, if it has a benchmark."""

    def __init__(self, op: str, arguments: Any, names: Any, ask: Any, benchmark: Any) -> None:
        super().__init__(op, op, arguments)
        self._names, self._ask, self._benchmark = names, ask, benchmark
        self.is_on_gpu = next(iter(names)).layout.device.type != "cpu"
        self.may_talk = any("Subgraph" in type(choice).__name__ for choice in names)
        self.found: dict[str, float] = {}
        self._has_run = False

    def _run(self, candidates: Any) -> Any:
        self._has_run = True
        return self._benchmark(candidates)

    def search(self) -> tuple[dict[str, float], Any]:
        timings, names = self._ask(self._benchmark and self._run), self._names
        if not self._has_run and is_bundling():
            timings = self._run(list(names)) if self._benchmark else {}
        self.found = found = {names[one]: ms for one, ms in timings.items() if one in names}
        is_whole = len(timings) >= len(names) and any(map(math.isfinite, found.values()))
        if not self._has_run:
            raise Miss
        return found, found if is_whole else None


def _lookup(
    original: Any, cache: Any, choices: Any, op: str, inputs: str, benchmark: Any, **more: Any
) -> Any:
    def ask(run: Any) -> Any:
        return original(cache, choices, op, inputs, run, **more)

    if not choices or not is_wanted():
        return ask(benchmark)
    names = {choice: str(choice.hash_key()) for choice in choices}
    arguments = {
        "argument inputs": inputs,
        "argument size hint": more.get("hint_override"),
        "matmul precision": torch._C._get_fp32_precision_getter("cuda", "matmul"),
        "the set of candidates": digest(str(sorted(names.values()))),
    }
    identity = (op, *arguments.values())
    found = _known.get(identity)
    if found is None:
        timings = _Timings(op, arguments, names, ask, benchmark)
        try:
            found = tune(timings)
        except Miss:
            found = timings.found
        if found.keys() == set(names.values()) and not timings.may_talk:
            _known[identity] = found
    return {choice: found[name] for choice, name in names.items() if name in found}
