"""What Inductor finds by benchmarks, as entries of plain data."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._inductor import codecache, config

from kernelcache._adapters.inductor import stamps
from kernelcache._inputs.process import cpu_features
from kernelcache._model.event import TUNING
from kernelcache._model.key import to_json
from kernelcache._tuning import tuner, tuning
from kernelcache.adapter import (
    Artifact,
    Compile,
    Inputs,
    Miss,
    Output,
    SplitLookup,
    has_several_ranks,
    is_on,
)

_RESULT = "result"


def is_wanted() -> bool:
    return is_on("inductor") and config.autotune_local_cache and not config.force_disable_caches


class Measured(Compile[Any]):
    """`subject` tells it from others of that name. `restore` turns the data into a result."""

    dsl = "inductor"

    def __init__(
        self,
        name: str,
        subject: str,
        arguments: Mapping[str, object],
        restore: Callable[[Any], Any] = lambda data: data,
        *,
        is_on_gpu: bool = True,
    ) -> None:
        self.op, self.family = TUNING + name, f"inductor tuning {subject}"
        self._arguments, self._restore, self._is_on_gpu = arguments, restore, is_on_gpu
        self._data: Any = None

    def key(self, inputs: Inputs) -> None:
        inputs.values(self._arguments)
        inputs.value("compiler torch", codecache.torch_key(), shown=str(torch.__version__))
        if self._is_on_gpu:
            inputs.value("GPU model", tuning.gpu_model())
            stamps.add_triton(inputs)
        else:
            inputs.values({"CPU features": cpu_features(), "CPU threads": torch.get_num_threads()})

    def load(self, artifact: Artifact) -> Any:
        return self._restore(json.loads(artifact[_RESULT]))

    def build(self, out: Output, inputs: Inputs) -> None:
        try:
            if self._data is not None:
                out.add(_RESULT, to_json(self._data).encode())
                out.codec = tuner.CODEC
        except (TypeError, ValueError):
            out.discard("it is not plain data")

    def result(
        self, measure: Callable[[SplitLookup], tuple[Any, Any]], *, lock: bool = True
    ) -> Any:
        """On a miss, `measure` gives the result, and data for it or None to store nothing."""
        with SplitLookup(self.op, self.dsl) as lookup:
            try:
                return lookup.get(self, lock=lock and not has_several_ranks())
            except Miss:
                pass
            result, self._data = measure(lookup)
            if self._data is not None:
                lookup.put(self)
            return result
