"""max-autotune's timings of its candidates.

torch keeps them in one file that no remote cache and no Mega-Cache carries.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch._inductor import codecache

from kernelcache._adapters.inductor import measured
from kernelcache._adapters.inductor.measured import Measured
from kernelcache._model.key import digest
from kernelcache.adapter import SplitLookup, has_several_ranks, require, wrap

# A model asks twice for each of its layers.
_known: dict[tuple[object, ...], dict[str, float]] = {}


def check() -> None:
    require(codecache, "PersistentCache.lookup", ("choices", "op", "inputs", "benchmark"))


def install() -> None:
    wrap(codecache.PersistentCache, "lookup", _lookup)


def _lookup(
    original: Any, cache: Any, choices: Any, op: str, inputs: str, benchmark: Any, **more: Any
) -> Any:
    # A subgraph may hold a collective, which hangs if only some ranks benchmark it.
    has_subgraph = any("Subgraph" in type(choice).__name__ for choice in choices)
    if not choices or not measured.is_wanted() or (has_subgraph and has_several_ranks()):
        return original(cache, choices, op, inputs, benchmark, **more)
    names = {choice: str(choice.hash_key()) for choice in choices}
    arguments = {
        "argument inputs": inputs,
        "argument size hint": more.get("hint_override"),
        "matmul precision": torch.get_float32_matmul_precision(),
        "the set of candidates": digest(str(sorted(names.values()))),
    }

    def measure(lookup: SplitLookup) -> tuple[dict[str, float], Any]:
        has_run = []

        def announced(candidates: Any) -> Any:
            has_run.append(True)
            lookup.tuning()
            return benchmark(candidates)

        timings = original(cache, choices, op, inputs, benchmark and announced, **more)
        found = {names[choice]: ms for choice, ms in timings.items() if choice in names}
        is_whole = len(timings) >= len(names) and any(map(math.isfinite, found.values()))
        if is_whole and not has_run:
            lookup.found_elsewhere("from torch's own cache")
        return found, found if is_whole else None

    identity = (op, *arguments.values())
    found = _known.get(identity)
    if found is None:
        is_on_gpu = choices[0].layout.device.type != "cpu"
        timed = Measured(op, op, arguments, is_on_gpu=is_on_gpu)
        found = timed.result(measure, lock=benchmark is not None)
        if found.keys() == set(names.values()):
            _known[identity] = found
    return {choice: found[name] for choice, name in names.items() if name in found}
